// The driver for a single file that torch.save writes and torch.load reads.
#include "convert/formats/driver.h"

#include "convert/containers/torch/torch_file.h"
#include "convert/formats/torch/torch_export.h"
#include "convert/formats/torch/torch_source.h"
#include "convert/paths/path_hints.h"

namespace shardkeep {
namespace {

class Driver final : public FormatDriver {
 public:
  using FormatDriver::FormatDriver;

  Match Probe(const PathFacts& facts) const override {
    if (LooksLikeTorchFile(facts.start)) {
      // torch.save puts its pickle first, and any other zip archive may be the user's own.
      const bool is_other_zip =
          facts.start.starts_with("PK") && facts.start.find("/data.pkl") == std::string::npos;
      return is_other_zip ? Match::kLikely : Match::kCheckpoint;
    }
    const bool has_name = facts.name.ends_with(".pt") || facts.name.ends_with(".pth") ||
                          IsTrainersTorchName(facts.name);
    return has_name ? Match::kByName : Match::kNo;
  }

  SourcePtr Open(const std::string& path, const Context& context) const override {
    return OpenTorch(path, context);
  }

  ExportPlan Plan(const ExportRequest& request) const override {
    return {{TorchExport("", *request.source, request.context)}};
  }
};

}  // namespace

const FormatDriver& TorchDriver() {
  static const Driver driver({
      .name = "torch",
      .title = "PyTorch",
      .is_single_file = true,
      .extensions = {".pt", ".pth", ".pth.tar"},
      .shared_extensions = {".bin", ".ckpt"},
      .objects = ObjectSupport::kAll,
      .holds_aliases = true,
      .holds_metadata = true,
      .may_have_checksums = true,
      .keeps_key_order = true,
      .is_torch_loadable = true,
  });
  return driver;
}

}  // namespace shardkeep
