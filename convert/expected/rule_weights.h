// Lists the weights that a model must have according to a rule file.
#pragma once

#include <string>
#include <vector>

#include "convert/expected/weight_list.h"
#include "convert/model/config.h"
#include "convert/rules/rules.h"

namespace shardkeep {

// Returns the weights that `rules` give a model with this configuration: one list for the class
// that it names, or if it names none, one for each class that the rules know. Names other than a
// head's start with `prefix`. The result is empty if the rules have no [expected] table. A class
// gets no list if the configuration fails the table's condition, or lacks a size that it needs.
// Throws Error (kInvalidArgument), naming `path`, if the counts are beyond any real model.
std::vector<WeightList> ExpectedByRules(const Rules& rules, const ModelConfig& config,
                                        const std::string& prefix, const std::string& path);

}  // namespace shardkeep
