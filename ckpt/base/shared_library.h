// Loads a shared library at run time.
#pragma once

#include <string>

namespace shardkeep {

// Loads the library that the build found at `path`. It first tries the bare file name, since the
// program may have moved to another host. Returns null on failure, and dlerror() then says why.
void* OpenSharedLibrary(const std::string& path);

}  // namespace shardkeep
