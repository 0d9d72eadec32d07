// The driver for one plain HDF5 file, with a dataset for each tensor.
#include "convert/formats/driver.h"

#include "convert/formats/hdf5/hdf5.h"

namespace shardkeep {
namespace {

class Driver final : public FormatDriver {
 public:
  using FormatDriver::FormatDriver;

  Match Probe(const PathFacts& facts) const override {
    return !facts.is_directory() && IsHdf5File(*facts.file) ? Match::kCheckpoint : Match::kNo;
  }

  SourcePtr Open(const std::string& path, const Context& context) const override {
    return OpenHdf5(path, context);
  }

  ExportPlan Plan(const ExportRequest& request) const override {
    return {{Hdf5Export("", *request.source)}};
  }
};

}  // namespace

const FormatDriver& Hdf5Driver() {
  static const Driver driver({
      .name = "hdf5",
      .title = "HDF5",
      .is_single_file = true,
      .extensions = {".h5", ".hdf5", ".hdf"},
      .objects = ObjectSupport::kAll,
      .holds_aliases = true,
      .holds_attributes = true,
      .holds_metadata = true,
      .may_have_checksums = true,
      .attribute_separator = "@",
  });
  return driver;
}

}  // namespace shardkeep
