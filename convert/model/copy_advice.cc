#include "convert/model/copy_advice.h"

#include <algorithm>
#include <utility>

#include "ckpt/base/fail.h"
#include "convert/model/model_view.h"

namespace shardkeep {

decltype(CopyChoice::advice) CopyAdvice(std::string option) {
  return [option = std::move(option)](const Source& source, std::span<const std::string> names) {
    // The view may read objects, which must not be refused in turn.
    const auto& chosen = dynamic_cast<const ChosenCopies&>(source);
    const SourcePtr firsts = ChooseCopies(chosen.stored(), {.take_first = {"*"}});
    const ModelView view(*firsts);
    const auto is_optimizers = [&](const std::string& name) {
      return view.IsOptimizerState(name) || view.MayBeUnpairedMoment(name);
    };
    if (std::ranges::any_of(names, is_optimizers)) {
      return std::string(
          "No one copy of an optimizer's state can stand for the others. If you need only the "
          "model, leave the optimizer out.");
    }
    return fmt::format(
        "If any one copy will do, as for weights that have drifted by rounding, name those values "
        "in {}, which takes the lowest rank's copy and drops the others. Do not do so for what a "
        "rank needs its own copy of, such as its position in the data.",
        option);
  };
}

}  // namespace shardkeep
