// Numbers each wait in cuda/ by its place in the source, so that a test can take it out. A wait is
// known from the moment that the plug-in loads, whether or not any test reaches it.
#pragma once

#include <cuda_runtime_api.h>

#include <algorithm>
#include <cstddef>
#include <string_view>

namespace shardkeep::emulator {

int RegisterWait(std::string_view file, int line) noexcept;
bool IsSkipped(int wait);

template <size_t kSize>
struct FileName {
  constexpr FileName(const char (&name)[kSize]) { std::copy_n(name, kSize, text); }  // NOLINT

  char text[kSize] = {};
};

template <FileName kFile, int kLine>
inline const int kWaitAt = RegisterWait(kFile.text, kLine);

cudaError_t StreamWaitEvent(int wait, cudaStream_t stream, cudaEvent_t event, unsigned flags);

}  // namespace shardkeep::emulator

#define SHARDKEEP_THIS_WAIT (::shardkeep::emulator::kWaitAt<__FILE__, __LINE__>)
#define cudaStreamWaitEvent(...) \
  ::shardkeep::emulator::StreamWaitEvent(SHARDKEEP_THIS_WAIT, __VA_ARGS__)
