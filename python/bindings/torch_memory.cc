#include "python/bindings/torch_memory.h"

#include <algorithm>
#include <functional>
#include <stdexcept>
#include <utility>

#include "ckpt/digest/fingerprint.h"
#include "python/bindings/calls.h"

namespace shardkeep::python {
namespace {

// No process has memory at this address, so a read by mistake crashes and is never wrong bytes.
constexpr uintptr_t kMadeUpBase = uintptr_t{1} << 62;

// Runs `call`, which Ctrl-C must not cut short, since the engine would then free host memory that
// is still pinned or that a GPU still writes to.
void CallTorch(const std::function<void()>& call) {
  CallPythonUninterrupted(ErrorKind::kDevice, call);
}

// Owns a Python function that is called exactly once, by Finish or else by the destructor.
class Finisher {
 public:
  Finisher() = default;
  Finisher(const Finisher&) = delete;
  Finisher& operator=(const Finisher&) = delete;

  ~Finisher() {
    try {
      Finish({});
    } catch (...) {  // NOLINT(bugprone-empty-catch): a GPU that has failed uses no memory.
    }
  }

  // Takes `function`. The caller holds the GIL.
  void Set(nb::object function) { function_ = function.release(); }

  // Calls the function, unless it has been called, and gives its result to `use`.
  void Finish(const std::function<void(nb::handle)>& use) {
    if (!function_.is_valid()) return;
    CallTorch([&] {
      const nb::object result = nb::steal(std::exchange(function_, {}))();
      if (use) use(result);
    });
  }

 private:
  nb::handle function_;
};

class TorchWork final : public DeviceMemory::Work {
 public:
  // Calls `start`, which returns the Python function that waits for the work.
  TorchWork(const std::function<nb::object()>& start, std::function<void(nb::handle)> deliver)
      : deliver_(std::move(deliver)) {
    CallTorch([&] { wait_.Set(start()); });
  }

  void Wait() override { wait_.Finish(deliver_); }

 private:
  std::function<void(nb::handle)> deliver_;
  Finisher wait_;
};

// Returns a writable memoryview that borrows the bytes from `begin` to `end`.
nb::object ViewOf(std::byte* begin, const std::byte* end) {
  PyObject* view =
      PyMemoryView_FromMemory(reinterpret_cast<char*>(begin), end - begin, PyBUF_WRITE);
  if (view == nullptr) throw nb::python_error();
  return nb::steal(view);
}

}  // namespace

std::byte* TorchMemory::Place(int64_t size_bytes) {
  const int64_t start = starts_.back();
  starts_.push_back(start + size_bytes);
  return reinterpret_cast<std::byte*>(kMadeUpBase + start);  // NOLINT(performance-no-int-to-ptr)
}

TorchMemory::Location TorchMemory::Locate(const std::byte* address,
                                          const ByteLayout& layout) const {
  if (!layout.loops.empty()) throw std::logic_error("a part of a device's tensor has gaps");
  const auto offset = static_cast<int64_t>(reinterpret_cast<uintptr_t>(address) - kMadeUpBase);
  const size_t tensor = std::ranges::upper_bound(starts_, offset) - starts_.begin() - 1;
  return {tensor, offset - starts_[tensor]};
}

void TorchMemory::OrderAfterCaller() {
  // Each thread has its own current stream, so this call stays on the caller's thread.
  CallPython(ErrorKind::kDevice, [&] { tensors_.attr("order_after_caller")(); });
}

std::shared_ptr<void> TorchMemory::Pin(MutableByteSpan host) {
  auto unpin = std::make_shared<Finisher>();
  CallTorch([&] {
    unpin->Set(tensors_.attr("pin")(reinterpret_cast<uintptr_t>(host.data()), host.size()));
  });
  return unpin;
}

std::unique_ptr<DeviceMemory::Work> TorchMemory::StartCopies(Direction direction,
                                                             std::span<const DeviceCopy> copies) {
  const auto start = [&]() -> nb::object {
    if (copies.empty()) return {};
    std::byte* const begin = std::ranges::min(copies, {}, &DeviceCopy::host).host;
    const std::byte* end = begin;
    nb::list ranges;
    for (const DeviceCopy& copy : copies) {
      const auto [tensor, offset] = Locate(copy.data, copy.layout);
      ranges.append(nb::make_tuple(tensor, offset + copy.positions.begin,
                                   offset + copy.positions.end, copy.host - begin));
      end = std::max<const std::byte*>(end, copy.host + copy.positions.size());
    }
    const char* method = direction == Direction::kToHost ? "start_downloads" : "start_uploads";
    return tensors_.attr(method)(ViewOf(begin, end), ranges);
  };
  return std::make_unique<TorchWork>(start, nullptr);
}

std::unique_ptr<DeviceMemory::Work> TorchMemory::StartDigests(std::span<const DeviceDigest> boxes,
                                                              std::span<uint64_t> terms) {
  std::vector<size_t> tensors;
  tensors.reserve(boxes.size());
  for (const DeviceDigest& box : boxes) tensors.push_back(Locate(box.data, box.layout).tensor);
  const auto deliver = [terms](nb::handle row_sums) {
    for (size_t i = 0; i < terms.size(); ++i) {
      const auto sums = nb::cast<nb::ndarray<const uint64_t, nb::c_contig>>(row_sums[i], false);
      terms[i] = FingerprintOfSums({sums.data(), sums.size()});
    }
  };
  return std::make_unique<TorchWork>([&] { return tensors_.attr("start_row_sums")(tensors); },
                                     deliver);
}

}  // namespace shardkeep::python
