// The directory of one save, which DeepSpeed calls a tag.
#pragma once

#include <cstdint>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "ckpt/base/error.h"
#include "convert/containers/stored/assembly.h"
#include "convert/containers/torch/torch_file.h"

namespace shardkeep::deepspeed {

inline constexpr std::string_view kLatestName = "latest";
inline constexpr std::string_view kLatestUniversalName = "latest_universal";
inline constexpr std::string_view kUniversalStateName = "zero/optimizer_state.pt";
inline constexpr std::string_view kUniversalFolder = "zero";

std::string ModelFileName(int64_t model_rank);
std::string PartitionedModelFileName(int64_t rank, int64_t model_rank);

// What the names in a directory say.
struct TagListing {
  using Ranks = std::set<std::pair<int64_t, int64_t>>;  // Model-parallel, then data-parallel.

  explicit TagListing(const std::vector<std::string>& names);

  bool IsTag() const;
  bool IsUniversal() const;
  int64_t ModelRankCount() const;
  std::string OptimizerFileName(int64_t rank, int64_t model_rank) const;

  Ranks models;
  Ranks partitioned_models;  // Of stage 3.
  Ranks optimizers;
  Ranks bf16_optimizers;
  bool has_universal_folder = false;
  std::string unsupported;  // If set, a clause that says which layout this is.
};

// A file is missing or cut off, as an interrupted save or copy leaves it. The error for a run can
// then point to an older tag.
class Incomplete : public Error {
 public:
  explicit Incomplete(const std::string& message) : Error(ErrorKind::kCorrupt, message) {}
  explicit Incomplete(const Error& cause) : Error(cause) {}
};

struct LoadedFile : TorchFile {
  size_t number = 0;  // In the FileSet.
};

// A tag that is being read into an Assembly.
class Tag {
 public:
  // `folder` is relative to the directory of the Assembly's files, and may be empty.
  Tag(Assembly& assembly, std::string folder);

  Assembly& assembly() const { return assembly_; }
  const TagListing& listing() const { return listing_; }
  const std::string& path() const { return path_; }

  // `role` completes "the file is missing. It holds ...". Throws Incomplete.
  LoadedFile Load(std::string_view name, std::string_view role) const;

 private:
  Assembly& assembly_;
  std::string folder_;
  std::string path_;
  TagListing listing_;
};

// These throw Error (kCorrupt). `problem` and `difference` are clauses.
[[noreturn]] void FailMalformed(const TorchFile& file, std::string_view problem);
[[noreturn]] void FailMixed(const std::string& path, const std::string& other_path,
                            std::string_view difference);

}  // namespace shardkeep::deepspeed
