// The command-line arguments that Megatron stores, and the other values of its common state.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "ckpt/model/source.h"

namespace shardkeep::megatron {

inline constexpr std::string_view kRandomStatePrefix = "rng_state/";
// This argument is set once a conversion has changed the dtypes that a YAML file of settings
// states.
inline constexpr const char* kOutdatedArgument = "settings_file_outdated";

// The sizes of the job that wrote a checkpoint.
struct Parallelism {
  int64_t tp = 1;
  int64_t pp = 1;
  int64_t vpp = 1;
  int64_t ep = 1;
  int64_t expert_tp = 1;

  friend bool operator==(const Parallelism&, const Parallelism&) = default;
};

// A size that is missing or None is 1. Throws Error (kCorrupt), naming `path`, for an absurd one.
Parallelism ParallelismOf(const Value& args, const std::string& path);

bool IsSet(const Value& args, std::string_view flag);

// None if there is no such object.
Value ObjectOrNone(const Source& source, std::string_view name);

// These work on a dict or on the attributes of an instance. Anything else counts as an empty dict.
Value WithField(const Value& value, const std::string& name, Value field);
Value WithoutField(const Value& value, const std::string& name);

// "model", or "model1" for a virtual stage.
bool IsModelKey(std::string_view key);

// "rng_state/shard_0.1_2.2". Megatron stores such an object inside a list of one.
std::string ShardedObjectName(std::string_view key, const Dims& position, const Dims& grid);
bool IsShardedObjectName(std::string_view name);

// What follows `prefix`, if `text` starts with it.
std::optional<std::string_view> After(std::string_view text, std::string_view prefix);

// Takes `prefix` and a number off the front of `text`, or leaves it alone.
std::optional<int64_t> TakeNumber(std::string_view& text, std::string_view prefix);

}  // namespace shardkeep::megatron
