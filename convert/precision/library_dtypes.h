// The dtypes that transformers gives to a model's tensors when it is asked to load it in one dtype.
//
// The facts are in transformers_dtypes.json, which tests/cli/transformers_dtypes.py derives from
// the library. An entry there has these fields, of which all but the first are optional:
//
//   models       the model types that it describes, or the classes that differ from their type
//   fp32         patterns for tensors that stay in F32 under both F16 and BF16
//   fp32_in_f16  patterns for tensors that stay in F32 under F16 only
//   fixed        the ends of the names of tensors that always have one dtype, with that dtype
//   renamed      the ends of names in files, with the names in the model that the patterns apply to
//
// A pattern may match anywhere in a name, and a dot in it matches any character. In the end of a
// name, "#" stands for a number.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "ckpt/model/dtype.h"
#include "convert/containers/json_file.h"

namespace shardkeep {

class LibraryDTypes {
 public:
  // Looks up the model that `config`, a parsed config.json, describes, and the models that it
  // nests.
  explicit LibraryDTypes(const Json& config);

  // Returns false if transformers gives every tensor of this model the dtype that it is asked for.
  bool HasExceptions() const { return !entries_.empty(); }

  // Returns the dtype of the floating-point tensor `name` after from_pretrained(dtype=wanted).
  // The name has no wrapper, and may be spelled as in the model or as in its files.
  DType Of(const std::string& name, DType wanted) const;

 private:
  void AddModel(const Json& config);

  std::vector<const Json*> entries_;
};

// Returns the text of transformers_dtypes.json.
std::string_view TransformersDTypesText();

}  // namespace shardkeep
