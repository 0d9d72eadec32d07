#include "ckpt/native/chosen_copies.h"

#include <algorithm>
#include <map>
#include <utility>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "ckpt/model/naming.h"
#include "ckpt/model/per_rank.h"
#include "ckpt/native/native_source.h"

namespace shardkeep {
namespace {

bool TakesFirst(const CopyChoice& choice, const std::string& name) {
  return MatchesAnyGlob(choice.take_first, WithChangedPrefix(name, choice.rename));
}

bool MayHaveOwn(const CopyChoice& choice, const CopyTable& table, const std::string& name) {
  return choice.rank_count == table.rank_count && !choice.without_own.contains(name);
}

// Returns whether `stored` was saved per rank, and the choice gives all readers the first rank's.
bool GivesWayToFirstRank(const CopyChoice& choice, const std::string& stored) {
  if (choice.take_first.empty() || !choice.covers_per_rank) return false;
  const std::string name = WithoutRank(stored);
  return name != stored && PerRankCount(stored, name) != choice.rank_count &&
         TakesFirst(choice, name);
}

// Calls `show(entry, index)` for each name under which a reader sees `entries`, except those in
// `hidden`. For a per-rank value of which all readers get the first rank's, those are the names
// that the reading ranks ask for.
template <typename Entry, typename Show>
void ShowEntries(const std::vector<Entry>& entries, const std::set<std::string>& hidden,
                 const CopyChoice& choice, Show show) {
  std::map<std::string, size_t> firsts;
  for (size_t place = 0; place < entries.size(); ++place) {
    const std::string& name = entries[place].name;
    if (hidden.contains(name)) continue;
    if (!GivesWayToFirstRank(choice, name)) {
      show(entries[place], place);
      continue;
    }
    size_t& first = firsts.try_emplace(WithoutRank(name), place).first->second;
    if (NaturalLess(name, entries[first].name)) first = place;
  }
  for (const auto& [name, place] : firsts) {
    Entry entry = entries[place];
    for (int rank = 0; rank < std::max(1, choice.rank_count); ++rank) {
      entry.name = choice.rank_count == 0 ? name : PerRankName(name, rank, choice.rank_count);
      show(entry, place);
    }
  }
}

}  // namespace

// What a ChosenCopies shows, and where it finds each name.
struct ChosenCopies::Listing {
  Listing(const Source& stored, const CopyChoice& choice) : contents(stored.contents()) {
    contents.tensors.clear();
    contents.objects.clear();
    FindFirstNames(stored, choice);
    ListTensors(stored, choice);
    ListObjects(stored, choice);
  }

  // A pattern for any one of a tensor's names applies to the tensor.
  void FindFirstNames(const Source& stored, const CopyChoice& choice) {
    const CopyTable& table = CopyTableOf(stored);
    for (const std::string& name : table.Names()) {
      if (TakesFirst(choice, name)) first_names.insert(name);
    }
    for (const TensorInfo& tensor : stored.tensors()) {
      if (!tensor.alias_of) continue;
      const std::string target(WithoutCopyNumber(*tensor.alias_of));
      if (table.tensors.contains(target) &&
          TakesFirst(choice, std::string(WithoutCopyNumber(tensor.name)))) {
        first_names.insert(target);
      }
    }
  }

  void ListTensors(const Source& stored, const CopyChoice& choice) {
    const CopyTable& table = CopyTableOf(stored);
    std::map<std::string, std::string> first_copies;
    std::set<std::string> hidden;
    for (const auto& entry : table.tensors) {
      first_copies[CopyName(entry.first, 0)] = entry.first;
      ForEachFurtherCopy(entry.second, [&](size_t number, const Box&, const Runs&) {
        hidden.insert(CopyName(entry.first, number));
      });
    }
    ShowEntries(stored.tensors(), hidden, choice, [&](TensorInfo tensor, size_t place) {
      const auto first = first_copies.find(tensor.alias_of.value_or(tensor.name));
      if (first != first_copies.end()) {
        const std::string& name = first->second;
        tensor.name.resize(WithoutCopyNumber(tensor.name).size());
        if (tensor.alias_of) tensor.alias_of = name;
        if (MayHaveOwn(choice, table, name) || !first_names.contains(name)) tensor.digest.reset();
      } else if (tensor.alias_of && GivesWayToFirstRank(choice, *tensor.alias_of)) {
        tensor.alias_of.reset();
      }
      tensor_places[tensor.name] = place;
      contents.tensors.push_back(std::move(tensor));
    });
  }

  void ListObjects(const Source& stored, const CopyChoice& choice) {
    const CopyTable& table = CopyTableOf(stored);
    std::set<std::string> hidden;
    for (const auto& [name, holders] : table.objects) {
      for (size_t number = 0; number < holders.size(); ++number)
        hidden.insert(CopyName(name, number));
      std::optional<size_t> copy;
      if (MayHaveOwn(choice, table, name)) copy = CopyHeldBy(holders, choice.rank);
      if (!copy && first_names.contains(name)) copy = 0;
      const size_t place = stored.ObjectIndex(CopyName(name, copy.value_or(0)));
      ObjectInfo& object = contents.objects.emplace_back(stored.objects()[place]);
      object.name = name;
      if (copy) {
        object_places[name] = place;
      } else {
        // An empty object would be read without a call that could refuse it.
        object.size_bytes = std::max<int64_t>(object.size_bytes, 1);
        object.digest.reset();
      }
    }
    ShowEntries(stored.objects(), hidden, choice, [&](const ObjectInfo& object, size_t place) {
      object_places[object.name] = place;
      contents.objects.push_back(object);
    });
  }

  Contents contents;
  std::set<std::string> first_names;
  std::map<std::string, size_t> tensor_places;
  std::map<std::string, size_t> object_places;
};

ChosenCopies::ChosenCopies(SourcePtr stored, CopyChoice choice)
    : ChosenCopies(Listing(*stored, choice), stored, choice) {}

ChosenCopies::ChosenCopies(Listing listing, SourcePtr& stored, CopyChoice& choice)
    : Source(std::move(listing.contents)),
      stored_(std::move(stored)),
      choice_(std::move(choice)),
      table_(CopyTableOf(*stored_)),
      first_names_(std::move(listing.first_names)) {
  for (const TensorInfo& tensor : tensors()) {
    tensor_places_.push_back(listing.tensor_places.at(tensor.name));
  }
  for (const ObjectInfo& object : objects()) {
    const auto found = listing.object_places.find(object.name);
    object_places_.push_back(found == listing.object_places.end() ? std::nullopt
                                                                  : std::optional(found->second));
  }
}

bool ChosenCopies::HeldExactly(const std::string& tensor, std::span<const Box> boxes) const {
  const auto fits = [&](const DifferingBox& differing) {
    const bool was_held = CopyHeldBy(differing.holders, choice_.rank).has_value();
    const auto is_other_overlap = [&](const Box& box) {
      return box != differing.box && Overlap(box, differing.box);
    };
    return was_held == (std::ranges::find(boxes, differing.box) != boxes.end()) &&
           std::ranges::none_of(boxes, is_other_overlap);
  };
  return MayHaveOwn(choice_, table_, tensor) &&
         std::ranges::all_of(table_.tensors.at(tensor), fits);
}

bool ChosenCopies::Held(const std::string& object) const {
  return MayHaveOwn(choice_, table_, object) && CopyHeldBy(table_.objects.at(object), choice_.rank);
}

uint64_t ChosenCopies::SavedLayout(size_t tensor) const {
  const std::optional<std::string>& target = tensors()[tensor].alias_of;
  return table_.layout.at(tensor_places_[target ? TensorIndex(*target) : tensor]);
}

bool ChosenCopies::HaveSameCopies(const std::string& a, const std::string& b) const {
  const auto of_a = table_.tensors.find(a);
  const auto of_b = table_.tensors.find(b);
  if (of_a == table_.tensors.end() || of_b == table_.tensors.end()) return false;
  if (of_a->second != of_b->second) return false;
  const auto is_equal = [&](size_t number) {
    return stored_->tensors()[stored_->TensorIndex(CopyName(a, number))].digest ==
           stored_->tensors()[stored_->TensorIndex(CopyName(b, number))].digest;
  };
  bool are_equal = is_equal(0);
  ForEachFurtherCopy(of_a->second, [&](size_t number, const Box&, const Runs&) {
    are_equal = are_equal && is_equal(number);
  });
  return are_equal;
}

void ChosenCopies::Refuse(const std::vector<std::string>& names) const {
  std::string message = fmt::format(
      "{}: the ranks that saved it held different copies of {}. Each rank gets its own back in a "
      "load on the same {} in the same layout.",
      path(), QuotedList(names), Counted(table_.rank_count, "rank"));
  if (const int64_t others = std::ssize(table_.Names()) - std::ssize(names); others > 0) {
    message += fmt::format(" 'shardkeep inspect' lists them with {} that differed.",
                           Counted(others, "further value"));
  }
  CopyChoice::Advice advice = choice_.advice ? choice_.advice(*this, names) : CopyChoice::Advice();
  if (!advice.text.empty()) message += " " + advice.text;
  throw Error(ErrorKind::kInvalidArgument, message, std::move(advice.remedies));
}

std::vector<PiecePlace> ChosenCopies::PlacesOf(size_t tensor) const {
  return stored_->PlacesOf(tensor_places_.at(tensor));
}

std::vector<PiecePlace> ChosenCopies::PlacesIn(size_t tensor, const Box& within) const {
  return stored_->PlacesIn(tensor_places_.at(tensor), within);
}

bool ChosenCopies::IsTransposed(size_t tensor) const {
  return stored_->IsTransposed(tensor_places_.at(tensor));
}

TensorRead ChosenCopies::ReadOfOwnCopy(const TensorRead& read,
                                       const std::vector<DifferingBox>& boxes) const {
  const std::string& name = tensors()[read.tensor].name;
  size_t earlier_copies = 0;
  for (const auto& [box, holders] : boxes) {
    if (!Overlap(box, read.piece.box)) {
      earlier_copies += holders.size() - 1;
      continue;
    }
    const std::optional<size_t> copy = CopyHeldBy(holders, choice_.rank);
    const bool is_own = copy && Hull(box, read.piece.box) == box;
    if (!is_own && !MayTakeFirst(name)) Refuse({name});
    if (!is_own || copy == 0) break;
    TensorRead own{stored_->TensorIndex(CopyName(name, earlier_copies + *copy)), read.piece};
    for (size_t d = 0; d < box.offset.size(); ++d) own.piece.box.offset[d] -= box.offset[d];
    return own;
  }
  return {tensor_places_[read.tensor], read.piece};
}

void ChosenCopies::DoRead(std::span<const TensorRead> reads, const ReadOptions& options) const {
  std::vector<TensorRead> of_stored;
  of_stored.reserve(reads.size());
  std::set<std::string> refused;
  for (const TensorRead& read : reads) {
    const std::string& name = tensors()[read.tensor].name;
    const auto differing = table_.tensors.find(name);
    if (differing != table_.tensors.end() && MayHaveOwn(choice_, table_, name)) {
      of_stored.push_back(ReadOfOwnCopy(read, differing->second));
      continue;
    }
    if (differing != table_.tensors.end() && !MayTakeFirst(name)) refused.insert(name);
    of_stored.push_back({tensor_places_[read.tensor], read.piece});
  }
  if (!refused.empty()) Refuse({refused.begin(), refused.end()});
  stored_->Read(of_stored, options);
}

void ChosenCopies::DoReadObject(size_t object, int64_t offset, MutableByteSpan out) const {
  const std::optional<size_t> place = object_places_[object];
  if (!place) Refuse({objects()[object].name});
  stored_->ReadObjectBytes(*place, offset, out);
}

SourcePtr ChooseCopies(const SourcePtr& source, CopyChoice choice) {
  if (const auto* earlier = dynamic_cast<const ChosenCopies*>(source.get())) {
    if (!choice.advice) choice.advice = earlier->choice().advice;
  }
  SourcePtr stored = WithEveryCopy(source);
  const auto gives_way = [&](const auto& entry) { return GivesWayToFirstRank(choice, entry.name); };
  if (CopyTableOf(*stored).empty() && std::ranges::none_of(stored->tensors(), gives_way) &&
      std::ranges::none_of(stored->objects(), gives_way)) {
    return stored;
  }
  return std::make_shared<ChosenCopies>(std::move(stored), std::move(choice));
}

SourcePtr WithEveryCopy(const SourcePtr& source) {
  const auto* chosen = dynamic_cast<const ChosenCopies*>(source.get());
  return chosen != nullptr ? chosen->stored() : source;
}

const Source& WithEveryCopy(const Source& source) {
  const auto* chosen = dynamic_cast<const ChosenCopies*>(&source);
  return *(chosen != nullptr ? chosen->stored().get() : &source);
}

const CopyTable& CopyTableOf(const Source& source) {
  static const CopyTable kNone;
  const auto* native = dynamic_cast<const NativeSource*>(&WithEveryCopy(source));
  return native != nullptr ? native->manifest().copies : kNone;
}

}  // namespace shardkeep
