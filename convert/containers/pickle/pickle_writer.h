#pragma once

#include <functional>
#include <set>
#include <string>

#include "ckpt/model/value.h"

namespace shardkeep {

struct PickleOptions {
  // A class or function that is named in a pickle runs in whoever loads it. So only those that
  // torch.load accepts with weights_only=True are written as such, and those named here. Any
  // other tagged value is written as {"__shardkeep_type__": tag, "value": content}, which Shardkeep
  // reads as the tagged value again.
  std::set<std::string> trusted;

  // Gives the call that stands for a reference or a "tensor", or None to leave it plain data.
  std::function<Value(const Value&)> tensor;
};

inline constexpr std::string_view kStandInKey = "__shardkeep_type__";
// The stand-in's tag for a dict with a key that needs one too. Its content is a list of pairs.
inline constexpr std::string_view kPairsTag = "dict as pairs";

// Tagged with this, a tuple is written as a persistent id. No file can give a value this tag.
inline constexpr std::string_view kPersistentIdTag = "persistent id";

// Protocol 2, with only the opcodes that weights_only=True accepts. Throws Error (kUnsupported)
// for a string of 2 GiB or more.
std::string WritePickle(const Value& value, const PickleOptions& options = {});

// Whether any part of `value` would be written as plain data in place of what it was.
bool NeedsStandIn(const Value& value, const std::set<std::string>& trusted = {});

}  // namespace shardkeep
