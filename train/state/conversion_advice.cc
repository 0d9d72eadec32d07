#include "train/state/conversion_advice.h"

#include <algorithm>
#include <utility>

namespace shardkeep::train {
namespace {

bool GivesConfig(const OptionChange& change) { return change.option == Option::kConfig; }

// Returns whether a conversion with `change` still gives a whole model.
bool KeepsModelTrainable(const OptionChange& change) {
  switch (change.option) {
    case Option::kConfig:
    case Option::kDType:
    case Option::kExclude:
    case Option::kInclude:
    case Option::kNaming:
    case Option::kRename:
    case Option::kRules:
    case Option::kTakeFirst:
      return true;
    default:
      return false;
  }
}

}  // namespace

std::vector<Remedy> ForTrainer(std::span<const Remedy> remedies, bool takes_config,
                               std::span<const OptionChange> also) {
  std::vector<Remedy> result;
  for (Remedy remedy : remedies) {
    // The trainer sets none of the converter's options, so there is none to leave out.
    std::erase_if(remedy.changes, [](const OptionChange& change) { return !change.is_set; });
    if (remedy.changes.empty() || !std::ranges::all_of(remedy.changes, KeepsModelTrainable))
      continue;
    if (!remedy.needs_conversion && std::ranges::all_of(remedy.changes, GivesConfig)) {
      if (takes_config) result.push_back(std::move(remedy));
      continue;
    }
    remedy.needs_conversion = true;
    for (const OptionChange& change : also) {
      if (std::ranges::count(remedy.changes, change.option, &OptionChange::option) == 0) {
        remedy.changes.push_back(change);
      }
    }
    result.push_back(std::move(remedy));
  }
  return result;
}

}  // namespace shardkeep::train
