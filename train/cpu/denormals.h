// A guard that turns off denormal numbers on the calling thread.
#pragma once

namespace shardkeep::train {

// While this object lives, the thread's arithmetic treats numbers below 1.2e-38 as zero. The tails
// of a softmax are full of them, and some x86 processors take a hundred cycles over each. The guard
// does nothing except on x86-64.
class FlushDenormals {
 public:
#if defined(__x86_64__)
  FlushDenormals() { __builtin_ia32_ldmxcsr(before_ | kFlushResults | kFlushOperands); }
  ~FlushDenormals() { __builtin_ia32_ldmxcsr(before_); }

 private:
  static constexpr unsigned kFlushResults = 0x8000;
  static constexpr unsigned kFlushOperands = 0x40;

  unsigned before_ = __builtin_ia32_stmxcsr();
#else
  FlushDenormals() {}
#endif
};

}  // namespace shardkeep::train
