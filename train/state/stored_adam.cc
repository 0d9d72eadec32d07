#include "train/state/stored_adam.h"

#include <algorithm>
#include <set>
#include <utility>
#include <vector>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "ckpt/memory/cast.h"
#include "convert/containers/pickle/python.h"
#include "convert/model/small_reads.h"
#include "train/state/conversion_advice.h"

namespace shardkeep::train {
namespace {

constexpr std::string_view kWeightsAloneAdvice =
    "To train from the weights alone, set optimizer.load_state = false.";

[[noreturn]] void Refuse(const Source& source, ErrorKind kind, const std::string& problem,
                         std::vector<Remedy> remedies = {}) {
  Fail(kind, std::move(remedies), "{}: {}. {}", source.path(), problem, kWeightsAloneAdvice);
}

std::optional<std::string_view> PrefixFor(std::string_view key) {
  if (key == "exp_avg") return kExpAvgPrefix;
  if (key == "exp_avg_sq") return kExpAvgSqPrefix;
  if (key == kRemainderStateKey) return kRemainderPrefix;
  if (key == kMasterStateKey) return kMasterPrefix;
  return std::nullopt;
}

OptimizerState ReadOptimizer(const ModelView& view, const ModelWeights& model,
                             const ModelSchema& schema, const StoredWeights& weights,
                             const Context& context) {
  std::vector<size_t> order;
  order.reserve(schema.weights.size());
  for (const WeightInfo& weight : schema.weights) order.push_back(weights.at(weight.name));
  try {
    return view.Optimizer(model, context, order);
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::kInvalidArgument) throw;
    Fail(error.kind(), ForTrainer(error.remedies()), "{} {}", error.message(), kWeightsAloneAdvice);
  }
}

class AdamFinder {
 public:
  AdamFinder(const Source& source, const ModelSchema& schema, OptimizerState optimizer,
             const Context& context)
      : source_(source), schema_(schema), context_(context), optimizer_(std::move(optimizer)) {}

  StoredAdam Run() && {
    RefuseUnreadableState();
    SortParameters();
    std::ranges::copy_if(optimizer_.unknown, std::back_inserter(left_out_),
                         [&](const std::string& name) { return HasManyElements(name); });
    // "mu_product" is state of NAdam. It is among the settings because DeepSpeed's reader gathers
    // the scalars of all parameters there.
    if (optimizer_.settings.contains("mu_product")) RefuseKey(optimizer_.settings.at("mu_product"));
    if (HasMoments()) {
      adam_.step = Step();
    } else if (!left_out_.empty()) {
      Refuse(source_, ErrorKind::kUnsupported,
             "it is not known which weights this optimizer state belongs to: " +
                 QuotedList(left_out_));
    } else if (!optimizer_.parameters.empty() || optimizer_.step || !optimizer_.groups.empty()) {
      context_.Note(source_.path() + ": Adam's moments are not stored, so they start at zero");
    }
    if (!left_out_.empty()) {
      context_.Note("left out optimizer state that is for no weight of the model: " +
                    QuotedList(left_out_));
    }
    return std::move(adam_);
  }

 private:
  void RefuseUnreadableState() const {
    std::vector<std::string> unreadable = optimizer_.unknown;
    std::erase_if(unreadable, [&](const std::string& name) {
      return source_.FindTensor(name) || source_.FindObject(name);
    });
    if (unreadable.empty()) return;
    Refuse(source_, ErrorKind::kUnsupported,
           fmt::format("the optimizer state {} cannot be read", QuotedList(unreadable)));
  }

  bool HasManyElements(const std::string& name) const {
    const std::optional<size_t> tensor = source_.FindTensor(name);
    return tensor && ElementCount(source_.tensors()[*tensor].shape) > 1;
  }

  [[noreturn]] void RefuseKey(const std::string& entry) const {
    const bool is_amsgrad = entry.find("max_exp_avg_sq") != std::string::npos;
    Refuse(source_, ErrorKind::kUnsupported,
           fmt::format("{} is state of {}, which plain Adam and AdamW cannot go on with",
                       Quoted(entry), is_amsgrad ? "AMSGrad" : "another optimizer"));
  }

  void SortParameters() {
    const WeightNames known(schema_);
    for (const auto& [parameter, entries] : optimizer_.parameters) {
      const WeightInfo* weight = known.Find(parameter);
      for (const auto& [key, entry] : entries) {
        if (weight == nullptr) {
          if (HasManyElements(entry)) left_out_.push_back(entry);
        } else if (key == "step") {
          AddStep(entry);
        } else {
          AddTensor(*weight, key, entry);
        }
      }
    }
  }

  void AddTensor(const WeightInfo& weight, const std::string& key, const std::string& entry) {
    const std::optional<std::string_view> prefix = PrefixFor(key);
    const std::optional<size_t> index = source_.FindTensor(entry);
    if (!index && source_.ReadObject(entry) == Value()) return;
    if (!prefix || !index) RefuseKey(entry);
    const TensorInfo& tensor = source_.tensors()[*index];
    const bool is_remainder = *prefix == kRemainderPrefix;
    if (tensor.shape != weight.shape ||
        !(is_remainder ? tensor.dtype == DType::kI16 : IsCastable(tensor.dtype))) {
      Refuse(source_, ErrorKind::kUnsupported,
             fmt::format("tensor {} is {}, but its weight needs {} of the shape {}", Quoted(entry),
                         FormatType(tensor), is_remainder ? "I16" : "floats of 16 bits or more",
                         FormatShape(weight.shape)));
    }
    const auto [first, is_new] = adam_.tensors.emplace(std::string(*prefix) + weight.name, *index);
    if (is_new || context_.group().rank() != 0 || AreSameTensor(source_, first->second, *index))
      return;
    Refuse(source_, ErrorKind::kInvalidArgument,
           fmt::format("{} and {} differ, but are for one weight in the configured model",
                       Quoted(source_.tensors()[first->second].name), Quoted(entry)));
  }

  // Returns whether all weights have both moments. Throws Error if only some moments are stored.
  bool HasMoments() const {
    std::vector<std::string> lacking;
    bool has_first = false;
    bool has_second = false;
    for (const WeightInfo& weight : schema_.weights) {
      const bool first = adam_.tensors.contains(std::string(kExpAvgPrefix) + weight.name);
      const bool second = adam_.tensors.contains(std::string(kExpAvgSqPrefix) + weight.name);
      if (!first || !second) lacking.push_back(weight.name);
      has_first |= first;
      has_second |= second;
    }
    if (has_first != has_second) {
      Refuse(source_, ErrorKind::kUnsupported,
             fmt::format("the optimizer has no {}, so it is not Adam or AdamW",
                         has_first ? "exp_avg_sq" : "exp_avg"));
    }
    if (has_first && !lacking.empty()) {
      Refuse(source_, ErrorKind::kUnsupported,
             fmt::format("Adam's moments are missing for {}, as for frozen weights, but a run "
                         "trains all weights with one step count",
                         QuotedList(lacking)));
    }
    return has_first;
  }

  void AddStep(const std::string& entry) {
    const auto add = [&](std::optional<int64_t> step) {
      if (!step)
        Refuse(source_, ErrorKind::kInvalidArgument, Quoted(entry) + " is no count of steps");
      steps_.insert(*step);
    };
    if (const std::optional<size_t> tensor = source_.FindTensor(entry))
      return add(CountIn(source_, *tensor));
    const Value value = source_.ReadObject(entry);
    if (value.kind() != Value::Kind::kDict) return add(CountIn(value));
    for (const auto& [parameter, step] : value.entries()) add(CountIn(step));
  }

  // Reads the step counts of the parameter groups, where the fused optimizers keep them.
  void AddGroupSteps() {
    for (const Value& group : optimizer_.groups) {
      const Value* step = FindField(group, "step");
      if (step != nullptr && CountIn(*step)) steps_.insert(*CountIn(*step));
    }
  }

  int64_t Step() {
    if (steps_.empty() && optimizer_.step) AddStep(*optimizer_.step);
    if (steps_.empty()) AddGroupSteps();
    if (steps_.empty()) {
      Refuse(source_, ErrorKind::kInvalidArgument,
             "Adam's moments are stored without the step count that its bias correction needs",
             {{.purpose = "If an entry such as 'step' counts the optimizer's updates",
               .changes = {Set(Option::kRename, {"step=optimizer.step"})},
               .needs_conversion = true}});
    }
    if (steps_.size() > 1) {
      Refuse(source_, ErrorKind::kUnsupported,
             fmt::format("the weights have taken from {} to {} steps, but a run trains all weights "
                         "with one step count",
                         *steps_.begin(), *steps_.rbegin()));
    }
    return *steps_.begin();
  }

  const Source& source_;
  const ModelSchema& schema_;
  const Context& context_;
  OptimizerState optimizer_;
  StoredAdam adam_;
  std::set<int64_t> steps_;
  std::vector<std::string> left_out_;
};

}  // namespace

StoredAdam FindAdam(const ModelView& view, const ModelWeights& model, const ModelSchema& schema,
                    const StoredWeights& weights, const Context& context) {
  OptimizerState optimizer = ReadOptimizer(view, model, schema, weights, context);
  return AdamFinder(view.source(), schema, std::move(optimizer), context).Run();
}

}  // namespace shardkeep::train
