#include "convert/formats/dcp/dcp_export.h"

#include <algorithm>
#include <map>
#include <utility>

#include <fmt/core.h>

#include "convert/containers/metadata.h"
#include "convert/containers/pickle/pickle_writer.h"
#include "convert/containers/pickle/python.h"
#include "convert/containers/torch/nesting.h"
#include "convert/containers/torch/rebuild.h"
#include "convert/formats/dcp/dcp_metadata.h"
#include "convert/formats/dcp/dcp_source.h"
#include "convert/formats/torch/torch_archive.h"
#include "convert/side_files/export.h"

namespace shardkeep {
namespace {

class DcpPlanner {
 public:
  DcpPlanner(const Source& source, const SavePlan& plan, const DcpExportOptions& options)
      : source_(source),
        catalog_(plan.catalog),
        options_(options),
        trusted_(options.trusted),
        files_(std::max<int64_t>(1, plan.file_ranks.size())) {
    trusted_.insert({"torch.serialization._get_layout", Trusted("metadata._MEM_FORMAT_ENCODING")});
  }

  // Adds objects and empty tensors first, since ZipFilePlan needs the archives that are not
  // streamed before those that are.
  void AddAll(const std::vector<std::string>& names, const Context& context) {
    std::vector<std::string> stand_ins;
    for (const std::string& name : names) {
      if (source_.FindTensor(name)) continue;
      const Value value = ReadForPickle(source_, name);
      if (NeedsStandIn(value, options_.trusted)) stand_ins.push_back(name);
      Store(0, {{"fqn", name}}, PlanTorchArchive(source_, value, options_.trusted));
      entries_[name] = Instance(Trusted("metadata.BytesStorageMetadata"), {});
    }
    NoteStandIns(stand_ins, context);
    for (const bool with_bytes : {false, true}) {
      for (const std::string& name : names) {
        const std::optional<size_t> tensor = source_.FindTensor(name);
        if (tensor && (source_.tensors()[*tensor].size_bytes() > 0) == with_bytes)
          AddTensor(*tensor);
      }
    }
  }

  std::vector<ExportFile> Finish(const Value::Entries& paths, const Nesting& nesting) && {
    Value::Entries entries;
    for (const auto& [name, path] : paths) entries.emplace_back(name, entries_.at(name.AsString()));
    Value::Entries fields = {{"state_dict_metadata", Value::Dict(std::move(entries))},
                             {"planner_data", Value::Dict(paths)},
                             {"storage_data", Value::Dict(std::move(storage_))},
                             {"storage_meta", {}},
                             {"version", "1.0.0"}};
    if (!nesting.IsImplied()) fields.emplace_back(kDcpNestingField, EncodeNesting(nesting));
    if (const Attributes carried = AuthorsMetadata(source_); !carried.empty())
      fields.emplace_back(kDcpCarriedField, EncodeMetadata(carried));
    fields.insert(fields.end(), options_.attributes.begin(), options_.attributes.end());
    const Value metadata = Object("metadata.Metadata", std::move(fields));
    std::vector<ExportFile> files;
    files.reserve(files_.size() + 1);
    for (size_t i = 0; i < files_.size(); ++i) {
      files.push_back(
          ZipFile(options_.prefix + FileName(i), source_, std::move(files_[i].archives)));
    }
    files.push_back(TextFile(options_.prefix + std::string(kDcpMetadataName),
                             WritePickle(metadata, {trusted_})));
    return files;
  }

 private:
  struct File {
    std::vector<ZipPlan> archives;
    int64_t size_bytes = 0;
  };

  static std::string FileName(size_t file) { return fmt::format("__{}_0.distcp", file); }

  std::string Trusted(std::string_view name) {
    return *trusted_.insert(fmt::format("{}{}", kDcpModule, name)).first;
  }

  Value Object(std::string_view type, Value::Entries fields) {
    return Instance(Trusted(type), Value::Dict(std::move(fields)));
  }

  void Store(size_t number, Value::Entries index, ZipPlan archive) {
    File& file = files_[number];
    storage_.emplace_back(Object("metadata.MetadataIndex", std::move(index)),
                          Object("filesystem._StorageInfo", {{"relative_path", FileName(number)},
                                                             {"offset", file.size_bytes},
                                                             {"length", archive.size_bytes()}}));
    file.size_bytes += archive.size_bytes();
    file.archives.push_back(std::move(archive));
  }

  void AddTensor(size_t number) {
    const TensorInfo& tensor = catalog_.tensors[number];
    const auto size = [&](const Dims& dims) { return TorchSize(TorchDims(tensor.dtype, dims)); };
    Value::Items chunks;
    const auto add = [&](size_t file, const Box& box) {
      Store(file, {{"fqn", tensor.name}, {"offset", size(box.offset)}},
            PlanTensorArchive(source_, number, box));
      chunks.push_back(Object("metadata.ChunkStorageMetadata",
                              {{"offsets", size(box.offset)}, {"sizes", size(box.shape)}}));
    };
    if (tensor.size_bytes() == 0) {
      add(0, WholeBox(tensor.shape));
    } else {
      tensor.cut->ForEachPiece(WholeBox(tensor.shape), [&](int64_t cell, const Box& box) {
        add((*catalog_.owners[number])[cell], box);
      });
    }
    // TensorProperties is pickled as its dtype, layout, requires_grad, memory format and
    // pin_memory.
    const Value properties =
        Value::Tuple({Global(std::string(TorchDTypeName(tensor.dtype).value())),
                      Call("torch.serialization._get_layout", {"torch.strided"}), false,
                      Call(Trusted("metadata._MEM_FORMAT_ENCODING"), {0}), false});
    entries_[tensor.name] =
        Object("metadata.TensorStorageMetadata",
               {{"properties", Instance(Trusted("metadata.TensorProperties"), properties)},
                {"size", size(tensor.shape)},
                {"chunks", Value::List(std::move(chunks))}});
  }

  const Source& source_;
  const Catalog& catalog_;
  const DcpExportOptions& options_;
  // The classes that the .metadata file may name. It holds no object from the source.
  std::set<std::string> trusted_;
  std::vector<File> files_;
  std::map<std::string, Value> entries_;
  Value::Entries storage_;
};

}  // namespace

std::vector<ExportFile> PlanDcpExport(const Source& source, const SavePlan& plan,
                                      const Context& context, const DcpExportOptions& options) {
  const Nesting original = NestPickled(source);
  Nesting nesting = original;
  if (nesting.kind == Nesting::Kind::kLeaf)
    nesting.children.push_back({.key = std::string(kRootName)});
  nesting.kind = Nesting::Kind::kDict;
  std::vector<std::string> names;
  Value::Entries paths;
  ForEachLeaf(nesting, [&](const std::string& name, const Value::Items& path) {
    names.push_back(name);
    paths.emplace_back(name, Value::Tuple(path));
  });
  DcpPlanner planner(source, plan, options);
  planner.AddAll(names, context);
  std::vector<ExportFile> files = std::move(planner).Finish(paths, original);
  std::ranges::move(ExportedSideFiles(source, options.prefix), std::back_inserter(files));
  return files;
}

}  // namespace shardkeep
