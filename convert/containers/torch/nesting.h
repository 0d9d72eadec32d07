// Records how the flat, dotted names of a checkpoint were nested in Python's dicts, lists and
// tuples, so that an export can nest them again.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "ckpt/model/limits.h"
#include "ckpt/model/source.h"
#include "convert/containers/tensor_names.h"
#include "convert/containers/torch/module_versions.h"

namespace shardkeep {

// A tree of containers, in which each leaf is one tensor or object.
struct Nesting {
  enum class Kind : uint8_t { kLeaf, kDict, kList, kTuple };

  Kind kind = Kind::kLeaf;
  Value key;  // The node's key in its parent, which is a string or an integer.
  std::vector<Nesting> children;
  bool is_array = false;           // True for a leaf that was a NumPy array, and not a tensor.
  ModuleVersions module_versions;  // The modules' versions, if the node is a state dict.

  // Returns whether this is a dict of leaves under string keys.
  bool IsFlat() const;
  // Returns whether NestNames would give this same nesting without any record of it.
  bool IsImplied() const;
};

// Returns the dotted name of the entry `key` in the container named `*parent`. `parent` is null for
// the root.
std::string ChildName(const std::string* parent, const Value& key);

// The name that a checkpoint's value gets if it is a single leaf, and not a container.
inline constexpr std::string_view kRootName = "value";

// A container without tensors stays one object if it has more entries than this. The Python package
// takes this limit and the next from here, so that a save gives the names that a torch file has.
inline constexpr size_t kMostEntriesTakenApart = 1000;

// The greatest depth of containers that an encoded nesting keeps.
inline constexpr int kMaxNestingDepth = kMaxValueDepth / 2;

// Returns the nesting for `paths`, each of which lists the keys that lead to one leaf. An integer
// key is taken for an index into a list.
Nesting NestingOfPaths(const std::vector<Value::Items>& paths);

// Returns `nesting` as JSON, which is stored in `Contents::metadata` under kNestingKey.
std::string EncodeNesting(const Nesting& nesting);

// Merges the `encoded` nestings into one that has the keys of all, in the order of their first
// appearance.
std::string UniteNestings(std::span<const std::string> encoded);

// Returns the names of the leaves that were NumPy arrays.
std::vector<std::string> ArrayNames(const Nesting& nesting);

// Returns `names` nested as the metadata of `source` says. A name that the metadata does not know,
// as after a renaming, goes at the top. A list that has lost any but its last items becomes a dict.
// If two keys of one container would collide, the result is one flat dict of all `names`.
Nesting NestNames(const Source& source, const std::vector<std::string>& names);

// Returns the name of each container in the metadata of `source` with its keys, which are in their
// order and joined with null characters. The root has no name, and a container is left out if a key
// has such a character. This costs far less than NestNames, whose containers have a part of these.
std::vector<std::pair<std::optional<std::string>, std::string>> RecordedKeys(const Source& source);

// Returns the containers of `nesting`, filled with what `leaf` returns for each name. If
// `tag_state_dicts` is set, a dict that has modules' versions becomes a "state dict" of
// convert/containers/pickle/python.h.
Value BuildNested(const Nesting& nesting, const std::function<Value(const std::string&)>& leaf,
                  bool tag_state_dicts = false);

// Calls `visit` with the name of each leaf and the keys that lead to it. The keys of dicts are
// given as strings, even if they were integers.
void ForEachLeaf(const Nesting& nesting,
                 const std::function<void(const std::string&, const Value::Items&)>& visit);

}  // namespace shardkeep
