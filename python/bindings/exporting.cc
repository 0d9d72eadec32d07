#include "python/bindings/exporting.h"

#include <utility>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "ckpt/memory/run_map.h"
#include "convert/containers/torch/rebuild.h"
#include "convert/formats/table.h"
#include "convert/live/live_export.h"
#include "python/bindings/calls.h"
#include "python/bindings/session.h"
#include "python/bindings/state.h"
#include "python/bindings/tools.h"

namespace shardkeep::python {
namespace {

using Bytes = nb::ndarray<uint8_t, nb::c_contig, nb::device::cpu>;

// Returns the tensors of `share`, a LocalWeights of the package's _local_weights.py. The caller
// keeps it alive.
LiveTensors ToLiveTensors(nb::handle share) {
  const StateDict& state = nb::cast<const State&>(share.attr("core")).dict;
  LiveTensors live{.state = &state};
  for (const nb::handle name : share.attr("fetched"))
    live.fetched.insert(nb::cast<std::string>(name));
  live.fetch = [share, &state](const std::string& name, size_t piece, const Piece& wanted) {
    const DType dtype = state.tensors().at(name).info.dtype;
    CallPython(ErrorKind::kDevice, [&] {
      const auto bytes =
          nb::cast<Bytes>(share.attr("fetch")(name, piece, wanted.box.offset, wanted.box.shape));
      if (std::cmp_not_equal(bytes.size(), ByteCount(dtype, ElementCount(wanted.box.shape))))
        Fail(ErrorKind::kDevice, "tensor {} changed its shape during the export.", Quoted(name));
      CopyPiece(dtype, DensePiece(wanted.box, bytes.data()), wanted);
    });
  };
  return live;
}

// Returns a copy of `given`, a ModelFacts of the package's _pretrained.py.
ModelFacts ToModelFacts(nb::handle given) {
  ModelFacts facts{.architecture = nb::cast<std::string>(given.attr("architecture")),
                   .tied = nb::cast<std::map<std::string, std::string>>(given.attr("tied"))};
  for (const auto [name, bytes] : nb::dict(given.attr("files")))
    facts.files[nb::cast<std::string>(name)] = FromBytes(nb::bytes(bytes));
  for (const auto [name, type] : nb::dict(given.attr("weights"))) {
    const DType dtype = ParseDType(nb::cast<std::string>(type[0])).value();
    facts.weights.push_back(
        {nb::cast<std::string>(name), dtype, FromTorchDims(dtype, nb::cast<Dims>(type[1]))});
  }
  return facts;
}

nb::tuple Export(const Session& session, nb::handle share, nb::handle facts, const nb::bytes& path,
                 const nb::dict& given) {
  const ConvertOptions options = ToConvertOptions(given);
  const LiveTensors tensors = ToLiveTensors(share);
  ModelFacts known = ToModelFacts(facts);
  ConvertReport report;
  Released([&, where = FromBytes(path)] {
    report = ExportLive(tensors, std::move(known), where, session.context(), options);
  });
  if (!report.unchecked.empty()) session.context().Note(report.unchecked);
  return nb::make_tuple(std::string(FormatName(report.format)), report.contents.tensors.size(),
                        report.contents.objects.size(), report.contents.TensorBytes());
}

}  // namespace

void BindExporting(nb::module_& module) {
  nb::dict formats;
  for (const FormatDriver* driver : Drivers()) {
    const FormatTraits& traits = driver->traits();
    if (traits.is_live_exportable)
      formats[std::string(traits.name).c_str()] = traits.is_model_directory;
  }
  module.attr("export_formats") = formats;
  module.def("export", Export);
  // One rank's bad option must be an error before any rank enters the export.
  module.def("check_convert_options", [](const nb::dict& given) { ToConvertOptions(given); });
}

}  // namespace shardkeep::python
