#include "ckpt/base/shared_library.h"

#include <dlfcn.h>

namespace shardkeep {

void* OpenSharedLibrary(const std::string& path, int flags) {
  void* library = dlopen(path.substr(path.rfind('/') + 1).c_str(), RTLD_NOW | flags);
  return library != nullptr ? library : dlopen(path.c_str(), RTLD_NOW | flags);
}

}  // namespace shardkeep
