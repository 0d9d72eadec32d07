// What transformers knows about the names of a model's weights, and its files do not say.
//
// The facts are in transformers_names.json, which tests/cli/transformers_names.py observes in the
// library. Each has a list of values, with the model types and classes that they are "of". A class
// that is not listed has its type's value.
//
//   base_prefix       what a model with a head puts before the names of its base model
//   modules           the first words of the base model's names
//   head              the first words of the names outside the base model
//   embedding         the name of the modules that have a row for each token
//   ties_by_default   whether tie_word_embeddings is true where a configuration lacks it
//   has_other_layers  the number of layers in the configuration is not the length of a list
//   tied              second names, or patterns for them, with the weight that each stands for
//   ignored           patterns for stored tensors that the library passes over
//   unsaved           patterns for tensors of a model that its files may lack
//   spelling          how names in files become those in modules: each scope, with the number of
//                     its rules under "spellings"
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "convert/expected/name_pattern.h"
#include "convert/model/config.h"

namespace shardkeep {

// One rule by which transformers turns the names in files into those in a loaded module.
struct SpellingRule {
  enum class How : uint8_t {
    kRename,
    kStack,      // Numbered tensors are stacked, after those of one number are joined by rows.
    kJoin,       // The tensors that `from` names are joined along `dim`.
    kSplit,      // A tensor is split evenly along `dim` into those that `to` names.
    kTranspose,  // The last two dimensions are swapped. If the name stays, files have either form.
  };

  How how = How::kRename;
  std::vector<NamePattern> from;
  // The new names. In them, "\1" stands for the pattern's first group.
  std::vector<std::string> to;
  int dim = 0;
  // The submodule to which the rule applies. If unset, it applies to the whole model.
  std::optional<std::string> scope;
};

// The facts of transformers_names.json for one model.
struct LibraryNames {
  // Looks up the facts for the model that `config` describes. `architecture` is the model's class,
  // or empty. For a model type that the table lacks, only the legacy renamings that apply to all
  // models are known, such as that of "LayerNorm.gamma".
  LibraryNames(const ModelConfig& config, const std::string& architecture);

  // Returns `name` without the base prefix, such as "model.", which transformers adds or removes as
  // it loads.
  std::string_view Bare(std::string_view name) const;

  // Returns whether `name` lies in one of the modules of the class's head.
  bool IsInHead(const std::string& name) const;

  bool is_known = false;
  bool is_composite = false;  // True if the configuration nests those of other models.
  // True if the model comes with its own code, which may have other weights.
  bool has_own_code = false;
  bool has_other_layers = false;
  bool ties_weights = false;
  std::string base_prefix;
  std::vector<std::string> modules;
  std::vector<std::string> head;
  std::string embedding;
  // This maps a tied weight's second name to the original's. Neither has the base prefix.
  std::map<std::string, std::string> tied;
  // Patterns for the second names that `tied` does not list one by one.
  std::vector<NamePattern> tied_patterns;
  std::vector<NamePattern> ignored;
  std::vector<NamePattern> unsaved;
  std::vector<SpellingRule> spelling;
};

// Returns the first of the configuration's "architectures", or an empty string.
std::string ArchitectureOf(const ModelConfig& config);

// Returns the text of transformers_names.json.
std::string_view TransformersNamesText();

}  // namespace shardkeep
