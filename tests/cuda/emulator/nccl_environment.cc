#include "tests/cuda/emulator/nccl_environment.h"

#include <link.h>
#include <nccl.h>

#include <cstdlib>
#include <string>

#include "tests/cuda/emulator/machine.h"

namespace shardkeep::emulator {
namespace {

// Returns the value of a variable. The emulated plug-in for NCCL_ENV_PLUGIN knows none.
std::string NcclVariable(const char* name) {
  if (std::getenv("NCCL_ENV_PLUGIN") != nullptr) return "";
  if (const char* const text = std::getenv(name)) return text;
  const auto& file = TheMachine().settings.nccl_config_file;
  return file.contains(name) ? file.at(name) : "";
}

bool NcclSwitch(const char* name, bool by_default) {
  const std::string text = NcclVariable(name);
  return text.empty() ? by_default : std::strtoll(text.c_str(), nullptr, 0) != 0;
}

bool NcclSwitchReadOnce(const char* name, bool by_default) {
  return TheMachine().settings.nccl_was_used_earlier ? by_default : NcclSwitch(name, by_default);
}

}  // namespace

NcclEnvironment ReadNcclEnvironment() {
  const std::string algorithms = NcclVariable("NCCL_ALGO") + ",";
  const auto allows = [&](const std::string& name) {
    const bool is_listed = algorithms.find(name + ",") != std::string::npos;
    return algorithms == "," || is_listed != algorithms.starts_with('^');
  };
  const bool has_nvls =
      NcclSwitchReadOnce("NCCL_NVLS_ENABLE", true) && (allows("NVLS") || allows("NVLSTree"));
  const bool has_collnet = NcclSwitch("NCCL_COLLNET_ENABLE", false) &&
                           (allows("CollNetDirect") || allows("CollNetChain"));
  return {.is_blocking = NcclSwitchReadOnce("NCCL_COMM_BLOCKING", true),
          .orders_launches = TheMachine().settings.nccl_version >= NCCL_VERSION(2, 26, 0) &&
                             NcclSwitchReadOnce("NCCL_LAUNCH_ORDER_IMPLICIT", false),
          .sums_in_switch = has_nvls || has_collnet};
}

}  // namespace shardkeep::emulator

// The stand-in for NCCL is part of the plug-in, so this stand-in for the loader's list makes up an
// earlier library that holds it. Only the plug-in's own calls reach it.
// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
extern "C" int dl_iterate_phdr(int (*visit)(dl_phdr_info*, size_t, void*), void* data) {
  {
    const shardkeep::emulator::Lock lock = shardkeep::emulator::LockMachine();
    if (!shardkeep::emulator::TheMachine().settings.nccl_was_used_earlier) return 0;
  }
  const ElfW(Phdr) segment = {.p_type = PT_LOAD, .p_memsz = 1};
  dl_phdr_info library = {.dlpi_addr = reinterpret_cast<ElfW(Addr)>(&ncclGetVersion),
                          .dlpi_name = "libnccl.so.2",
                          .dlpi_phdr = &segment,
                          .dlpi_phnum = 1};
  return visit(&library, sizeof library, data);
}
