// Python's values as Values. None, bool, int, float, str, bytes, list, tuple and dict (OrderedDict
// and defaultdict too) are the kinds of those names. All else is Tagged, and inert:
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
//   "module.Class"         a dict with those that apply of "call" or "new" (the arguments that make
//                          it), "keywords", "state", "items" and "entries"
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
bool IsSequence(const Value& value);  // A list or a tuple.
bool IsInstance(const Value& value);

// The entry of a dict, or the attribute of an instance. Null if there is none, whatever the kind.
const Value* FindField(const Value& value, std::string_view name);

// These are empty for null and for a value of another kind.
const Value::Items& ItemsOf(const Value* value);
const Value::Entries& EntriesOf(const Value* value);
const Value* FieldOf(const Value* value, std::string_view name);
// Of an enumeration's member too, which is pickled as a call with its value.
std::optional<int64_t> IntOf(const Value* value);
std::optional<double> FloatOf(const Value* value);  // Of an int too.
std::optional<bool> BoolOf(const Value* value);
std::optional<std::string> StringOf(const Value* value);
std::optional<Dims> DimsOf(const Value* value);    // Of a torch.Size, or a sequence of ints.
std::optional<DType> DTypeOf(const Value* value);  // Of a global such as torch.bfloat16.
std::optional<size_t> ReferenceOf(const Value* value);

// A string itself, and any other key as Python would print it.
std::string KeyName(const Value& key);

// Whether it matches, or anything in it at any depth.
bool AnyPart(const Value& value, const std::function<bool(const Value&)>& matches);
Value WithReferencesReplaced(const Value& value, const std::function<Value(const Value&)>& replace);

Value Global(std::string name);
Value Call(std::string function, Value::Items arguments);
// An instance that is made without a call of its class, and then given `state` unless that is None.
Value Instance(std::string type, Value state);
Value TorchSize(const Dims& shape);
Value Reference(size_t tensor);
Value InlineArray(std::string_view tag, DType dtype, const Dims& shape, std::string data);

// "torch.bfloat16". Empty for F6, which PyTorch lacks. One element of torch's F4 is two of ours.
std::optional<std::string_view> TorchDTypeName(DType dtype);
std::optional<DType> ParseTorchDType(std::string_view name);

}  // namespace shardkeep
