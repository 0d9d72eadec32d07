// Turns a pickle's nodes into the Values that convert/containers/pickle/python.h describes.
#pragma once

#include <functional>
#include <optional>
#include <string>

#include "ckpt/model/box.h"
#include "ckpt/model/value.h"
#include "convert/containers/pickle/pickle.h"

namespace shardkeep {

// ToValue calls this once for each object and each persistent id. It returns the Value to use for
// the node, or nothing to get the default.
using NodeHook = std::function<std::optional<Value>(PyNode)>;

// Returns `node` of `pickle` as a Value. Throws Error (kUnsupported) if it is nested too deeply, or
// if a small pickle expands to an enormous value by naming the same parts over and over.
Value ToValue(const Pickle& pickle, PyNode node, const NodeHook& hook = {});

// Returns the bytes that `node` encodes in any protocol, or nothing if it is not bytes.
std::optional<std::string> BytesOf(PyNode node);

// Returns the numbers in a torch.Size, or in a list or tuple of integers. Returns nothing if `node`
// is neither, if a number is negative, or if there are more than kMaxDimensions.
std::optional<Dims> ExtentsOf(PyNode node);

}  // namespace shardkeep
