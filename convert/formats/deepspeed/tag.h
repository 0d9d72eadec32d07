// Lists and loads the files in the directory of one save, which DeepSpeed calls a tag.
#pragma once

#include <cstdint>
#include <functional>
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

// What the names of the files in a directory say about the checkpoint there.
struct TagListing {
  // Each pair is a model-parallel rank and a data-parallel rank.
  using Ranks = std::set<std::pair<int64_t, int64_t>>;

  explicit TagListing(const std::vector<std::string>& names);

  bool IsTag() const;
  bool IsUniversal() const;
  int64_t ModelRankCount() const;
  std::string OptimizerFileName(int64_t rank, int64_t model_rank) const;

  Ranks models;
  Ranks partitioned_models;  // The ranks that have a model file of ZeRO stage 3.
  Ranks optimizers;
  Ranks bf16_optimizers;
  bool has_universal_folder = false;
  // If Shardkeep cannot read this kind of checkpoint, a clause that says which kind it is.
  std::string unsupported;
};

// The error for a file that is missing or cut off, as an interrupted save or copy leaves it. The
// code that opens a run catches it, in order to suggest an older tag.
class Incomplete : public Error {
 public:
  explicit Incomplete(const std::string& message) : Error(ErrorKind::kCorrupt, message) {}
  explicit Incomplete(const Error& cause) : Error(cause) {}
};

struct LoadedFile : TorchFile {
  size_t number = 0;  // The file's number in the FileSet.
};

// A tag that is being read into an Assembly.
class Tag {
 public:
  // `folder` is relative to the directory of the Assembly's files, and may be empty.
  Tag(Assembly& assembly, std::string folder);

  Assembly& assembly() const { return assembly_; }
  const TagListing& listing() const { return listing_; }
  const std::string& path() const { return path_; }

  // Parses the file `name` of the tag. Throws Incomplete if it is missing or cut off, and Error if
  // it is otherwise damaged. `role` completes the message "the file is missing. It holds ...".
  LoadedFile Load(std::string_view name, std::string_view role) const;

  // Loads the files `name_of(0)` to `name_of(count - 1)`, several at a time, and calls `use` for
  // each in order. It throws as Load does, with the role `role_of(i)`.
  void LoadEach(int64_t count, const std::function<std::string(int64_t)>& name_of,
                const std::function<std::string(int64_t)>& role_of,
                const std::function<void(int64_t, const LoadedFile&)>& use) const;

 private:
  Assembly& assembly_;
  std::string folder_;
  std::string path_;
  TagListing listing_;
};

// Throws Error (kCorrupt) to say that `file` is not what DeepSpeed saves. `problem` is a clause.
[[noreturn]] void FailMalformed(const TorchFile& file, std::string_view problem);

// Throws Error (kCorrupt) to say that two files are from different saves. `difference` is a clause.
[[noreturn]] void FailMixed(const std::string& path, const std::string& other_path,
                            std::string_view difference);

}  // namespace shardkeep::deepspeed
