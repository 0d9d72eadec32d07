// The interface through which tests control the emulated plug-in. That plug-in is cuda/ itself,
// compiled for the host against fibers and stand-ins for the runtime, cuBLASLt and NCCL. Queued
// work runs only when something waits for it, and then no more of it than must, so a missing wait
// gives a wrong result.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace shardkeep::emulator {

// How a call of cuBLASLt's answers.
enum class BlasAnswer : uint8_t { kSuccess, kRefusal, kFailure };

struct Settings {
  int gpus = 4;
  bool has_driver = true;
  int architecture = 9;
  int shared_bytes = 99 << 10;  // The default is the least that a supported GPU has.
  int64_t largest_allocation = int64_t{1} << 32;

  bool is_reversed = false;  // If true, blocks, warps and lanes run from the last to the first.
  std::string skipped_wait;  // The entry of Control::Waits that is made to do nothing.

  bool tensor_cores_are_wrong = false;
  bool blas_has_algorithms = true;
  BlasAnswer blas_heuristic_with_epilogue = BlasAnswer::kSuccess;
  BlasAnswer blas_product_with_epilogue = BlasAnswer::kSuccess;
  BlasAnswer blas_product_without_epilogue = BlasAnswer::kSuccess;
  bool large_downloads_flip_a_bit = false;  // This affects downloads of 1 KiB or more.
  bool network_is_down = false;

  int nccl_version = 22809;
  // If true, the program has loaded and used NCCL before the plug-in, with none of the variables
  // set that NCCL reads only once.
  bool nccl_was_used_earlier = false;
  std::map<std::string, std::string> nccl_config_file;  // The variables in /etc/nccl.conf.
  // While this is true, NCCL's calls hang on the host, apart from those that query or abort.
  bool nccl_calls_hang = false;
};

// The numbers of calls of each kind that one thread has made. NCCL's calls are counted for the
// thread's current device instead, since they are made on a thread of their own.
struct Counts {
  int64_t allocations = 0;  // The allocations and frees of device or pinned memory.
  int64_t waits = 0;
  int64_t drains = 0;  // The waits that leave the stream with nothing to do.
  int64_t kernels = 0;
  int64_t blas_calls = 0;
  int64_t nccl_calls = 0;
};

class Control {
 public:
  virtual void Set(const Settings& settings) = 0;

  // These two return their counts, and reset them to zero.
  virtual Counts TakeCounts() = 0;
  virtual int64_t TakeBytesToHost() = 0;  // Counts what any thread's copies have moved.

  // Waits until NCCL has no communicator left, and returns false if that takes over a minute.
  virtual bool AwaitEndOfNccl() = 0;

  // Returns the calls that have broken a library's contract since the last call of this method.
  virtual std::vector<std::string> TakeViolations() = 0;

  // Returns, as "file:line", every barrier, wait for copies to shared memory and wait of one stream
  // for another in cuda/.
  virtual std::vector<std::string> Waits() = 0;

 protected:
  ~Control() = default;
};

// The name of the plug-in's function of type `Control* ()`.
inline constexpr const char* kControlSymbol = "ShardkeepEmulatorControl";

}  // namespace shardkeep::emulator
