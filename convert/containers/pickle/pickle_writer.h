// Writes Values as pickles that torch.load accepts with weights_only=True.
#pragma once

#include <functional>
#include <set>
#include <string>

#include "ckpt/model/value.h"

namespace shardkeep {

struct PickleOptions {
  // The additional classes and functions, as "module.name", that the pickle may name. Whatever a
  // pickle names runs in the process that loads it, so by default only the names that torch.load
  // accepts with weights_only=True are written. Any other tagged value is written as a stand-in,
  // the plain dict {"__shardkeep_type__": tag, "value": content}, which Shardkeep reads back as the
  // tagged value.
  std::set<std::string> trusted;

  // Returns the call that rebuilds a value tagged "tensor reference" or "tensor". If it returns
  // None, the value is written as a stand-in.
  std::function<Value(const Value&)> tensor;
};

// The key under which a stand-in dict holds the tag of the value that it replaces.
inline constexpr std::string_view kStandInKey = "__shardkeep_type__";
// A dict cannot be a key. So a dict that has a stand-in among its keys becomes a stand-in itself,
// with this tag and a list of pairs as its content.
inline constexpr std::string_view kPairsTag = "dict as pairs";

// A tuple with this tag is written as a persistent id. No file can give a value this tag.
inline constexpr std::string_view kPersistentIdTag = "persistent id";

// Returns `value` as a pickle of protocol 2, with only the opcodes that weights_only=True accepts.
// Throws Error (kUnsupported) for a string of 2 GiB or more.
std::string WritePickle(const Value& value, const PickleOptions& options = {});

// Returns whether WritePickle would replace any part of `value` by a stand-in, given the names in
// `trusted`. Tensors do not count.
bool NeedsStandIn(const Value& value, const std::set<std::string>& trusted = {});

}  // namespace shardkeep
