// Takes the dotted names of tensors apart.
#pragma once

#include <array>
#include <string>
#include <string_view>
#include <vector>

namespace shardkeep {

// The entry of `Contents::metadata` that says, as JSON, how the names were nested in Python.
inline constexpr std::string_view kNestingKey = "shardkeep.nesting";

// Returns the parts of `name` between its dots.
std::vector<std::string_view> NameComponents(std::string_view name);

// The components that torch.compile, FSDP, activation checkpointing and Lightning insert.
inline constexpr auto kTorchWrappers = std::to_array<std::string_view>(
    {"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_forward_module"});

// Returns `name` without any of the components in kTorchWrappers.
std::string WithoutTorchWrappers(std::string_view name);

}  // namespace shardkeep
