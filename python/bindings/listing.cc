#include "python/bindings/listing.h"

#include <functional>
#include <map>
#include <tuple>

#include "convert/containers/torch/nesting.h"
#include "python/bindings/values.h"

namespace shardkeep::python {
namespace {

// Returns the containers of `nesting`. `prefix` is its name and a dot, or empty for the root. It is
// as it was when this returns.
nb::object Containers(const Nesting& nesting, std::string& prefix) {
  const size_t prefix_size = prefix.size();
  nb::dict entries;
  nb::list items;
  for (const Nesting& child : nesting.children) {
    const bool is_number = child.key.kind() == Value::Kind::kInt;
    prefix += is_number ? ChildName(nullptr, child.key) : std::string_view(child.key.AsString());
    const nb::object item =
        child.kind == Nesting::Kind::kLeaf ? nb::cast(prefix) : Containers(child, prefix += '.');
    prefix.resize(prefix_size);
    if (nesting.kind == Nesting::Kind::kDict) {
      entries[FromValue(child.key, false)] = item;
    } else {
      items.append(item);
    }
  }
  if (nesting.kind == Nesting::Kind::kList) return items;
  if (nesting.kind == Nesting::Kind::kTuple) return nb::tuple(nb::handle(items));
  if (nesting.module_versions.empty()) return entries;
  return nb::module_::import_("shardkeep._state._nesting")
      .attr("with_versions")(entries, nesting.module_versions);
}

}  // namespace

nb::tuple ListTensors(const Opened& opened, const nb::callable& make_record) {
  nb::list names;
  nb::list records;
  nb::list digests;
  std::map<std::tuple<DType, Dims, std::optional<std::string>>, nb::object, std::less<>> known;
  for (const TensorInfo& tensor : opened.source->tensors()) {
    const auto key = std::tie(tensor.dtype, tensor.shape, tensor.alias_of);
    auto record = known.find(key);
    if (record == known.end()) {
      const nb::tuple shape(nb::cast(tensor.shape));
      const std::string dtype(DTypeName(tensor.dtype));
      record = known.emplace(key, make_record(dtype, shape, tensor.alias_of)).first;
    }
    names.append(tensor.name);
    records.append(record->second);
    digests.append(tensor.digest);
  }
  return nb::make_tuple(names, records, digests);
}

nb::list ListObjects(const Opened& opened) {
  nb::list objects;
  for (const ObjectInfo& object : opened.source->objects()) {
    objects.append(nb::make_tuple(object.name, object.digest));
  }
  return objects;
}

nb::tuple Nest(const Opened& opened, const std::vector<std::string>& names) {
  const Nesting nesting = NestNames(*opened.source, names);
  std::string prefix;
  return nb::make_tuple(
      nesting.kind == Nesting::Kind::kLeaf ? ToText(kRootName) : Containers(nesting, prefix),
      ArrayNames(nesting));
}

}  // namespace shardkeep::python
