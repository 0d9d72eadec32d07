#pragma once

#include <string>

namespace shardkeep {

// Loads a library that the build found at `path`: by its name if the loader finds that, since the
// program may have moved to another host. On failure it returns null, and dlerror() says why.
void* OpenSharedLibrary(const std::string& path);

}  // namespace shardkeep
