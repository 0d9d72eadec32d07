#include "convert/translate/weight_links.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"

namespace shardkeep {
namespace {

// Sizes come from files. These bounds, far above real use, limit the lists that they make us build.
constexpr int64_t kMaxExtent = int64_t{1} << 30;
constexpr int64_t kMaxMatrices = 1 << 16;
constexpr int64_t kMaxBands = 1 << 18;

constexpr std::string_view kLayer = "{layer}";
constexpr std::string_view kExpert = "{expert}";

std::string Replaced(std::string text, std::string_view from, std::string_view to) {
  if (const size_t at = text.find(from); at != std::string::npos) text.replace(at, from.size(), to);
  return text;
}

struct Axis {
  std::string_view placeholder;
  int64_t count = 0;
};

// Returns the number of layers and of experts over which `rule` ranges, for those placeholders that
// it has.
std::vector<Axis> AxesOf(const WeightRule& rule, const Variables& variables,
                         const std::string& path) {
  std::vector<Axis> axes;
  int64_t room = kMaxMatrices;
  for (const std::string_view placeholder : {kLayer, kExpert}) {
    if (rule.names.front().find(placeholder) == std::string::npos) continue;
    const std::string count = placeholder == kLayer ? rule.layers : "num_experts";
    axes.push_back({placeholder, SizeOf(count, variables, room, path)});
    room /= axes.back().count;
  }
  return axes;
}

// Returns the link end for matrix `number`, counted in row-major order over `axes`. An axis whose
// placeholder `pattern` lacks becomes a leading dimension.
Link::End EndOf(std::string pattern, const std::vector<Axis>& axes, int64_t number, Dims matrix,
                bool is_transposed) {
  if (is_transposed) std::ranges::reverse(matrix);
  Link::End end{std::move(pattern), std::move(matrix), {}, is_transposed};
  for (auto axis = axes.rbegin(); axis != axes.rend(); ++axis) {
    const int64_t index = number % axis->count;
    number /= axis->count;
    if (end.name.find(axis->placeholder) != std::string::npos) {
      end.name = Replaced(end.name, axis->placeholder, std::to_string(index));
    } else {
      end.shape.insert(end.shape.begin(), axis->count);
      end.index.insert(end.index.begin(), index);
    }
  }
  return end;
}

// Describes where the rows of a rule's parts lie in one of Megatron's matrices.
class RowLayout {
 public:
  RowLayout(const WeightRule& rule, const Variables& variables, const std::string& path)
      : rule_(rule), groups_(SizeOf(rule.groups, variables, kMaxBands, path)) {
    if (rule.rotary_parts > 0 && Holds("rotary_interleaved", variables))
      rotated_head_ = SizeOf("head_size", variables, kMaxBands, path);
    for (const std::string& expression : rule.rows) {
      const bool is_rotated = IsRotated(rows_.size());
      rows_.push_back(SizeOf(expression, variables, is_rotated ? kMaxBands : kMaxExtent, path));
      if (rows_.back() % (groups_ * (is_rotated ? rotated_head_ : 1)) != 0 ||
          rotated_head_ % 2 != 0) {
        Fail(ErrorKind::kInvalidArgument,
             "{}: the {} rows of {} do not divide into {} of whole heads. Check the configuration.",
             path, rows_.back(), Quoted(MegatronForms(rule.names.front()).front()),
             Counted(groups_, "group"));
      }
    }
    total_ = std::accumulate(rows_.begin(), rows_.end(), int64_t{0});
    stored_ = rule.is_padded ? SizeOf("padded_vocab_size", variables, kMaxExtent, path) : total_;
    if (stored_ < total_) {
      Fail(ErrorKind::kInvalidArgument,
           "{}: the vocabulary has {} tokens, but the embedding only {} rows. Check that the "
           "configuration belongs to this model.",
           path, total_, stored_);
    }
  }

  int64_t MegatronRows() const { return stored_; }
  int64_t HfRows(size_t part) const { return IsFused() ? total_ : rows_[part]; }

  std::vector<Link::Band> Bands(size_t part) const {
    const int64_t before =
        std::accumulate(rows_.begin(), rows_.begin() + static_cast<int64_t>(part), int64_t{0});
    const int64_t step = rows_[part] / groups_;
    std::vector<Link::Band> bands;
    for (int64_t group = 0; group < groups_; ++group) {
      const int64_t from = (IsFused() ? before : 0) + group * step;
      const int64_t to = (group * total_ + before) / groups_;
      if (!IsRotated(part)) bands.push_back({from, to, step});
      // With rotary_interleaved, Megatron rotates neighbouring rows of a head together, while
      // transformers pairs the head's two halves. So the rows are permuted.
      for (int64_t row = 0; IsRotated(part) && row < step; ++row) {
        const int64_t j = row % rotated_head_;
        bands.push_back({from + row - j + j / 2 + j % 2 * (rotated_head_ / 2), to + row, 1});
      }
    }
    // Padding takes part in Megatron's softmax. Zeros would dominate it where all logits are far
    // below zero, as GPT-2's are, so the last token is repeated.
    if (stored_ > total_) bands.push_back({total_ - 1, total_, stored_ - total_, true});
    return bands;
  }

 private:
  bool IsFused() const { return rule_.hf.size() <= 1; }
  bool IsRotated(size_t part) const {
    return rotated_head_ > 0 && std::cmp_less(part, rule_.rotary_parts);
  }

  const WeightRule& rule_;
  int64_t groups_;
  int64_t rotated_head_ = 0;  // The size of an attention head if its rows are permuted, or else 0.
  Dims rows_;
  int64_t total_ = 0;
  int64_t stored_ = 0;
};

}  // namespace

std::vector<WeightRule> ActiveRules(const Rules& rules, const Spelling& spelling,
                                    const Variables& variables) {
  std::vector<WeightRule> active;
  for (WeightRule rule : rules.megatron.weights) {
    if (!Holds(rule.when, variables)) continue;
    for (std::vector<std::string>* names : {&rule.hf, &rule.tied}) {
      for (std::string& name : *names) name = spelling.Of(name, rules);
    }
    active.push_back(std::move(rule));
  }
  return active;
}

std::vector<std::string> MegatronForms(const std::string& pattern) {
  const std::string by_layer = Replaced(pattern, "{expert}.", "");
  std::vector<std::string> forms = {Replaced(by_layer, "{layer}.", ""), by_layer, pattern};
  forms.erase(std::ranges::unique(forms).begin(), forms.end());
  return forms;
}

std::string WithWildcards(const std::string& pattern) {
  return Replaced(Replaced(pattern, kLayer, "*"), kExpert, "*");
}

std::vector<Link> LinksOf(const WeightRule& rule, const std::string& form,
                          const Variables& variables, const std::string& path) {
  const RowLayout layout(rule, variables, path);
  const std::vector<Axis> axes = AxesOf(rule, variables, path);
  int64_t matrices = 1;
  for (const Axis& axis : axes) matrices *= axis.count;
  const int64_t columns =
      rule.columns.empty() ? 0 : SizeOf(rule.columns, variables, kMaxExtent, path);
  const auto shape = [&](int64_t rows) { return columns == 0 ? Dims{rows} : Dims{rows, columns}; };
  std::vector<Link> links;
  for (size_t part = 0; part < rule.rows.size(); ++part) {
    const std::string hf = rule.hf.empty() ? "" : rule.hf[std::min(part, rule.hf.size() - 1)];
    const auto bands = std::make_shared<const std::vector<Link::Band>>(layout.Bands(part));
    for (int64_t number = 0; number < matrices; ++number) {
      links.push_back({EndOf(hf, axes, number, shape(layout.HfRows(part)), rule.is_transposed),
                       EndOf(form, axes, number, shape(layout.MegatronRows()), false), bands});
    }
  }
  return links;
}

bool StartsIn(const std::vector<Link>& links, const SlotTable& table) {
  return std::ranges::any_of(links, [&](const Link& link) { return table.Has(link.from.name); });
}

void EraseStarts(const std::vector<Link>& links, SlotTable& table) {
  for (const Link& link : links) table.Erase(link.from.name);
}

void CheckComplete(const Source& source, const Rules& rules, const SlotTable& table,
                   const std::vector<std::string>& missing, bool may_be_partial,
                   const Context& context) {
  std::vector<std::string> uncovered;
  for (const auto& slot : table.slots) {
    for (const auto& [name, index] : slot) uncovered.push_back(source.tensors()[index].name);
  }
  if (!uncovered.empty()) {
    Fail(ErrorKind::kInvalidArgument,
         {{"To give a rule file that does", {Set(Option::kRules)}},
          {"To give those tensors up", {Set(Option::kExclude)}}},
         "{}: for a model with these settings, the {} rules do not cover {}.", source.path(),
         Quoted(rules.name), QuotedList(uncovered));
  }
  if (missing.empty()) return;
  if (!may_be_partial) FailMissing(source, missing);
  context.Note("the result is a part of the model, without " + QuotedList(missing));
}

void FailMissing(const Source& source, const std::vector<std::string>& missing) {
  Fail(ErrorKind::kInvalidArgument,
       {{"To convert a part of a model on purpose", {Set(Option::kAllowIncomplete)}}},
       "{}: a model with these settings needs {}, which the checkpoint lacks. Check that the "
       "configuration belongs to it.",
       source.path(), QuotedList(missing));
}

}  // namespace shardkeep
