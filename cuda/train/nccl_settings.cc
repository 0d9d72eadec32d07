#include "cuda/train/nccl_settings.h"

#include <link.h>
#include <nccl.h>
#include <unistd.h>

#include <atomic>
#include <cstdint>
#include <cstdlib>
#include <list>
#include <mutex>
#include <span>
#include <string>
#include <string_view>

#include <fmt/core.h>

namespace shardkeep::cuda {
namespace {

constexpr const char* kOrderVariable = "NCCL_LAUNCH_ORDER_IMPLICIT";
constexpr const char* kNvlsVariable = "NCCL_NVLS_ENABLE";
constexpr const char* kCollNetVariable = "NCCL_COLLNET_ENABLE";
constexpr const char* kAlgorithmsVariable = "NCCL_ALGO";
// NVSwitch and InfiniBand switches add in an order that can change from one call or job to the
// next. This value excludes the algorithms that use them.
constexpr std::string_view kNotInSwitches = "^NVLS,NVLSTree,CollNetDirect,CollNetChain";

std::string_view TextOfVariable(const char* name) {
  const char* const text = std::getenv(name);
  return text != nullptr ? text : "";
}

// Reads a switch as NCCL does, for which an empty value is unset and a word such as "true" is 0.
bool IsSwitchedOn(const char* name, bool by_default) {
  const std::string text(TextOfVariable(name));
  return text.empty() ? by_default : std::strtoll(text.c_str(), nullptr, 0) != 0;
}

// Sets the variable `name` unless it has a value. setenv may free the array of variables while a
// thread of MPI or CUDA searches it, so this function publishes a new array and frees nothing.
void SetDefault(const char* name, std::string_view value) {
  struct Published {
    std::string entry;
    std::vector<char*> array;
  };
  static std::mutex mutex;
  static auto* const kept = new std::list<Published>;
  const std::lock_guard lock(mutex);
  if (!TextOfVariable(name).empty()) return;
  const std::string prefix = std::string(name) + "=";
  Published& next = kept->emplace_back(Published{prefix + std::string(value)});
  for (char** entry = environ; entry != nullptr && *entry != nullptr; ++entry) {
    if (!std::string_view(*entry).starts_with(prefix)) next.array.push_back(*entry);
  }
  next.array.push_back(next.entry.data());
  next.array.push_back(nullptr);
  std::atomic_ref(environ).store(next.array.data(), std::memory_order_release);
}

// Returns whether the program had loaded NCCL before it loaded this plug-in. NCCL reads most
// variables only once, and may have done so by then.
bool WasNcclLoadedEarlier() {
  constexpr int kPlugin = 1;
  constexpr int kNccl = 2;
  // The objects are visited in the order of their loading, until the result is not 0.
  const auto identify = [](dl_phdr_info* object, size_t, void*) {
    const auto holds = [&](auto* function) {
      const uintptr_t offset = reinterpret_cast<uintptr_t>(function) - object->dlpi_addr;
      for (const auto& segment : std::span(object->dlpi_phdr, object->dlpi_phnum)) {
        if (segment.p_type == PT_LOAD && offset - segment.p_vaddr < segment.p_memsz) return true;
      }
      return false;
    };
    if (holds(&WasNcclLoadedEarlier)) return kPlugin;
    return holds(&ncclGetVersion) ? kNccl : 0;
  };
  return dl_iterate_phdr(identify, nullptr) == kNccl;
}

// Returns the variable that lets switches add, or null if neither does.
const char* VariableForSumsInSwitches() {
  if (TextOfVariable(kAlgorithmsVariable) == kNotInSwitches) return nullptr;
  if (IsSwitchedOn(kNvlsVariable, true)) return kNvlsVariable;
  return IsSwitchedOn(kCollNetVariable, false) ? kCollNetVariable : nullptr;
}

// Returns whether NCCL has been told to ask a plug-in for its settings, and not the environment.
bool HasSettingsPlugin() {
  const std::string_view name = TextOfVariable("NCCL_ENV_PLUGIN");
  return !name.empty() && name != "none";
}

// Returns the rest of a sentence that says why NCCL may not order launches and what to do, or an
// empty string if it does order them. A driver or runtime before CUDA 12.3 is no reason, since NCCL
// then makes each kernel wait for the end of the one before.
std::string WhyLaunchesAreNotOrdered() {
  int version = 0;
  if (ncclGetVersion(&version) != ncclSuccess || version < NCCL_VERSION(2, 26, 0)) {
    return "this NCCL cannot order them otherwise. Use NCCL 2.26 or later.";
  }
  if (HasSettingsPlugin()) return "NCCL_ENV_PLUGIN hides NCCL's settings.";
  if (IsSwitchedOn(kOrderVariable, false)) return "";
  return fmt::format("{} is not 1. Set it to 1 before the program starts.", kOrderVariable);
}

}  // namespace

void SetNcclDefaults() {
  if (!WasNcclLoadedEarlier()) {
    SetDefault(kOrderVariable, "1");
    SetDefault(kNvlsVariable, "0");
    SetDefault(kCollNetVariable, "0");
  } else if (VariableForSumsInSwitches() != nullptr) {
    // It may be too late for the variables above, and setting them would hide that. NCCL reads this
    // one again for each communicator.
    SetDefault(kAlgorithmsVariable, kNotInSwitches);
  }
}

NcclSettings ReadNcclSettings() {
  const std::string reason = WhyLaunchesAreNotOrdered();
  NcclSettings settings{.orders_launches = reason.empty()};
  if (!reason.empty()) {
    settings.notes.push_back(
        {NoteLevel::kInfo,
         "the collectives of different groups run one at a time, which can be slower, because " +
             reason});
  }
  if (HasSettingsPlugin()) {
    settings.notes.push_back(
        {NoteLevel::kWarning,
         fmt::format("NCCL takes its settings from NCCL_ENV_PLUGIN, so a resumed run may differ in "
                     "its last bits. To prevent that, have that plug-in give {}=0 and {}=0.",
                     kNvlsVariable, kCollNetVariable)});
  } else if (const char* const variable = VariableForSumsInSwitches()) {
    settings.notes.push_back(
        {NoteLevel::kWarning,
         fmt::format("{0} is not 0, so NCCL may add in the network's switches, whose order varies. "
                     "A resumed run may then differ in its last bits. To prevent that, set {0}=0 "
                     "before the program starts.",
                     variable)});
  }
  return settings;
}

}  // namespace shardkeep::cuda
