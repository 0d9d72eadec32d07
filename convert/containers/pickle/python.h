// Represents Python's values as Values, and offers helpers to inspect and build them.
//
// None, bool, int, float, str, bytes, list, tuple and dict (also OrderedDict and defaultdict)
// become the Value kinds of those names. Everything else becomes a Tagged value, which is plain
// data that never runs. These are the tags and their contents:
//
//   "int"                  the decimal digits of an integer that needs more than 64 bits
//   "set", "frozenset"     a list
//   "bytearray"            bytes
//   "surrogates"           the bytes of a str that is not UTF-8
//   "global"               the name of a class, function or constant, such as "torch.bfloat16"
//   "ndarray", "tensor"    {"dtype": "F32", "shape": [...], "data": row-major little-endian bytes}
//   "tensor reference"     the number of a tensor that is kept elsewhere, such as in a TorchFile
//   "state dict"           a tuple of a dict and the `_metadata` that a torch module gave it
//   "cycle"                None, where a value holds itself
//   "module.Class"         an instance: a dict that may have "call" or "new" (the arguments that
//                          make it), "keywords", "state", "items" and "entries"
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include "ckpt/model/box.h"
#include "ckpt/model/dtype.h"
#include "ckpt/model/value.h"

namespace shardkeep {

inline constexpr std::string_view kGlobalTag = "global";
inline constexpr std::string_view kArrayTag = "ndarray";
inline constexpr std::string_view kTensorTag = "tensor";
inline constexpr std::string_view kReferenceTag = "tensor reference";
inline constexpr std::string_view kStateDictTag = "state dict";
inline constexpr std::string_view kNamespaceClass = "argparse.Namespace";

bool HasTag(const Value& value, std::string_view tag);
// Returns whether `value` is a list or a tuple.
bool IsSequence(const Value& value);

// Returns whether `value` is an instance of a class, with a tag of the form "module.Class".
bool IsInstance(const Value& value);

// Returns the entry `name` of a dict, or the attribute `name` of an instance. Returns null if there
// is none, or if `value` is of another kind.
const Value* FindField(const Value& value, std::string_view name);

// The functions whose names end in "Of" take a pointer so that calls can be chained. Each returns
// an empty result if `value` is null or of another kind.
const Value::Items& ItemsOf(const Value* value);
const Value::Entries& EntriesOf(const Value* value);
const Value* FieldOf(const Value* value, std::string_view name);
// Returns an int, or the value of an enum member, which is pickled as a call with that value.
std::optional<int64_t> IntOf(const Value* value);
// Returns a float, or an int converted to one.
std::optional<double> FloatOf(const Value* value);
std::optional<bool> BoolOf(const Value* value);
std::optional<std::string> StringOf(const Value* value);
// Returns the numbers in a torch.Size, or in a list or tuple of ints.
std::optional<Dims> DimsOf(const Value* value);
// Returns the dtype that a global such as torch.bfloat16 names.
std::optional<DType> DTypeOf(const Value* value);

// Returns the number of the tensor that a "tensor reference" refers to.
std::optional<size_t> ReferenceOf(const Value* value);

// Returns `key` itself if it is a string, and otherwise the text that Python would print for it.
std::string KeyName(const Value& key);

// Returns whether `matches` is true of `value`, or of anything inside it at any depth.
bool AnyPart(const Value& value, const std::function<bool(const Value&)>& matches);

// Returns a copy of `value` in which each "tensor reference" is what `replace` returns for it.
Value WithReferencesReplaced(const Value& value, const std::function<Value(const Value&)>& replace);

Value Global(std::string name);

// Returns the value that represents a call of `function`, given as "module.name", with `arguments`.
Value Call(std::string function, Value::Items arguments);
// Returns an instance of the class `type` that is made without calling the class, and is then given
// `state` unless that is None.
Value Instance(std::string type, Value state);
Value TorchSize(const Dims& shape);
Value Reference(size_t tensor);

// Returns an array that holds its row-major `data` itself. `tag` is kArrayTag or kTensorTag.
Value InlineArray(std::string_view tag, DType dtype, const Dims& shape, std::string data);

// Returns PyTorch's name for `dtype`, such as "torch.bfloat16", or nothing for the 6-bit floats,
// which PyTorch lacks. One element of PyTorch's 4-bit float type holds two of Shardkeep's.
std::optional<std::string_view> TorchDTypeName(DType dtype);
std::optional<DType> ParseTorchDType(std::string_view name);

}  // namespace shardkeep
