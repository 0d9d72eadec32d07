// Reading PyTorch's distributed checkpoints.
#pragma once

#include <map>
#include <string>
#include <string_view>

#include "convert/containers/stored/assembly.h"
#include "convert/containers/torch/nesting.h"

namespace shardkeep {

inline constexpr std::string_view kDcpMetadataName = ".metadata";
// Lightning keeps the small parts of its state in this file, beside the others.
inline constexpr const char* kLightningStateName = "meta.pt";

bool IsDcpDataName(const std::string& name);
bool IsDcpFileName(const std::string& name);  // Metadata too.

// By the names of its files, so a damaged one counts.
bool IsDcpDirectory(FileSystem& fs, const std::string& path);

SourcePtr OpenDcp(const std::string& path, const Context& context);

struct DcpExtras {
  Value mcore_data;  // That attribute of the metadata, or None.
  // The items that were held back, with their tensors inline.
  std::map<std::string, Value> held_back;
  Nesting nesting;  // As PyTorch recorded it.
};

// For formats that are built on this one: adds each key of the checkpoint in the assembly's
// directory as a tensor or an object, except the items that `hold_back` picks. An item with too
// many bytes of tensors to keep in memory is added as tensors and objects under its key.
DcpExtras AddDcp(Assembly& assembly,
                 const std::function<bool(const std::string& key)>& hold_back = {});

}  // namespace shardkeep
