#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "ckpt/io/path.h"
#include "ckpt/memory/cast.h"
#include "convert/formats/deepspeed/deepspeed.h"
#include "convert/formats/deepspeed/small_state.h"
#include "convert/formats/deepspeed/tag.h"
#include "convert/formats/deepspeed/universal_dicts.h"
#include "convert/formats/torch/torch_archive.h"
#include "convert/formats/torch/torch_export.h"
#include "convert/model/optimizer_state.h"
#include "convert/side_files/export.h"
#include "convert/side_files/names.h"
#include "convert/transform/cast.h"
#include "convert/transform/derivation.h"

namespace shardkeep {
namespace deepspeed {
namespace {

void CheckFileName(const Source& source, const std::string& name, bool is_reserved) {
  constexpr size_t kMaxBytes = 255;
  if (!is_reserved && !name.empty() && name != "." && name != ".." && name.size() <= kMaxBytes &&
      name.find('/') == std::string::npos && Printable(name) == name) {
    return;
  }
  Fail(
      ErrorKind::kInvalidArgument,
      {{"To change the name", {Set(Option::kRename)}},
       {"To leave the tensor out", {Set(Option::kExclude)}}},
      "{}: a universal checkpoint names its files and folders after tensors, and {} cannot be such "
      "a name.",
      source.path(), Quoted(name));
}

// Returns a Source that has F32 zeros with the name and shape of each tensor of `source`.
SourcePtr ZerosLike(const SourcePtr& source) {
  Derivation derivation(source);
  derivation.tensors.clear();
  for (const TensorInfo& tensor : source->tensors())
    derivation.AddZeros(tensor.name, DType::kF32, tensor.shape);
  return std::move(derivation).Finish();
}

// Gives a scalar `tensor` the shape [1], since the loader of ZeRO stages 1 and 2 fails on a tensor
// without dimensions.
void MakeVector(Derivation::Tensor& tensor) {
  if (!tensor.info.shape.empty()) return;
  tensor.info = {tensor.info.name, tensor.info.dtype, {1}};
  tensor.mapping = [base = tensor.base](const Piece& piece, std::vector<TensorRead>& reads) {
    reads.push_back({base, DensePiece({}, piece.data)});
  };
}

SourcePtr WithScalarsAsVectors(const SourcePtr& source) {
  Derivation derivation(source);
  std::ranges::for_each(derivation.tensors, MakeVector);
  return std::move(derivation).Finish();
}

// Returns a Source with the n tensors of `source` at their old indices, and at index n + i a copy
// of tensor i that can serve as its master weights. The two share a read group, so one read serves
// both.
SourcePtr WithMasterCopies(const SourcePtr& source) {
  Derivation derivation(source);
  int64_t groups = 0;
  for (const TensorInfo& tensor : source->tensors()) groups = std::max(groups, tensor.read_group);
  for (size_t i = 0; i < source->tensors().size(); ++i) {
    TensorInfo& info = derivation.tensors[i].info;
    if (info.read_group == 0) info.read_group = ++groups;
    Derivation::Tensor copy = derivation.tensors[i];
    info.name.insert(0, "model ");
    copy.info.name.insert(0, "optimizer ");
    copy.info.alias_of.reset();
    MakeVector(copy);
    derivation.tensors.push_back(std::move(copy));
  }
  return Cast(std::move(derivation).Finish(), DType::kF32, [](const TensorInfo& tensor) {
    return tensor.name.starts_with("optimizer ") &&
           (tensor.dtype == DType::kF16 || tensor.dtype == DType::kBF16);
  });
}

class UniversalPlanner {
 public:
  UniversalPlanner(const SourcePtr& source, const Context& context)
      : source_(source),
        context_(context),
        state_(FindTrainingState(*source, context)),
        is_fresh_(state_.optimized.empty()),
        vectors_(WithScalarsAsVectors(source)),
        doubled_(WithMasterCopies(source)),
        zeros_(is_fresh_ ? ZerosLike(vectors_) : nullptr) {}

  std::vector<ExportFile> Run() && {
    is_fresh_ ? StartOptimizer() : CheckGaps();
    const UniversalDicts dicts = MakeUniversalDicts(*source_, state_, is_fresh_, context_);
    tag_ = fmt::format("global_step{}", dicts.global_steps);
    Add(PartitionedModelFileName(0, 0), source_, dicts.stage3_model);
    Add(kUniversalStateName, source_, dicts.optimizer);
    for (const auto& [name, optimized] : state_.optimized) AddParameter(name, optimized);
    AddModelAndSharedMasters(dicts.model);
    AddSideFiles();
    files_.push_back(TextFile(std::string(kLatestUniversalName), tag_));
    return std::move(files_);
  }

 private:
  void StartOptimizer() {
    std::set<size_t> tensors;
    for (const auto& [name, tensor] : state_.weights) tensors.insert(tensor);
    for (const auto& [name, tensor] : state_.weights) {
      const TensorInfo& info = source_->tensors()[tensor];
      const bool is_second_name =
          info.alias_of && tensors.contains(source_->TensorIndex(*info.alias_of));
      if (IsCastable(info.dtype) && !is_second_name) state_.optimized[name].step = 0;
    }
    context_.Note(
        "there is no optimizer state, so Adam starts afresh: each floating-point tensor is its own "
        "master, with moments of zero at step 0. Hyperparameters come from the job that loads it.");
  }

  void CheckGaps() {
    std::vector<std::string> without_master;
    std::vector<std::string> without_step;
    for (const auto& [name, optimized] : state_.optimized) {
      if (!optimized.tensors.contains(std::string(kMasterStateKey))) without_master.push_back(name);
      if (optimized.tensors.contains("exp_avg_sq") && !FloatOf(&optimized.step))
        without_step.push_back(name);
    }
    if (!without_step.empty()) {
      Fail(ErrorKind::kInvalidArgument,
           {{"If an entry such as 'step' counts the optimizer's updates",
             {Set(Option::kRename, {"step=optimizer.step"})}},
            {"To write the weights alone, without the optimizer state", {Set(Option::kExclude)}}},
           "{}: Adam's moments for {} are stored without the step count that its bias correction "
           "needs.",
           source_->path(), QuotedList(without_step));
    }
    const auto lacks_moments = [](const auto& entry) {
      return !entry.second.tensors.contains("exp_avg_sq");
    };
    if (std::ranges::any_of(state_.optimized, lacks_moments))
      context_.Note("Adam's moments are missing, so stage 3 needs load_optimizer_states=False.");
    if (!without_master.empty())
      context_.Note("these weights serve as their own masters: " + QuotedList(without_master));
  }

  void Add(std::string_view name, const SourcePtr& source, const Value& root) {
    ExportFile file = TorchSaveFile(JoinPath(tag_, name), *source, root, TrustedClasses());
    KeepAlive(file, source);
    files_.push_back(std::move(file));
  }

  // Adds the model file and the files of `shared_masters_`. One pass writes them all, with the
  // master weights in the order of their weights.
  void AddModelAndSharedMasters(const Value& model) {
    std::vector<ZipFilePlan> plans;
    const auto add = [&](std::string_view name, const Value& root) {
      plans.push_back(
          {JoinPath(tag_, name), {PlanTorchArchive(*doubled_, root, TrustedClasses())}});
    };
    add(ModelFileName(0), model);
    const auto group_of = [&](size_t tensor) { return doubled_->tensors()[tensor].read_group; };
    std::map<int64_t, int64_t> places;
    for (const ZipPlan::Entry& entry : plans[0].archives[0].entries()) {
      if (entry.item.tensor) places.emplace(group_of(*entry.item.tensor), entry.data_offset);
    }
    std::ranges::stable_sort(shared_masters_, {},
                             [&](const auto& master) { return places[group_of(master.second)]; });
    for (const auto& [name, tensor] : shared_masters_) {
      add(name, Value::Dict({{"param", Reference(source_->tensors().size() + tensor)}}));
    }
    std::vector<ExportFile> files = ZipFiles(*doubled_, std::move(plans));
    KeepAlive(files[0], doubled_);
    files_.insert(files_.begin(), files.begin(), files.end());
  }

  void AddParameter(const std::string& name, const TrainingState::Optimized& optimized) {
    CheckFileName(*source_, name, name == BaseName(kUniversalStateName));
    const std::string folder = JoinPath(kUniversalFolder, name);
    const auto add = [&](const std::string& key, const SourcePtr& source, size_t tensor) {
      Add(JoinPath(folder, key + ".pt"), source, Value::Dict({{"param", Reference(tensor)}}));
    };
    if (!optimized.tensors.contains(std::string(kMasterStateKey)))
      shared_masters_.emplace_back(JoinPath(folder, "fp32.pt"), state_.weights.at(name));
    for (const auto& [key, tensor] : optimized.tensors) {
      CheckFileName(*source_, key + ".pt", key == "fp32");
      const TensorInfo& info = source_->tensors()[tensor];
      if (key == kMasterStateKey && info.read_group != 0 && info.dtype == DType::kF32) {
        shared_masters_.emplace_back(JoinPath(folder, "fp32.pt"), tensor);
      } else {
        add(key == kMasterStateKey ? "fp32" : key, vectors_, tensor);
      }
    }
    if (is_fresh_) {
      for (const char* key : {"exp_avg", "exp_avg_sq"}) add(key, zeros_, state_.weights.at(name));
    }
    if (const std::optional<double> step = FloatOf(&optimized.step))
      Add(JoinPath(folder, "step.pt"), source_, StepValue(state_, *step));
  }

  void AddSideFiles() {
    std::vector<std::string> others;
    std::ranges::move(ExportedSideFiles(*source_), std::back_inserter(files_));
    for (const ObjectInfo& object : source_->objects()) {
      if (IsFileObject(object) && !IsSideFile(object)) others.push_back(object.name);
    }
    if (!others.empty())
      context_.Note("a universal checkpoint has no place for these files: " + QuotedList(others));
  }

  SourcePtr source_;
  const Context& context_;
  TrainingState state_;
  bool is_fresh_;  // True if the source has no optimizer state.
  // The next three Sources keep the tensors' indices from `source_`.
  SourcePtr vectors_;
  SourcePtr doubled_;
  SourcePtr zeros_;
  std::string tag_;
  std::vector<ExportFile> files_;
  // The file name and tensor index of all master weights that are made from the same bytes as a
  // weight.
  std::vector<std::pair<std::string, size_t>> shared_masters_;
};

}  // namespace
}  // namespace deepspeed

std::vector<ExportFile> PlanUniversalExport(const SourcePtr& source, const Context& context) {
  return deepspeed::UniversalPlanner(source, context).Run();
}

}  // namespace shardkeep
