// What tests may ask of the emulated plug-in: cuda/ itself, compiled for the host against fibers
// and stand-ins for the runtime, cuBLASLt and NCCL. Queued work runs only when something waits for
// it, and then no more of it than must, so a missing wait gives a wrong result.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace shardkeep::emulator {

struct Settings {
  int gpus = 4;
  bool has_driver = true;
  int architecture = 9;
  int shared_bytes = 99 << 10;  // The least of the supported GPUs.
  int64_t largest_allocation = int64_t{1} << 32;

  bool is_reversed = false;  // Blocks, warps and lanes run from the last to the first.
  std::string skipped_wait;  // One of Control::Waits, which then does nothing.

  bool tensor_cores_are_wrong = false;
  bool blas_has_algorithms = true;
  bool large_downloads_flip_a_bit = false;  // Those of 1 KiB or more.
  bool network_is_down = false;
};

// Of the calls that one thread has made.
struct Counts {
  int64_t allocations = 0;  // Of device or pinned memory; frees count too.
  int64_t waits = 0;
  int64_t drains = 0;  // Waits that leave the stream with nothing to do.
  int64_t kernels = 0;
  int64_t blas_calls = 0;
  int64_t nccl_calls = 0;
};

class Control {
 public:
  virtual void Set(const Settings& settings) = 0;

  // Both start again from nothing.
  virtual Counts TakeCounts() = 0;
  virtual int64_t TakeBytesToHost() = 0;  // That copies have moved, for any thread.

  // The calls that have broken a library's contract since the last time.
  virtual std::vector<std::string> TakeViolations() = 0;

  // Every barrier, wait for copies to shared memory and wait of one stream for another in cuda/, as
  // "file:line".
  virtual std::vector<std::string> Waits() = 0;

 protected:
  ~Control() = default;
};

// Of type `Control* ()`.
inline constexpr const char* kControlSymbol = "ShardkeepEmulatorControl";

}  // namespace shardkeep::emulator
