#include "ckpt/loading/load_request.h"

#include <algorithm>
#include <utility>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "ckpt/memory/cast.h"
#include "ckpt/model/naming.h"
#include "ckpt/model/per_rank.h"
#include "ckpt/native/chosen_copies.h"
#include "ckpt/stream/digests.h"

namespace shardkeep {
namespace {

OptionChange ExcludeOnly(const std::string& name) {
  return Set(Option::kExclude, ExactPatterns({&name, 1}));
}

// Sets each flag in `lists` that is set on any rank. All ranks must call this together, and it
// costs one all-reduce.
void OrOverRanks(std::initializer_list<std::vector<bool>*> lists, const Group& group) {
  std::vector<uint64_t> words;
  size_t bit = 0;
  for (const std::vector<bool>* list : lists) {
    for (const bool flag : *list) {
      if (bit % 64 == 0) words.push_back(0);
      if (flag) words.back() |= uint64_t{1} << bit % 64;
      ++bit;
    }
  }
  group.AllReduce(words, Reduction::kOr);
  bit = 0;
  for (std::vector<bool>* list : lists) {
    for (size_t i = 0; i < list->size(); ++i, ++bit)
      (*list)[i] = (words[bit / 64] >> bit % 64 & 1) != 0;
  }
}

std::string_view FirstComponent(std::string_view name) { return name.substr(0, name.find('.')); }

bool HaveSameBytes(const Source& source, size_t a, size_t b) {
  const std::string name_a = source.tensors()[a].alias_of.value_or(source.tensors()[a].name);
  const std::string name_b = source.tensors()[b].alias_of.value_or(source.tensors()[b].name);
  if (name_a == name_b) return true;
  const CopyTable& table = CopyTableOf(source);
  if (table.tensors.contains(name_a) || table.tensors.contains(name_b)) {
    return dynamic_cast<const ChosenCopies&>(source).HaveSameCopies(name_a, name_b);
  }
  return DigestOf(source, a) == DigestOf(source, b);
}

}  // namespace

LoadRequest::LoadRequest(const StateDict& state, const Source& source, const LoadOptions& options,
                         int rank, int rank_count)
    : source_(source),
      options_(options),
      rank_(rank),
      rank_count_(rank_count),
      stored_count_(source.tensors().size() + source.objects().size()),
      is_requested_(stored_count_),
      is_expected_(stored_count_) {
  ListEntries();
  to_host_.pieces.reserve(state.tensors().size());
  for (const auto& [name, tensor] : state.tensors()) {
    if (options_.Selects(name)) MatchTensor(name, tensor);
  }
  for (const auto& [name, target] : state.aliases()) MatchAlias(name, target);
  for (const auto& [name, object] : state.objects()) {
    if (!options_.Selects(name)) continue;
    if (const auto number = Claim(object_entries_, name, object.per_rank)) {
      objects_.push_back({name, object.per_rank, *number - source.tensors().size()});
    }
  }
  MarkExpected();
  if (options.strict) RequireNothingLeftOut();
}

// Only entries that this rank does not request are marked, since the others cannot be unexpected.
void LoadRequest::MarkExpected() {
  const bool has_patterns = !options_.include.empty() || !options_.exclude.empty();
  for (const Entries* entries : {&tensor_entries_, &object_entries_}) {
    for (const auto& [name, number] : *entries) {
      is_expected_[number] = !is_requested_[number] && components_.contains(FirstComponent(name)) &&
                             (!has_patterns || options_.Selects(WithoutRank(std::string(name))));
    }
  }
}

// A state's names come in order, so the entry after the last one is tried first.
std::optional<size_t> LoadRequest::NumberOf(const Entries& entries, std::string_view name) {
  if (next_entry_ >= entries.size() || entries[next_entry_].name != name) {
    next_entry_ = std::ranges::lower_bound(entries, name, {}, &Entry::name) - entries.begin();
    if (next_entry_ == entries.size() || entries[next_entry_].name != name) return std::nullopt;
  }
  return entries[next_entry_++].number;
}

// Throws if the request covers values that the source cannot read. A request that takes whatever is
// stored, as an optimizer's does, would otherwise never notice them.
void LoadRequest::RequireNothingLeftOut() const {
  std::vector<std::string> names;
  for (const std::string& stored : source_.contents().left_out) {
    const std::string name = WithChangedPrefix(stored, options_.rename);
    if (components_.contains(FirstComponent(name)) && options_.Selects(name)) names.push_back(name);
  }
  if (names.empty()) return;
  Fail(ErrorKind::kUnsupported,
       {{"To load the rest, if you can do without these",
         {Set(Option::kExclude, ExactPatterns(names))}}},
       "{}: Shardkeep cannot read {}, which would stay unloaded. Load the file with the tool that "
       "wrote it.",
       source_.path(), QuotedList(names));
}

void LoadRequest::ListEntries() {
  tensor_entries_.reserve(source_.tensors().size());
  // The entries point into this list, so it must not grow beyond what is reserved here.
  if (!options_.rename.empty()) new_names_.reserve(stored_count_);
  for (size_t number = 0; number < stored_count_; ++number) {
    const std::string& name =
        options_.rename.empty()
            ? StoredNameOf(number)
            : new_names_.emplace_back(WithChangedPrefix(StoredNameOf(number), options_.rename));
    (number < source_.tensors().size() ? tensor_entries_ : object_entries_)
        .push_back({name, number});
  }
  if (options_.rename.empty()) return;
  for (Entries* entries : {&tensor_entries_, &object_entries_}) {
    std::ranges::stable_sort(*entries, {}, &Entry::name);
    const auto twice = std::ranges::adjacent_find(*entries, {}, &Entry::name);
    if (twice == entries->end()) continue;
    Fail(ErrorKind::kInvalidArgument,
         "{}: renaming makes both {} and {} into {}. Give one of them another name too.",
         source_.path(), Quoted(StoredNameOf(twice[0].number)),
         Quoted(StoredNameOf(twice[1].number)), Quoted(twice->name));
  }
}

const std::string& LoadRequest::StoredNameOf(size_t number) const {
  const size_t tensors = source_.tensors().size();
  return number < tensors ? source_.tensors()[number].name
                          : source_.objects()[number - tensors].name;
}

std::optional<size_t> LoadRequest::Claim(const Entries& entries, const std::string& name,
                                         bool per_rank) {
  const std::optional<int64_t> saved = per_rank ? SavingRanks(entries, name) : std::nullopt;
  if (options_.strict && saved && *saved != rank_count_) {
    Fail(ErrorKind::kInvalidArgument,
         {{"To leave it unloaded, and set it yourself from that list", {ExcludeOnly(name)}}},
         "{}: {} was saved per rank by {}, and cannot be loaded on {}. Load it on as many ranks as "
         "saved it, or read the values of all ranks as a list.",
         source_.path(), Quoted(name), Counted(*saved, "rank"), rank_count_);
  }
  const std::string own_name = per_rank ? PerRankName(name, rank_, rank_count_) : std::string();
  const std::string& wanted = per_rank ? own_name : name;
  if (const std::string_view first = FirstComponent(wanted); !components_.contains(first)) {
    components_.emplace(first);
  }
  const std::optional<size_t> number = NumberOf(entries, wanted);
  if (number) {
    is_requested_[*number] = true;
  } else {
    missing_.insert(wanted);
  }
  return number;
}

void LoadRequest::MatchTensor(const std::string& name, const StateDict::Tensor& tensor) {
  const std::optional<size_t> number = Claim(tensor_entries_, name, tensor.per_rank);
  if (!number) return;
  const TensorInfo& info = source_.tensors()[*number];
  const bool needs_cast = info.dtype != tensor.info.dtype;
  const bool can_cast = IsCastable(info.dtype) && IsCastable(tensor.info.dtype);
  const auto refuse = [&](std::string_view advice, std::vector<Remedy> remedies) {
    Fail(ErrorKind::kInvalidArgument, std::move(remedies),
         "{}: tensor {} is stored as {} but requested as {}. {}", source_.path(), Quoted(info.name),
         FormatType(info), FormatType(tensor.info), advice);
  };
  if (info.shape != tensor.info.shape) {
    refuse("Give its global shape, not that of a shard.",
           {{"Only if it is meant to stay unloaded", {ExcludeOnly(name)}}});
  }
  if (needs_cast && !can_cast)
    refuse("Give its stored dtype; only F16, BF16, F32 and F64 are cast.", {});
  if (needs_cast && !options_.cast) {
    refuse("Give its stored dtype.",
           {{"To convert the values, which rounds them if the requested dtype is narrower",
             {Set(Option::kCast)}}});
  }
  if (tensor.read_only) {
    Fail(ErrorKind::kInvalidArgument,
         "tensor {} was added through a pointer to const, so it cannot be loaded into.",
         Quoted(name));
  }
  if (info.alias_of) is_requested_[source_.TensorIndex(*info.alias_of)] = true;
  for (size_t i = 0; i < tensor.pieces.size(); ++i) {
    const Piece& piece = tensor.pieces[i];
    for (size_t d = 0; d < piece.strides.size(); ++d) {
      if (piece.strides[d] != 0 || piece.box.shape[d] == 1) continue;
      Fail(ErrorKind::kInvalidArgument, "tensor {} has a stride of 0, so it cannot be loaded into.",
           Quoted(name));
    }
    Reads& reads = tensor.is_on_device[i] ? to_device_ : to_host_;
    reads.pieces.push_back({*number, piece});
    reads.dtypes.push_back(tensor.info.dtype);
    casts_ = casts_ || needs_cast;
  }
}

// The memory is filled under the target's name. The alias need not be stored, since Hugging Face
// leaves a tied head out; but if it is stored with other values, tying the two would lose those.
void LoadRequest::MatchAlias(const std::string& name, const std::string& target) {
  if (!options_.Selects(target)) {
    if (!options_.Selects(name)) return;
    Fail(ErrorKind::kInvalidArgument,
         "{}: the patterns select {} but not {}, whose memory it shares. Select both or neither.",
         source_.path(), Quoted(name), Quoted(target));
  }
  const std::optional<size_t> target_number = NumberOf(tensor_entries_, target);
  const std::optional<size_t> number = NumberOf(tensor_entries_, name);
  if (!target_number) missing_.insert(target);
  // Adding its first component makes the target unexpected unless some rank asks for it.
  components_.emplace(FirstComponent(target));
  if (!number || !target_number || !options_.Selects(name)) return;
  Claim(tensor_entries_, name, false);
  const TensorInfo& a = source_.tensors()[*number];
  const TensorInfo& b = source_.tensors()[*target_number];
  if (a.dtype != b.dtype || a.shape != b.shape ||
      !HaveSameBytes(source_, *number, *target_number)) {
    Fail(ErrorKind::kInvalidArgument,
         "{}: {} is requested as an alias of {}, but they are stored with different values. Load "
         "them as two tensors.",
         source_.path(), Quoted(name), Quoted(target));
  }
}

// Returns whether the entry `number` is an alias whose target is requested. Nothing is forgotten
// when a tensor is loaded under one of its names.
bool LoadRequest::IsCoveredByTarget(size_t number) const {
  if (number >= source_.tensors().size()) return false;
  const std::optional<std::string>& target = source_.tensors()[number].alias_of;
  return target && is_requested_[source_.TensorIndex(*target)];
}

LoadRequest::Combined LoadRequest::Combine(const Group& group) {
  std::vector<bool> on_any_rank = {options_.strict, !missing_.empty(), !options_.include.empty(),
                                   !options_.rename.empty()};
  OrOverRanks({&is_requested_, &is_expected_, &on_any_rank}, group);
  Combined combined{.any_strict = on_any_rank[0],
                    .any_missing = on_any_rank[1],
                    .any_include = on_any_rank[2],
                    .any_rename = on_any_rank[3]};
  for (size_t i = 0; i < stored_count_; ++i) {
    if (is_expected_[i] && !is_requested_[i] && !IsCoveredByTarget(i)) {
      combined.unexpected.push_back(StoredNameOf(i));
    }
  }
  std::ranges::sort(combined.unexpected);
  return combined;
}

void LoadRequest::RequireEachPatternUsed() const {
  for (const std::string& pattern : options_.include) {
    const auto is_use = [&](const Entry& entry) {
      return is_requested_[entry.number] &&
             MatchesGlob(pattern, WithoutRank(std::string(entry.name)));
    };
    if (std::ranges::any_of(tensor_entries_, is_use) ||
        std::ranges::any_of(object_entries_, is_use)) {
      continue;
    }
    Fail(ErrorKind::kNotFound,
         "{}: the pattern {} selects nothing that is both stored and in the state. Correct it.",
         source_.path(), Quoted(pattern));
  }
}

}  // namespace shardkeep
