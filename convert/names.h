// What the conventions of training code say about a tensor's name.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace shardkeep {

// The entry of `Contents::metadata` that says, as JSON, how the names were nested in Python.
inline constexpr std::string_view kNestingKey = "shardkeep.nesting";

// The parts between dots.
std::vector<std::string_view> NameComponents(std::string_view name);

// True for "optimizer.exp_avg.<weight>", "optim.state.<weight>.exp_avg", and the like.
bool IsOptimizerState(std::string_view name);

// Without the components that torch.compile, FSDP and activation checkpointing insert.
std::string WithoutTorchWrappers(std::string_view name);

}  // namespace shardkeep
