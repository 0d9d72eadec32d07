#include <algorithm>
#include <memory>
#include <utility>
#include <vector>

#include "ckpt/base/progress.h"
#include "ckpt/io/segment_writer.h"
#include "ckpt/native/format/hdf5_dataset.h"
#include "ckpt/stream/stream.h"
#include "convert/formats/hdf5/bookkeeping.h"
#include "convert/formats/hdf5/hdf5.h"

namespace shardkeep {
namespace {

// The layout of a file. `image` has the bytes that libhdf5 wrote, with holes for the data.
struct Hdf5Plan {
  SparseImage image;
  // The place and index of each tensor that has bytes of its own, in file order.
  std::vector<std::pair<Range, size_t>> tensors;
  Range objects;  // The objects' bytes, which come after all tensors.
};

Range PlaceOf(hid_t dataset, int64_t size_bytes) {
  const auto offset = static_cast<int64_t>(H5Dget_offset(dataset));
  CheckHdf5(offset);
  return {offset, offset + size_bytes};
}

void WriteRootAttribute(hid_t file, const char* name, hid_t type, const Dims& shape,
                        const void* data) {
  const Hdf5Id attribute(H5Acreate2(file, name, type, MakeSpace(shape), H5P_DEFAULT, H5P_DEFAULT));
  CheckHdf5(H5Awrite(attribute, type, data));
}

void AddTensors(hid_t file, const Source& source, Hdf5Plan& plan) {
  const Hdf5Id properties = ContiguousProperties();
  for (size_t i = 0; i < source.tensors().size(); ++i) {
    const TensorInfo& tensor = source.tensors()[i];
    if (tensor.alias_of) continue;
    const Hdf5Id dataset =
        CreateDataset(file, DatasetName(tensor.name), tensor, WholeBox(tensor.shape), properties);
    if (tensor.size_bytes() > 0)
      plan.tensors.emplace_back(PlaceOf(dataset, tensor.size_bytes()), i);
  }
  std::ranges::sort(plan.tensors);
}

void AddAliases(hid_t file, const Source& source) {
  const Hdf5Id link(H5Pcreate(H5P_LINK_CREATE));
  CheckHdf5(H5Pset_char_encoding(link, H5T_CSET_UTF8));
  for (const TensorInfo& tensor : source.tensors()) {
    if (!tensor.alias_of) continue;
    CheckHdf5(H5Lcreate_hard(file, DatasetName(*tensor.alias_of).c_str(), file,
                             DatasetName(tensor.name).c_str(), link, H5P_DEFAULT));
  }
}

void AddObjects(hid_t file, const Source& source, Hdf5Plan& plan) {
  int64_t size = 0;
  for (const ObjectInfo& object : source.objects()) size += object.size_bytes;
  if (size == 0) {
    const int64_t end = plan.tensors.empty() ? 0 : plan.tensors.back().first.end;
    plan.objects = {end, end};
    return;
  }
  const Hdf5Id dataset(
      H5Dcreate_anon(file, H5T_STD_U8LE, MakeSpace({size}), ContiguousProperties(), H5P_DEFAULT));
  CheckHdf5(H5Oincr_refcount(dataset));  // A dataset with no link would otherwise be deleted.
  plan.objects = PlaceOf(dataset, size);
  hobj_ref_t reference = 0;
  CheckHdf5(H5Rcreate(&reference, dataset, ".", H5R_OBJECT, -1));
  WriteRootAttribute(file, kObjectsAttribute, H5T_STD_REF_OBJ, {}, &reference);
}

Hdf5Plan PlanHdf5(const Source& source) {
  Hdf5Plan plan;
  const std::string bookkeeping = EncodeBookkeeping(source.contents());
  plan.image = BuildHdf5Image(std::ssize(source.tensors()), [&](hid_t file) {
    AddTensors(file, source, plan);
    AddAliases(file, source);
    AddObjects(file, source, plan);
    // This attribute comes last, since space that writing it frees could put the data out of order.
    WriteRootAttribute(file, kBookkeepingAttribute, H5T_STD_U8LE, {std::ssize(bookkeeping)},
                       bookkeeping.data());
  });
  return plan;
}

void WriteHdf5(const Source& source, const Hdf5Plan& plan, FileSystem& fs, const std::string& path,
               const StreamBudget& budget, ProgressMeter& meter) {
  BufferPool buffers;
  SegmentWriter out(fs, path, plan.image.size(), budget.SegmentBytes(1), buffers);
  out.LimitBuffers(budget.BufferLimit(1));
  const auto write = [&](int64_t offset, ByteSpan data) {
    out.Write(offset, data);
    meter.Add(std::ssize(data));
  };
  const auto write_image = [&](Range gap) {
    out.Fill(gap, [&](int64_t offset, MutableByteSpan part) { plan.image.Read(offset, part); });
    meter.Add(gap.size());
  };
  const auto end_of_first = [&](size_t count) {
    return count == 0 ? 0 : plan.tensors[count - 1].first.end;
  };

  std::vector<StreamRequest> requests;
  requests.reserve(plan.tensors.size());
  for (const auto& [bytes, tensor] : plan.tensors) requests.push_back(WholeTensor(source, tensor));
  Stream(source, requests, budget, [&](const StreamChunk& chunk) {
    const int64_t begin = plan.tensors[chunk.request].first.begin;
    // HDF5's own bytes are written with the tensor that follows them, so that the file fills in
    // order and few segments stay open.
    if (chunk.position == 0) write_image({end_of_first(chunk.request), begin});
    write(begin + chunk.position, chunk.data);
  });

  write_image({end_of_first(plan.tensors.size()), plan.objects.begin});
  int64_t begin = plan.objects.begin;
  for (size_t i = 0; i < source.objects().size(); ++i) {
    StreamObject(source, i, [&](int64_t offset, ByteSpan data) { write(begin + offset, data); });
    begin += source.objects()[i].size_bytes;
  }
  write_image({plan.objects.end, plan.image.size()});
  out.Finish();
}

}  // namespace

ExportFile Hdf5Export(std::string name, const Source& source) {
  const auto plan = std::make_shared<const Hdf5Plan>(PlanHdf5(source));
  return {
      std::move(name), plan->image.size(),
      [&source, plan](FileSystem& fs, const std::string& path, const StreamBudget& budget,
                      ProgressMeter& meter) { WriteHdf5(source, *plan, fs, path, budget, meter); }};
}

}  // namespace shardkeep
