// From a pickle's nodes to the Values that convert/containers/pickle/python.h describes.
#pragma once

#include <functional>
#include <optional>
#include <string>

#include "ckpt/model/box.h"
#include "ckpt/model/value.h"
#include "convert/containers/pickle/pickle.h"

namespace shardkeep {

// Is asked first about each object and persistent id, once.
using NodeHook = std::function<std::optional<Value>(PyNode)>;

// Throws Error (kUnsupported) for nesting that is too deep, and for a few bytes that stand for an
// enormous value by naming the same parts over and over.
Value ToValue(const Pickle& pickle, PyNode node, const NodeHook& hook = {});

// Of bytes in any of the ways that the protocols spell them.
std::optional<std::string> BytesOf(PyNode node);

// Of a torch.Size or a sequence of integers, none negative, with no more than a tensor may have.
std::optional<Dims> ExtentsOf(PyNode node);

}  // namespace shardkeep
