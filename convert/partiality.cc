#include "convert/partiality.h"

#include <algorithm>
#include <array>
#include <vector>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "ckpt/io/file_util.h"
#include "ckpt/io/path.h"
#include "ckpt/model/naming.h"
#include "convert/dcp/sharded_safetensors.h"
#include "convert/deepspeed/tag.h"
#include "convert/directory_formats.h"
#include "convert/hf/file_names.h"
#include "convert/megatron/directory.h"
#include "convert/numbered_name.h"
#include "convert/path_hints.h"
#include "convert/pickle/python.h"
#include "convert/weight_index.h"

namespace shardkeep {
namespace {

// Each method looks for one kind of part.
class PartFinder {
 public:
  PartFinder(FileSystem& fs, const Source& file)
      : fs_(fs), file_(file), name_(BaseName(file.path())), directory_(ParentPath(file.path())) {}

  std::optional<Partiality> Find() const {
    for (const auto method :
         {&PartFinder::OfDcpRank, &PartFinder::OfIndexedModel, &PartFinder::OfNumberedModel,
          &PartFinder::OfMegatron, &PartFinder::OfDeepSpeed, &PartFinder::OfModelParallelSet}) {
      if (std::optional<Partiality> found = (this->*method)()) return found;
    }
    return std::nullopt;
  }

 private:
  Partiality InCheckpoint(std::string reason) const {
    const std::optional<std::string> whole = FindEnclosing(fs_, file_.path());
    return {std::move(reason), whole ? fmt::format("Give the directory {}.", Quoted(*whole))
                                     : "Give the directory that holds all of its files."};
  }

  std::vector<std::string> Siblings() const {
    std::vector<std::string> names;
    UnlessOutOfReach([&] { names = fs_.List(directory_); });
    return names;
  }

  std::optional<int64_t> IntObject(const std::string& name) const {
    if (!file_.FindObject(name)) return std::nullopt;
    const Value value = file_.ReadObject(name);
    return IntOf(&value);
  }

  std::optional<Partiality> OfDcpRank() const {
    if (!IsRankSafetensorsName(name_) && !file_.contents().partiality) return std::nullopt;
    Partiality part = InCheckpoint("it holds one rank's slices of the tensors");
    part.has_unplaced_slices = true;
    return part;
  }

  std::optional<Partiality> OfIndexedModel() const {
    std::vector<std::string> index_names = {std::string(kHfIndexName),
                                            std::string(kHfPickleIndexName)};
    if (const auto numbered = ParseNumberedName(name_))
      index_names.push_back(numbered->IndexName());
    for (const std::string& index_name : index_names) {
      const std::optional<WeightIndex> index =
          FindWeightIndex(fs_, JoinPath(directory_, index_name));
      if (!index) continue;
      bool is_named = false;
      std::vector<std::string> elsewhere;
      for (const auto& [tensor, file] : index->files) {
        is_named = is_named || file == name_;
        if (file != name_ && !file_.FindTensor(tensor)) elsewhere.push_back(tensor);
      }
      if (!is_named || elsewhere.empty()) continue;
      return InCheckpoint(
          fmt::format("{} places {} in other files", index_name, QuotedList(elsewhere)));
    }
    return std::nullopt;
  }

  std::optional<Partiality> OfNumberedModel() const {
    const std::optional<NumberedName> numbered = ParseNumberedName(name_);
    if (!numbered || numbered->count <= 1) return std::nullopt;
    return InCheckpoint(
        fmt::format("by its name it is file {} of {}", numbered->number, numbered->count));
  }

  // The arguments alone do not tell, since they also travel with a checkpoint that has been merged.
  std::optional<Partiality> OfMegatron() const {
    if (name_ == "distrib_optim.pt")
      return InCheckpoint("it holds the optimizer's state of one of Megatron's ranks");
    if (name_ == megatron::kCommonFileName && SeemsCheckpointDirectory(fs_, directory_))
      return InCheckpoint("it holds only the state that Megatron's ranks have in common");
    if (name_ != "model_optim_rng.pt" && name_ != "model_rng.pt") return std::nullopt;
    bool is_cut = false;
    UnlessOutOfReach([&] {
      const std::string rank = fs_.RealPath(directory_);
      is_cut = BaseName(rank).starts_with("mp_rank_") &&
               megatron::RankDirectories(fs_, ParentPath(rank)).size() > 1;
    });
    const Value args = file_.FindObject("args") ? file_.ReadObject("args") : Value();
    for (const char* size : {"tensor_model_parallel_size", "pipeline_model_parallel_size",
                             "expert_model_parallel_size", "model_parallel_size"}) {
      is_cut = is_cut || IntOf(FindField(args, size)).value_or(1) > 1;
    }
    if (!is_cut) return std::nullopt;
    return InCheckpoint("it holds the share of one of Megatron's model-parallel ranks");
  }

  std::optional<Partiality> OfDeepSpeed() const {
    if (name_.ends_with("_optim_states.pt") || file_.FindObject("optimizer_state_dict.zero_stage"))
      return InCheckpoint("it holds the optimizer's state of one of DeepSpeed's ranks");
    if (name_.ends_with(".pt") && BaseName(ParentPath(directory_)) == deepspeed::kUniversalFolder &&
        IsFile(fs_, JoinPath(directory_, "fp32.pt"))) {
      return InCheckpoint("it holds one parameter of a DeepSpeed universal checkpoint");
    }
    const bool is_model_file = file_.FindObject("ds_version") && file_.FindObject("buffer_names");
    if (name_.starts_with("zero_pp_rank_") ||
        (is_model_file && IntObject("ds_config.zero_optimization.stage") == 3)) {
      return InCheckpoint("ZeRO 3 saves only placeholders for the weights in this file");
    }
    bool is_cut = false;
    if (is_model_file) {
      // mp_world_size also counts sequence parallelism, which cuts nothing.
      const auto tensor_ranks = IntObject("checkpoint_parallel_dimensions.tp_degree");
      is_cut = (tensor_ranks ? tensor_ranks : IntObject("mp_world_size")).value_or(1) > 1 ||
               IntObject("checkpoint_parallel_dimensions.pp_degree").value_or(1) > 1;
    }
    if (name_.ends_with("_states.pt")) {
      const std::vector<std::string> names = Siblings();
      const deepspeed::TagListing listing(names);
      is_cut = is_cut || listing.ModelRankCount() > 1 ||
               std::ranges::any_of(names, [](const std::string& name) {
                 return MatchesGlob("layer_*_states.pt", name) ||
                        MatchesGlob("expert_*_states.pt", name);
               });
    }
    if (!is_cut) return std::nullopt;
    return InCheckpoint("DeepSpeed has divided the model among several files");
  }

  // These are the files of tensor-parallel ranks as Meta's, vLLM's and DeepSeek's code names them.
  std::optional<Partiality> OfModelParallelSet() const {
    for (const char* pattern : {"consolidated.[0-9][0-9].pth", "model-rank-*-part-*.safetensors",
                                "model[0-9]*-mp[0-9]*.safetensors"}) {
      const auto matches = [&](const std::string& name) { return MatchesGlob(pattern, name); };
      if (!matches(name_)) continue;
      if (const auto count = std::ranges::count_if(Siblings(), matches); count > 1) {
        return Partiality{fmt::format("it is one of {} files that share a model", count),
                          "The files do not say how the tensors were cut, so merge them with the "
                          "model's own code."};
      }
    }
    return std::nullopt;
  }

  FileSystem& fs_;
  const Source& file_;
  std::string name_;
  std::string directory_;
};

}  // namespace

std::optional<Partiality> FindPartiality(FileSystem& fs, const Source& file) {
  return PartFinder(fs, file).Find();
}

std::string DescribePartiality(const Source& source) {
  const Partiality& part = source.contents().partiality.value();
  return fmt::format("{}: this cannot pass for a whole checkpoint, since {}. {}", source.path(),
                     part.reason, part.advice);
}

void RequireWholeCheckpoint(const Source& source, const std::string& target) {
  const std::optional<Partiality>& part = source.contents().partiality;
  if (!part) return;
  const std::optional<NumberedName> from = ParseNumberedName(BaseName(source.path()));
  const std::optional<NumberedName> to = ParseNumberedName(BaseName(target));
  if (!part->has_unplaced_slices && from && to && from->number == to->number &&
      from->count == to->count) {
    return;
  }
  Fail(ErrorKind::kInvalidArgument, "{} To convert it as it is, use --allow-incomplete.",
       DescribePartiality(source));
}

}  // namespace shardkeep
