#pragma once

#include <string>
#include <vector>

#include "ckpt/context.h"
#include "ckpt/model/source.h"
#include "convert/convert_options.h"
#include "convert/format.h"
#include "convert/transform/select.h"

namespace shardkeep {

struct ConvertReport {
  Format format = Format::kShardkeep;
  Contents contents;  // The tensors and objects of the result, with their cuts.
  std::vector<StoredFile>
      files;  // As planned. Native shards are numbered, with their payload's size.
  // For a Hugging Face model, a clause on what there was no evidence to check, or empty.
  std::string unchecked;
};

// Collective. Streams `source` into a new checkpoint at `path`, atomically and durably. What the
// format cannot hold gets a note. A failure throws the same Error on all ranks.
ConvertReport Convert(const SourcePtr& source, const std::string& path, const Context& context = {},
                      const ConvertOptions& options = {});

}  // namespace shardkeep
