// Notes the structure of one rank's state, for the package's _saving/_keys_by_rank.py.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "ckpt/model/box.h"
#include "python/bindings/casters.h"

namespace shardkeep::python {

// A JSON object that has a member for each name: a container's keys as an array, a tensor as
// {"shape": [...]}, or another form that the package chooses.
class Outline {
 public:
  // Returns the form of a tensor of `shape`.
  static std::string FormOfTensor(const Dims& shape);

  // Adds `form`, which is JSON, under `name`.
  void Add(std::string_view name, std::string_view form);
  // Adds a container whose `keys` are strings and integers.
  void AddContainer(std::string_view name, nb::handle keys);

  std::string Text() const { return "{" + members_ + "}"; }
  uint64_t Digest() const;

 private:
  void Begin(std::string_view name);

  std::string members_;
};

// Adds the class Outline to `module`.
void BindOutline(nb::module_& module);

}  // namespace shardkeep::python
