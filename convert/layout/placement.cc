#include "convert/layout/placement.h"

#include <algorithm>
#include <set>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "convert/containers/tensor_names.h"
#include "convert/model/model_view.h"
#include "convert/model/slots.h"

namespace shardkeep {
namespace {

Rules ThoseThatApply(Rules rules, const ModelConfig& config) {
  std::erase_if(rules.tensors, [&](const TensorRule& rule) {
    return !rule.when.empty() && !Holds(rule.when, config.values);
  });
  return rules;
}

class Placer {
 public:
  Placer(const Source& source, const Layout& layout, const Rules& rules, const ModelConfig& config)
      : source_(source),
        view_(source),
        layout_(layout),
        rules_(ThoseThatApply(rules, config)),
        config_(config) {
    layers_ = Size("layers").value_or(0);
    experts_ = Size("experts").value_or(0);
    for (const TensorInfo& tensor : source.tensors()) {
      const std::optional<RuleMatch>& match =
          matches_.emplace_back(rules_.Match(tensor.name, view_.IsOptimizerState(tensor.name)));
      if (!match) continue;
      layers_ = std::max(layers_, match->layer.value_or(-1) + 1);
      experts_ = std::max(experts_, match->expert.value_or(-1) + 1);
      if (match->stacks_layers && !tensor.shape.empty())
        layers_ = std::max(layers_, tensor.shape[0]);
      has_stacked_experts_ |= match->rule->expert_dim || match->stacks_experts;
      if (!view_.IsOptimizerState(tensor.name)) wrappers_.insert(match->wrapper);
    }
  }

  void CheckCoverage(const Context& context) const {
    std::vector<std::string> weights;
    std::vector<std::string> others;
    const bool any_match =
        std::ranges::any_of(matches_, [](const auto& match) { return match.has_value(); });
    for (size_t i = 0; i < matches_.size(); ++i) {
      const TensorInfo& tensor = source_.tensors()[i];
      if (matches_[i] || tensor.shape.empty() || tensor.alias_of) continue;
      if (rules_.stacks && tensor.name.find(kCarriedPrefix) != std::string::npos) continue;
      (!any_match || IsWeight(tensor) ? weights : others).push_back(tensor.name);
    }
    if (!weights.empty()) {
      Fail(ErrorKind::kInvalidArgument,
           {{"To give a rule file that covers them", {Set(Option::kRules)}}},
           "{}: the {} rules do not cover {}. A layout with dp alone needs no rules.",
           source_.path(), Quoted(rules_.name), QuotedList(weights));
    }
    if (!others.empty()) {
      context.Note("no rule covers these, so only dp cuts them: " + QuotedList(others));
    }
  }

  void CheckCounts() const {
    const int64_t chunks = layout_.pp * layout_.vpp;
    if (chunks > 1 && chunks > layers_) {
      Refuse(fmt::format("pp={} and vpp={} make {} stages, but the model has {}. Use fewer",
                         layout_.pp, layout_.vpp, chunks, Counted(layers_, "layer")));
    }
    if (layout_.ep > 1 && experts_ == 0 && !has_stacked_experts_) {
      Refuse(fmt::format("ep={}, but the {} rules find no experts. Leave ep out", layout_.ep,
                         Quoted(rules_.name)));
    }
    if (experts_ % layout_.ep != 0) {
      Refuse(fmt::format("ep={} does not divide the model's {}. Choose one that does", layout_.ep,
                         Counted(experts_, "expert")));
    }
  }

  Placement Place(size_t index) const {
    const std::optional<RuleMatch>& match = matches_[index];
    if (!match) return {};
    const TensorInfo& tensor = source_.tensors()[index];
    const TensorRule& rule = *match->rule;
    Placement placement;
    if (match->layer) {
      placement.stage = *match->layer * layout_.pp * layout_.vpp / layers_ % layout_.pp;
    } else if (rule.stage == TensorRule::Stage::kLast) {
      placement.stage = layout_.pp - 1;
    }
    if (match->expert) placement.expert_rank = *match->expert * layout_.ep / experts_;
    placement.stacks_layers = match->stacks_layers && Fits(tensor, 0, 1);
    const int stacked = int{match->stacks_layers} + int{match->stacks_experts};
    if ((rule.expert_dim || match->stacks_experts) && layout_.ep > 1) {
      const int dim = match->stacks_experts ? stacked - 1 : stacked + rule.expert_dim.value_or(0);
      if (Fits(tensor, dim, layout_.ep)) placement.expert_dim = dim;
    }
    if (rule.tp && layout_.tp > 1) {
      const std::optional<int64_t> units = Size(rule.tp->unit);
      const int64_t chunks = ChunksFor(tensor, *rule.tp, units);
      if (Fits(tensor, stacked + rule.tp->dim, rule.tp->parts * units.value_or(1))) {
        placement.tp_dim = stacked + rule.tp->dim;
        placement.tp_parts = rule.tp->parts;
        placement.tp_chunks = chunks;
      }
    }
    return placement;
  }

 private:
  [[noreturn]] void Refuse(const std::string& problem) const {
    Fail(ErrorKind::kInvalidArgument, "{}: {}.", source_.path(), problem);
  }

  std::optional<int64_t> Size(const std::string& name) const {
    constexpr int64_t kPlausible = int64_t{1} << 30;
    const auto keys = rules_.sizes.find(name);
    if (keys == rules_.sizes.end()) return std::nullopt;
    for (const std::string& key : keys->second) {
      const auto size = config_.sizes.find(key);
      if (size != config_.sizes.end() && size->second > 0 && size->second < kPlausible)
        return size->second;
    }
    return std::nullopt;
  }

  bool IsWeight(const TensorInfo& tensor) const {
    const std::string name = WithoutTorchWrappers(tensor.name);
    return IsFloat(tensor.dtype) && !view_.IsOptimizerState(tensor.name) &&
           std::ranges::any_of(
               wrappers_, [&](const std::string& wrapper) { return name.starts_with(wrapper); });
  }

  // Returns whether dimension `dim` of `tensor` is a multiple of `divisor`. If it is not, this
  // throws for a weight, but returns false for optimizer state, which need not have its weight's
  // shape. A step count, for example, is a scalar.
  bool Fits(const TensorInfo& tensor, int dim, int64_t divisor) const {
    if (dim < std::ssize(tensor.shape) && tensor.shape[dim] % divisor == 0) return true;
    if (view_.IsOptimizerState(tensor.name)) return false;
    Refuse(
        fmt::format("tensor {} is {}, but the {} rules and the configuration need its dimension "
                    "{} to be a multiple of {}. Check that they belong to this model",
                    Quoted(tensor.name), FormatType(tensor), Quoted(rules_.name), dim, divisor));
  }

  int64_t ChunksFor(const TensorInfo& tensor, const TensorRule::TensorSplit& split,
                    std::optional<int64_t> units) const {
    if (!units || *units % layout_.tp == 0) return layout_.tp;
    if (split.shared && layout_.tp % *units == 0) return *units;
    Refuse(fmt::format("tp={} does not divide the {} {} of tensor {}. Choose a tp that does",
                       layout_.tp, *units, Printable(split.unit), Quoted(tensor.name)));
  }

  const Source& source_;
  ModelView view_;
  const Layout& layout_;
  Rules rules_;
  const ModelConfig& config_;
  std::vector<std::optional<RuleMatch>> matches_;
  std::set<std::string> wrappers_;  // The prefixes under which weights were found.
  int64_t layers_ = 0;
  int64_t experts_ = 0;
  bool has_stacked_experts_ = false;
};

}  // namespace

Range LayersOfChunk(int64_t layers, int64_t chunks, int64_t chunk) {
  const auto start = [&](int64_t i) {
    return i * (layers / chunks) + CeilDiv(i * (layers % chunks), chunks);
  };
  return {start(chunk), start(chunk + 1)};
}

std::vector<Placement> PlaceTensors(const Source& source, const Layout& layout, const Rules& rules,
                                    const ModelConfig& config, const Context& context) {
  const Placer placer(source, layout, rules, config);
  placer.CheckCoverage(context);
  placer.CheckCounts();
  std::vector<Placement> placements(source.tensors().size());
  for (size_t i = 0; i < placements.size(); ++i) placements[i] = placer.Place(i);
  return placements;
}

}  // namespace shardkeep
