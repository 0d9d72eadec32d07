// Makes sure of file descriptors before ranks connect. Gloo and the resolver report a lack of them
// only as text, or as some other failure.
#pragma once

namespace shardkeep {

// The descriptors that a step of connecting may need for a moment, beside those that it keeps.
inline constexpr int kSpareDescriptors = 4;

// Makes sure that this process can open `count` more descriptors, and raises its soft limit if that
// is necessary. Throws Error (kIo), which names `ulimit -n`, if the hard limit is too low.
void RequireDescriptors(int count);

}  // namespace shardkeep
