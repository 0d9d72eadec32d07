// How the flat names of a checkpoint were nested in Python, so that an export can nest them again.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "ckpt/model/limits.h"
#include "ckpt/model/source.h"
#include "convert/containers/tensor_names.h"
#include "convert/containers/torch/module_versions.h"

namespace shardkeep {

struct Nesting {
  enum class Kind : uint8_t { kLeaf, kDict, kList, kTuple };

  Kind kind = Kind::kLeaf;
  Value key;  // In its parent: a string or an integer.
  std::vector<Nesting> children;
  bool is_array = false;           // Of a leaf: it was NumPy's, and not torch's.
  ModuleVersions module_versions;  // Of a dict.

  bool IsFlat() const;
  // Whether NestNames gives just this when there is no record.
  bool IsImplied() const;
};

// The name of what stands under `key` in the container `parent`, which is null for the root.
std::string ChildName(const std::string* parent, const Value& key);

// The name of a root that is no container.
inline constexpr std::string_view kRootName = "value";

// A container without tensors stays one object if it has more entries than this. The Python package
// takes this limit and the next from here, so that a save gives the names that a torch file has.
inline constexpr size_t kMostEntriesTakenApart = 1000;

// The record of a nesting holds containers up to this depth.
inline constexpr int kMaxNestingDepth = kMaxValueDepth / 2;

// From the keys that lead to each leaf, of which integers are places in lists.
Nesting NestingOfPaths(const std::vector<Value::Items>& paths);

std::string EncodeNesting(const Nesting& nesting);

// Of encoded nestings, one that has the keys of all, in the order of their first appearance.
std::string UniteNestings(std::span<const std::string> encoded);

// The leaves that were NumPy's arrays.
std::vector<std::string> ArrayNames(const Nesting& nesting);

// Nests `names` as the source's metadata says. Any that it does not know, as after a renaming,
// stand at the top. A list that has lost items becomes a dict.
Nesting NestNames(const Source& source, const std::vector<std::string>& names);

// Builds the containers, and has `leaf` give the value for each name. With `tag_state_dicts`,
// a dict that has modules' versions becomes a "state dict" of convert/containers/pickle/python.h.
Value BuildNested(const Nesting& nesting, const std::function<Value(const std::string&)>& leaf,
                  bool tag_state_dicts = false);

// Calls `visit` with each name and the keys that lead to it, of which those of dicts are strings.
void ForEachLeaf(const Nesting& nesting,
                 const std::function<void(const std::string&, const Value::Items&)>& visit);

}  // namespace shardkeep
