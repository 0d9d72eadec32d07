// Matches the names, dtypes and shapes that a load asks for with those that are stored.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "ckpt/context.h"
#include "ckpt/load.h"
#include "ckpt/model/source.h"
#include "ckpt/model/state_dict.h"

namespace shardkeep {

// One rank's request, matched with what is stored. The constructor's arguments are borrowed.
class LoadRequest {
 public:
  struct Object {
    std::string name;
    bool per_rank = false;
    size_t stored = 0;
  };

  struct Reads {
    std::vector<TensorRead> pieces;
    std::vector<DType> dtypes;  // The dtype of each piece's memory.
  };

  // What the requests of all ranks amount to.
  struct Combined {
    bool any_strict = false;
    bool any_missing = false;
    bool any_include = false;
    bool any_rename = false;
    std::vector<std::string> unexpected;
  };

  // Throws Error (kInvalidArgument) for a tensor that is stored but cannot be loaded as requested.
  LoadRequest(const StateDict& state, const Source& source, const LoadOptions& options, int rank,
              int rank_count);
  LoadRequest(const LoadRequest&) = delete;
  LoadRequest& operator=(const LoadRequest&) = delete;

  // Combines this rank's request with those of the others. All ranks must call this together.
  Combined Combine(const Group& group);

  // Throws Error (kNotFound) for an `include` pattern by which no rank loads anything. Call it
  // after Combine.
  void RequireEachPatternUsed() const;

  const std::set<std::string>& missing() const { return missing_; }
  const Reads& to_host() const { return to_host_; }
  const Reads& to_device() const { return to_device_; }
  bool casts() const { return casts_; }
  const std::vector<Object>& objects() const { return objects_; }

 private:
  // A stored tensor or object, under its name after `rename`. Tensors are numbered first, and then
  // objects.
  struct Entry {
    std::string_view name;  // It lies in the source, or in `new_names_`.
    size_t number = 0;
  };
  using Entries = std::vector<Entry>;  // Entries are sorted by name.

  void ListEntries();
  void MarkExpected();
  std::optional<size_t> NumberOf(const Entries& entries, std::string_view name);
  void RequireNothingLeftOut() const;
  const std::string& StoredNameOf(size_t number) const;
  std::optional<size_t> Claim(const Entries& entries, const std::string& name, bool per_rank);
  void MatchTensor(const std::string& name, const StateDict::Tensor& tensor);
  void MatchAlias(const std::string& name, const std::string& target);
  bool IsCoveredByTarget(size_t number) const;

  const Source& source_;
  const LoadOptions& options_;
  int rank_;
  int rank_count_;
  size_t stored_count_;
  std::vector<std::string> new_names_;  // The names after `rename`. It is empty without one.
  Entries tensor_entries_;
  Entries object_entries_;
  size_t next_entry_ = 0;  // The place after the entry that was found last.
  // `is_requested_` and `is_expected_` have a flag for each stored entry. After Combine, they cover
  // all ranks.
  std::vector<bool> is_requested_;
  std::vector<bool> is_expected_;  // A strict load fails unless some rank requests the entry.
  std::set<std::string, std::less<>> components_;
  std::set<std::string> missing_;
  Reads to_host_;
  Reads to_device_;
  bool casts_ = false;
  std::vector<Object> objects_;
};

}  // namespace shardkeep
