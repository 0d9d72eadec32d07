#include "tests/support/fault.h"

#include <array>

namespace shardkeep::testing {

bool Call::only_looks() const {
  return name == "open" || name == "read" || name == "stat" || name == "list" ||
         name == "real_path";
}

bool Call::needs_space() const {
  return !only_looks() && name != "remove" && name != "chmod" && name != "sync_directory";
}

std::string_view FaultName(Fault fault) {
  constexpr std::array<std::string_view, 8> kNames = {
      "no fault", "an error",          "a kill",   "a lost reply", "a short write",
      "no space", "no space for good", "no effect"};
  return kNames.at(static_cast<size_t>(fault));
}

bool CanHappen(Fault fault, const Call& call) {
  switch (fault) {
    case Fault::kLostReply:
      return !call.only_looks();
    case Fault::kShortWrite:
      return call.name == "write";
    case Fault::kNoSpace:
      return call.needs_space() || call.is_sync();
    case Fault::kStaysFull:
      return call.needs_space();
    case Fault::kDoesNothing:
      return call.is_sync();
    default:
      return true;
  }
}

}  // namespace shardkeep::testing
