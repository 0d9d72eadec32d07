// Reads a checkpoint in which values differ between the ranks that saved it.
#pragma once

#include <functional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "ckpt/base/error.h"
#include "ckpt/model/copy_table.h"
#include "ckpt/model/naming.h"
#include "ckpt/model/source.h"

namespace shardkeep {

// Says which copy a reader gets.
struct CopyChoice {
  // The reader's rank, and the number of ranks that load. A count of 0 means that the reader has no
  // copy of its own.
  int rank = 0;
  int rank_count = 0;
  // Patterns of the names for which a reader without a copy of its own gets the lowest rank's. They
  // are matched after `rename`.
  std::vector<std::string> take_first;
  std::vector<PrefixChange> rename;
  // Whether `take_first` also applies to values that another number of ranks saved per rank.
  bool covers_per_rank = true;
  // Names for which the reader's own copy does not count, since another rank has none.
  std::set<std::string> without_own;

  struct Advice {
    std::string text;  // Sentences for the message, which name no option. It may be empty.
    std::vector<Remedy> remedies;
  };
  // If this is set, it returns what to add to the error with which `names` are refused.
  std::function<Advice(const Source& source, std::span<const std::string> names)> advice;
};

// A Source that shows each value that has several copies once, under its own name. Reading a value
// for which the choice gives no copy throws Error (kInvalidArgument).
class ChosenCopies final : public Source {
 public:
  // `stored` must show every copy under its stored name.
  ChosenCopies(SourcePtr stored, CopyChoice choice);

  const SourcePtr& stored() const { return stored_; }
  const CopyChoice& choice() const { return choice_; }
  const CopyTable& table() const { return table_; }

  // HeldExactly returns whether `boxes` are exactly those differing boxes of `tensor` that this
  // rank held in the save. Held returns whether it held a copy of `object`.
  bool HeldExactly(const std::string& tensor, std::span<const Box> boxes) const;
  bool Held(const std::string& object) const;

  // Returns the sum of the LayoutTerms with which a tensor was saved.
  uint64_t SavedLayout(size_t tensor) const;

  // Returns whether two tensors both have several copies, and the same ones on the same ranks.
  bool HaveSameCopies(const std::string& a, const std::string& b) const;

  bool MayTakeFirst(const std::string& name) const { return first_names_.contains(name); }

  // Throws the error that a reader gets for these names, of which the choice has no copy.
  [[noreturn]] void Refuse(const std::vector<std::string>& names) const;

  std::vector<PiecePlace> PlacesOf(size_t tensor) const override;
  std::vector<PiecePlace> PlacesIn(size_t tensor, const Box& within) const override;
  bool IsTransposed(size_t tensor) const override;

 private:
  struct Listing;
  ChosenCopies(Listing listing, SourcePtr& stored, CopyChoice& choice);

  void DoRead(std::span<const TensorRead> reads, const ReadOptions& options) const override;
  void DoReadObject(size_t object, int64_t offset, MutableByteSpan out) const override;

  TensorRead ReadOfOwnCopy(const TensorRead& read, const std::vector<DifferingBox>& boxes) const;

  SourcePtr stored_;
  CopyChoice choice_;
  const CopyTable& table_;
  std::set<std::string> first_names_;  // The names in the table that `take_first` matches.
  // The index in `stored_` of each tensor or of its first copy, and of each object that can be
  // read.
  std::vector<size_t> tensor_places_;
  std::vector<std::optional<size_t>> object_places_;
};

// Returns `source` with `choice` in place of any earlier choice. The earlier `advice` stays unless
// `choice` has one. If there is nothing to choose, the result is not a ChosenCopies.
SourcePtr ChooseCopies(const SourcePtr& source, CopyChoice choice);

// Returns `source` without a choice, so that every copy is a tensor or an object of its own.
SourcePtr WithEveryCopy(const SourcePtr& source);
const Source& WithEveryCopy(const Source& source);

// Returns the table of the copies in `source`, which is empty unless that is a native checkpoint.
const CopyTable& CopyTableOf(const Source& source);

}  // namespace shardkeep
