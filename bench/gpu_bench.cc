// Times one operation on GPU 0 for each line of standard input, and prints the seconds and the
// bytes that moved as JSON. gpu_trainer.py runs it.
#include <cstdio>
#include <iostream>
#include <map>
#include <stdexcept>
#include <string>
#include <vector>

#include <fmt/core.h>

#include "bench/timing.h"
#include "ckpt/device/cuda_plugin.h"
#include "ckpt/device/device_memory.h"
#include "ckpt/device/device_piece.h"
#include "ckpt/device/double_buffer.h"
#include "ckpt/shardkeep.h"
#include "train/device/memory.h"

namespace shardkeep::bench {
namespace {

using train::Buffer;
using train::Matrix;

constexpr int kRepeats = 20;  // An operation that takes about a millisecond is repeated this often.
constexpr int64_t kTensors = 148;  // GPT-2 has this many tensors.

struct Figure {
  double seconds = 0;
  int64_t bytes = 0;
};

class GpuBench {
 public:
  GpuBench(int64_t parameters, std::string directory)
      : size_(parameters), directory_(std::move(directory)) {
    const std::vector<int64_t> ends = {size_};
    decay_ends_ = memory_.Upload(DType::kI64, ends);
    decay_ = memory_.Upload(DType::kF32, std::vector<float>{0.1F});
    const std::vector<train::AdamScalars> scalars = {{.correction1 = 0.5F, .correction2 = 0.1F}};
    scalars_ = memory_.Take(DType::kU8, 1, sizeof scalars[0]);
    device_->Upload(scalars.data(), scalars_);
  }

  // Times one Adam step on weights of `dtype`. The figure counts the bytes that are read and
  // written.
  Figure Adam(DType dtype) {
    const Buffer weights = Values(dtype);
    const Buffer grads = Values(dtype);
    const Buffer exp_avg = Values(DType::kF32);
    const Buffer exp_avg_sq = Values(DType::kF32);
    const Buffer remainders =
        dtype == DType::kF32 ? Buffer() : memory_.Zeros(DType::kI16, 1, size_);
    const double seconds = SecondsOnDevice([&] {
      device_->ops().Adam({}, 1e-4F, static_cast<train::AdamScalars*>(scalars_.data),
                          {weights, grads, exp_avg, exp_avg_sq, remainders, {decay_ends_, decay_}});
    });
    return {seconds, grads.size_bytes() + 2 * (weights.size_bytes() + remainders.size_bytes() +
                                               2 * exp_avg.size_bytes())};
  }

  Figure Copy() {
    const Buffer from = Values(DType::kF32);
    const Buffer to = memory_.TakeLike(from);
    return {SecondsOnDevice([&] { device_->ops().Copy(from, to); }), 2 * from.size_bytes()};
  }

  // Times the stall of an asynchronous save of three FP32 values for each parameter.
  Figure Snapshot() {
    const Buffer all = State();
    const int64_t each = all.size() / kTensors;
    StateDict state;
    for (int64_t i = 0; i < kTensors; ++i) {
      state.Add(Whole(fmt::format("t{}", i), {each}), DType::kF32, all.Columns(i * each, each).data,
                {.device = device_->memory()});
    }
    saver_.Prepare(state);
    Drain();
    const double seconds =
        SecondsOf([&] { saver_.SaveAsync(state, directory_, {.overwrite = true}); });
    saver_.Wait();
    return {seconds, all.size_bytes()};
  }

  // Times one cudaMemcpyAsync of as many bytes as Snapshot saves, into pinned memory of the same
  // kind.
  Figure PinnedCopy() {
    const Buffer all = State();
    DoubleBuffer pinned(*device_->memory(), all.size_bytes());
    const DeviceCopy copy = DeviceCopyOf(DType::kF32, DensePiece(WholeBox({all.size()}), all.data),
                                         {0, all.size_bytes()}, pinned.Await(0));
    Drain();
    return {SecondsOf([&] {
              pinned.Start(0, DeviceMemory::Direction::kToHost, {&copy, 1});
              pinned.Await(0);
            }),
            all.size_bytes()};
  }

  Figure Digest() {
    const Buffer all = State();
    const DeviceDigest box = DeviceDigestOf({.dtype = DType::kF32, .shape = {all.size()}},
                                            DensePiece(WholeBox({all.size()}), all.data));
    uint64_t term = 0;
    Drain();
    return {SecondsOf([&] { device_->memory()->StartDigests({&box, 1}, {&term, 1})->Wait(); }),
            all.size_bytes()};
  }

 private:
  void Drain() { device_->WaitFor(device_->Download({}, nullptr)); }

  double SecondsOnDevice(const Action& queue) {
    Drain();
    return SecondsOf([&] {
             for (int i = 0; i < kRepeats; ++i) queue();
             Drain();
           }) /
           kRepeats;
  }

  // Fills `x` with ordinary numbers. Zeros would mislead, since dividing them takes another path,
  // and a table look-up of zeros is faster.
  void Fill(const Matrix& x) {
    std::vector<float> values(std::min<int64_t>(x.size(), 1 << 20));
    for (size_t i = 0; i < values.size(); ++i)
      values[i] = 1e-3F + 1e-7F * static_cast<float>(i * 7919 % 100'003);
    const Buffer pattern = memory_.Upload(DType::kF32, values);
    for (int64_t at = 0; at < x.size(); at += pattern.size()) {
      const int64_t count = std::min(pattern.size(), x.size() - at);
      device_->ops().Copy(pattern.Columns(0, count), x.Columns(at, count));
    }
  }

  Buffer Values(DType dtype, int64_t size = 0) {
    Buffer x = memory_.Take(dtype, 1, size > 0 ? size : size_);
    Fill(x);
    return x;
  }

  Buffer State() { return Values(DType::kF32, RoundUp(3 * size_, 64 * kTensors)); }

  int64_t size_;
  std::string directory_;
  std::unique_ptr<train::Device> device_ = LoadCudaPlugin().OpenDevice({});
  train::Memory memory_{*device_};
  Buffer decay_ends_;
  Buffer decay_;
  Buffer scalars_;
  Saver saver_;
};

void Run(int64_t parameters, const std::string& directory) {
  GpuBench bench(parameters, directory);
  const std::map<std::string, std::function<Figure()>> cases = {
      {"adam-f32", [&] { return bench.Adam(DType::kF32); }},
      {"adam-bf16", [&] { return bench.Adam(DType::kBF16); }},
      {"copy", [&] { return bench.Copy(); }},
      {"snapshot", [&] { return bench.Snapshot(); }},
      {"pinned-copy", [&] { return bench.PinnedCopy(); }},
      {"digest", [&] { return bench.Digest(); }}};
  for (std::string line; std::getline(std::cin, line);) {
    const Figure figure = cases.at(line)();
    fmt::print("{{\"seconds\": {}, \"bytes\": {}}}\n", figure.seconds, figure.bytes);
    std::fflush(stdout);
  }
}

}  // namespace
}  // namespace shardkeep::bench

int main(int argc, char** argv) {
  try {
    if (argc != 3) throw std::invalid_argument("usage: gpu_bench PARAMETERS DIRECTORY");
    shardkeep::bench::Run(std::stoll(argv[1]), argv[2]);
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 2;
  }
}
