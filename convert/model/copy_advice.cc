#include "convert/model/copy_advice.h"

#include <algorithm>

#include "ckpt/base/fail.h"
#include "convert/model/model_view.h"

namespace shardkeep {

CopyChoice::Advice CopyAdvice(const Source& source, std::span<const std::string> names) {
  // A ModelView may read objects, and those reads must not be refused too. So it gets a source that
  // takes the first copy of everything.
  const auto& chosen = dynamic_cast<const ChosenCopies&>(source);
  const SourcePtr firsts = ChooseCopies(chosen.stored(), {.take_first = {"*"}});
  const ModelView view(*firsts);
  const auto is_optimizers = [&](const std::string& name) {
    return view.IsOptimizerState(name) || view.MayBeUnpairedMoment(name);
  };
  if (std::ranges::any_of(names, is_optimizers)) {
    return {"No one copy of an optimizer's state can stand for the others.",
            {{"To leave the optimizer out, if you need only the model", {Set(Option::kExclude)}}}};
  }
  // The remedy has no values, since only the user knows for which of the names it is safe.
  return {
      "A value that each rank needs for itself, such as its position in the data, cannot be "
      "replaced by another rank's copy.",
      {{"To name the values for which the lowest rank's copy will do, such as weights that have "
        "drifted by rounding, and drop their other copies",
        {Set(Option::kTakeFirst)}}}};
}

}  // namespace shardkeep
