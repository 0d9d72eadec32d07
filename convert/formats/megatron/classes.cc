#include "convert/formats/megatron/classes.h"

#include <utility>

#include "convert/containers/pickle/python.h"

namespace shardkeep::megatron {
namespace {

// NumPy 2 has moved this function, but keeps the old name for pickles.
constexpr const char* kReconstruct = "numpy.core.multiarray._reconstruct";

Value Built(const std::string& function, Value::Items arguments, Value::Items state) {
  return Value::Tagged(function, Value::Dict({{"call", Value::Tuple(std::move(arguments))},
                                              {"state", Value::Tuple(std::move(state))}}));
}

Value NumpyKey(const Value& array) {
  const Value* data = FindField(array.content(), "data");
  const std::optional<Dims> shape = DimsOf(FindField(array.content(), "shape"));
  if (StringOf(FindField(array.content(), "dtype")) != "U32" || !shape || data == nullptr)
    return array;
  const Value dtype = Built("numpy.dtype", {"u4", false, true}, {3, "<", {}, {}, {}, -1, -1, 0});
  return Built(kReconstruct, {Global("numpy.ndarray"), Value::Tuple({0}), Value::Bytes("b")},
               {1, Value::Tuple({shape->begin(), shape->end()}), dtype, false, *data});
}

}  // namespace

// These classes only hold data. Classes newer than Megatron-Core 0.16 are not listed, since they
// would stop its loader, and no loader looks at the arguments that have them.
std::set<std::string> CommonClasses() {
  return {std::string(kNamespaceClass),
          "types.SimpleNamespace",
          "signal.Signals",
          "_io.BytesIO",
          "megatron.core.enums.ModelType",
          "megatron.core.transformer.enums.AttnBackend",
          "megatron.core.rerun_state_machine.RerunDiagnostic",
          "megatron.core.rerun_state_machine.RerunMode",
          "megatron.core.rerun_state_machine.RerunState"};
}

std::set<std::string> ShardedClasses() {
  std::set<std::string> classes = CommonClasses();
  classes.insert({kReconstruct, "numpy.ndarray", "numpy.dtype"});
  return classes;
}

Value WithNumpyKeys(const Value& state) {
  if (HasTag(state, kArrayTag)) return NumpyKey(state);
  if (state.kind() == Value::Kind::kDict) {
    Value::Entries entries = state.entries();
    for (auto& [key, value] : entries) value = WithNumpyKeys(value);
    return Value::Dict(std::move(entries));
  }
  if (!IsSequence(state)) return state;
  Value::Items items = state.items();
  for (Value& item : items) item = WithNumpyKeys(item);
  return state.kind() == Value::Kind::kList ? Value::List(std::move(items))
                                            : Value::Tuple(std::move(items));
}

}  // namespace shardkeep::megatron
