#include "python/bindings/values.h"

#include <utility>

#include "ckpt/base/fail.h"
#include "ckpt/model/limits.h"

namespace shardkeep::python {
namespace {

nb::module_ ValuesModule() { return nb::module_::import_("shardkeep._state._values"); }

Value Encoded(nb::handle object, int depth);

Value::Items EncodedItems(nb::handle sequence, int depth) {
  Value::Items items;
  for (const nb::handle item : sequence) items.push_back(Encoded(item, depth + 1));
  return items;
}

Value Encoded(nb::handle object, int depth) {
  if (depth > kMaxValueDepth) {
    Fail(ErrorKind::kInvalidArgument, "it holds itself, or is nested more than {} deep.",
         kMaxValueDepth);
  }
  PyObject* const raw = object.ptr();
  if (object.is_none()) return {};
  if (PyBool_Check(raw)) return raw == Py_True;
  if (PyFloat_CheckExact(raw)) return PyFloat_AsDouble(raw);
  if (int64_t number = 0; PyLong_CheckExact(raw) && nb::try_cast(object, number)) return number;
  if (std::string text; PyUnicode_CheckExact(raw) && nb::try_cast(object, text)) return text;
  if (PyBytes_CheckExact(raw)) return Value::Bytes(FromBytes(nb::borrow<nb::bytes>(object)));
  if (PyList_CheckExact(raw)) return Value::List(EncodedItems(object, depth));
  if (PyTuple_CheckExact(raw)) return Value::Tuple(EncodedItems(object, depth));
  if (PyDict_CheckExact(raw)) {
    Value::Entries entries;
    for (const auto [key, item] : nb::borrow<nb::dict>(object)) {
      entries.emplace_back(Encoded(key, depth + 1), Encoded(item, depth + 1));
    }
    return Value::Dict(std::move(entries));
  }
  const nb::object parts = ValuesModule().attr("take_apart")(object);
  if (parts[0].is_none()) return Encoded(parts[1], depth);
  return Value::Tagged(nb::cast<std::string>(parts[0]), Encoded(parts[1], depth + 1));
}

}  // namespace

Value ToValue(nb::handle object) { return Encoded(object, 0); }

nb::object FromValue(const Value& value, bool use_torch) {
  using enum Value::Kind;
  switch (value.kind()) {
    case kNull:
      return nb::none();
    case kBool:
      return nb::bool_(value.AsBool());
    case kInt:
      return nb::int_(value.AsInt());
    case kFloat:
      return nb::float_(value.AsFloat());
    case kString:
      return nb::cast(value.AsString());
    case kBytes:
      return ToBytes(value.AsBytes());
    case kList:
    case kTuple: {
      nb::list items;
      for (const Value& item : value.items()) items.append(FromValue(item, use_torch));
      return value.kind() == kList ? nb::object(items) : nb::tuple(nb::handle(items));
    }
    case kDict: {
      nb::dict entries;
      for (const auto& [key, item] : value.entries()) {
        entries[FromValue(key, use_torch)] = FromValue(item, use_torch);
      }
      return entries;
    }
    case kTagged:
      break;
  }
  return ValuesModule().attr("put_together")(value.tag(), FromValue(value.content(), use_torch),
                                             use_torch);
}

}  // namespace shardkeep::python
