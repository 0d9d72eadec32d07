// Loads a shared library at run time.
#pragma once

#include <string>

namespace shardkeep {

// Loads the library that the build found at `path`. It first tries the bare file name, since the
// program may have moved to another host. Returns null on failure, and dlerror() then says why.
// `flags` are given to dlopen beside RTLD_NOW.
void* OpenSharedLibrary(const std::string& path, int flags = 0);

}  // namespace shardkeep
