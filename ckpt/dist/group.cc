#include "ckpt/dist/group.h"

#include <array>
#include <new>
#include <utility>

#include "ckpt/base/fail.h"
#include "ckpt/base/out_of_memory.h"
#include "ckpt/dist/error_codec.h"

namespace shardkeep {

void Group::Run(const std::function<void()>& step, bool name_rank) const {
  if (size() == 1) {
    step();
    return;
  }
  std::string failure;
  const auto record = [&](ErrorKind kind, std::string_view message,
                          const std::vector<Remedy>& remedies = {}) {
    const std::string prefix = name_rank ? fmt::format("rank {}: ", rank()) : "";
    failure = EncodeError({kind, prefix + std::string(message), remedies});
  };
  try {
    step();
  } catch (const Error& error) {
    record(error.kind(), error.message(), error.remedies());
  } catch (const OutOfMemory& error) {
    record(ErrorKind::kIo, error.what());
  } catch (const std::bad_alloc&) {
    record(ErrorKind::kIo, "out of memory.");
  } catch (const std::exception& error) {
    record(ErrorKind::kIo, error.what());
  }
  uint64_t first = failure.empty() ? size() : rank();
  AllReduce({&first, 1}, Reduction::kMin);
  if (std::cmp_equal(first, size())) return;
  throw DecodeError(communicator_.Broadcast(std::move(failure), static_cast<int>(first), timeout_));
}

void Group::OnAll(const std::function<void()>& step) const { Run(step, true); }

std::string Group::StringOnRoot(const std::function<std::string()>& step) const {
  std::string result;
  Run([&] { result = rank() == 0 ? step() : ""; }, false);
  return communicator_.Broadcast(std::move(result), 0, timeout_);
}

std::vector<std::string> Group::Collect(const std::function<std::string()>& step) const {
  std::string result;
  OnAll([&] { result = step(); });
  return communicator_.Gather(std::move(result), timeout_);
}

bool Group::AllEqual(uint64_t value) const {
  std::array<uint64_t, 2> bits = {value, ~value};
  AllReduce(bits, Reduction::kOr);
  return (bits[0] & bits[1]) == 0;
}

}  // namespace shardkeep
