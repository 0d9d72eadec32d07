#include "convert/containers/packed/packed_tensors.h"

#include <utility>

#include "ckpt/base/fail.h"
#include "ckpt/base/progress.h"
#include "ckpt/io/segment_writer.h"
#include "ckpt/stream/stream.h"

namespace shardkeep {
namespace {

// Returns where each tensor starts in the file, and then the file's size.
std::vector<int64_t> PackedOffsets(std::string_view header, const Source& source,
                                   std::span<const size_t> tensors) {
  std::vector<int64_t> offsets = {std::ssize(header)};
  for (const size_t i : tensors)
    offsets.push_back(offsets.back() + source.tensors()[i].size_bytes());
  return offsets;
}

}  // namespace

void WritePackedTensors(std::string_view header, const Source& source,
                        std::span<const size_t> tensors, FileSystem& fs, const std::string& path,
                        const StreamBudget& budget, ProgressMeter& meter) {
  const std::vector<int64_t> offsets = PackedOffsets(header, source, tensors);
  std::vector<StreamRequest> requests;
  requests.reserve(tensors.size());
  for (const size_t i : tensors) requests.push_back(WholeTensor(source, i));
  BufferPool buffers;
  SegmentWriter out(fs, path, offsets.back(), budget.SegmentBytes(1), buffers);
  out.Write(0, AsBytes(header));
  meter.Add(std::ssize(header));
  Stream(source, requests, budget, [&](const StreamChunk& chunk) {
    out.Write(offsets[chunk.request] + chunk.position, chunk.data);
    meter.Add(std::ssize(chunk.data));
  });
  out.Finish();
}

ExportFile PackedTensorFile(std::string name, std::string header, const Source& source,
                            std::vector<size_t> tensors) {
  const int64_t size_bytes = PackedOffsets(header, source, tensors).back();
  return {std::move(name), size_bytes,
          [&source, header = std::move(header), tensors = std::move(tensors)](
              FileSystem& fs, const std::string& path, const StreamBudget& budget,
              ProgressMeter& meter) {
            WritePackedTensors(header, source, tensors, fs, path, budget, meter);
          }};
}

StoredArray PackedArray(FileSet& files, size_t file, int64_t offset, const TensorInfo& tensor) {
  try {
    CheckTensor(tensor);
  } catch (const Error& error) {
    Fail(ErrorKind::kCorrupt, "{}: {} Copy the file again.", files.PathOf(file), error.message());
  }
  return {.record = files.AddRecord({file, {offset, offset + tensor.size_bytes()}}, tensor.name),
          .dtype = tensor.dtype,
          .shape = tensor.shape,
          .strides = RowMajorStrides(tensor.shape)};
}

}  // namespace shardkeep
