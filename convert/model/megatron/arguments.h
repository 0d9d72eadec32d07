// Reads and edits the command-line arguments that Megatron stores in a checkpoint, and the other
// values of its common state.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "ckpt/model/source.h"

namespace shardkeep::megatron {

inline constexpr std::string_view kRandomStatePrefix = "rng_state/";
// A conversion sets this argument once it has changed the dtypes, so that those in the YAML file of
// Megatron-Bridge or NeMo no longer hold.
inline constexpr const char* kOutdatedArgument = "settings_file_outdated";

// The degrees of parallelism of the job that wrote a checkpoint.
struct Parallelism {
  int64_t tp = 1;
  int64_t pp = 1;
  int64_t vpp = 1;
  int64_t ep = 1;
  int64_t expert_tp = 1;

  friend bool operator==(const Parallelism&, const Parallelism&) = default;
};

// Returns the degrees of parallelism in Megatron's `args`. One that is missing or None is 1, except
// that `expert_tp` defaults to `tp`. Throws Error (kCorrupt), naming `path`, for an absurd one.
Parallelism ParallelismOf(const Value& args, const std::string& path);

// Returns whether the argument `flag` is True in `args`.
bool IsSet(const Value& args, std::string_view flag);

// Returns the object `name` of `source`, or None if there is no such object.
Value ObjectOrNone(const Source& source, std::string_view name);

// These return a copy of `value` in which the field `name` is set or removed. `value` may be a
// dict, or an instance whose attributes are the fields. Anything else counts as an empty dict.
Value WithField(const Value& value, const std::string& name, Value field);
Value WithoutField(const Value& value, const std::string& name);

// Returns whether `key` is one under which Megatron saves a model: "model", or one like "model1"
// for a virtual pipeline stage.
bool IsModelKey(std::string_view key);

// Returns the name of one rank's part of a ShardedObject, such as "rng_state/shard_0.1_2.2" for the
// `position` (0, 1) in a `grid` of 2 by 2. Megatron stores such an object inside a list of one.
std::string ShardedObjectName(std::string_view key, const Dims& position, const Dims& grid);
bool IsShardedObjectName(std::string_view name);

// Returns what follows `prefix` in `text`, or nothing if `text` does not start with it.
std::optional<std::string_view> After(std::string_view text, std::string_view prefix);

// If `text` starts with `prefix` and a number, removes both and returns the number. Otherwise
// leaves `text` alone and returns nothing.
std::optional<int64_t> TakeNumber(std::string_view& text, std::string_view prefix);

}  // namespace shardkeep::megatron
