#include "ckpt/native/format/hdf5_layout.h"

#include <algorithm>
#include <span>
#include <utility>

#include "ckpt/io/file_system.h"
#include "ckpt/native/format/hdf5_dataset.h"
#include "ckpt/native/format/hdf5_heap.h"
#include "ckpt/native/format/hdf5_messages.h"

namespace shardkeep {
namespace {

using hdf5::DenseStorage;
using hdf5::kNoAddress;
using hdf5::Message;
using hdf5::NamedMessage;
using hdf5::Put;

constexpr int64_t kSuperblockBytes = 48;
constexpr int64_t kAlignFromBytes = 64 * kKiB;

// Appends a link info or an attribute info message, which have the same form.
void PutStorage(std::string& out, DenseStorage storage) {
  Put<1, 1, 8, 8>(out, 0, 0, storage.heap, storage.names);
}

void PutFillValue(std::string& out, const Hdf5Dataset& dataset) {
  constexpr int kAllocatedAtOnceAndNeverFilled = 0x05;
  constexpr int kAllocatedInStepsAndFilled = 0x0B;
  constexpr int kHasValue = 0x20;
  const int times = dataset.mapping ? kAllocatedInStepsAndFilled : kAllocatedAtOnceAndNeverFilled;
  Put<1, 1>(out, 3, times | (dataset.fill ? kHasValue : 0));
  if (!dataset.fill) return;
  const int size = BitsPerElement(dataset.tensor->dtype) / 8;
  Put<4, 8>(out, size, *dataset.fill);
  out.resize(out.size() - 8 + size);
}

// The root group, whose links and attributes refer to the datasets' headers.
class RootGroup {
 public:
  // The arguments are borrowed. `referred` lists the datasets with a `referring_attribute`.
  RootGroup(const Hdf5Contents& contents, const std::vector<int64_t>& headers,
            const std::vector<size_t>& referred)
      : contents_(contents), headers_(headers), referred_(referred) {}

  // Returns the superblock and the group's header. Their size does not depend on any address.
  std::string Front(int64_t file_bytes) const {
    std::string out = "\x89HDF\r\n\x1A\n";
    Put<1, 1, 1, 1>(out, 2, 8, 8, 0);
    Put<8, 8, 8, 8>(out, 0, kNoAddress, file_bytes, kSuperblockBytes);
    hdf5::Seal(out, 0);

    hdf5::HeaderWriter header(out);
    header.Begin(Message::kLinkInfo);
    PutStorage(out, links_);
    header.Begin(Message::kGroupInfo);
    Put<1, 1>(out, 0, 0);
    const std::vector<Encoded> attributes = EncodeAttributes();
    if (!attributes.empty()) {
      header.Begin(Message::kAttributeInfo);
      PutStorage(out, attributes_);
    }
    if (FitInHeader(attributes)) {
      for (const Encoded& attribute : attributes) {
        header.Begin(Message::kAttribute);
        out += attribute.message;
      }
    }
    header.Finish();
    return out;
  }

  // Appends what does not lie in the group's header to `area`.
  void AppendTables(hdf5::Area& area) {
    AppendLinkTables(area);
    const std::vector<Encoded> attributes = EncodeAttributes();
    if (FitInHeader(attributes)) return;
    std::vector<NamedMessage> messages;
    messages.reserve(attributes.size());
    for (const auto& [name, message] : attributes) messages.push_back({name, message});
    attributes_ = hdf5::AppendAttributes(messages, area);
  }

 private:
  struct Encoded {
    std::string_view name;
    std::string message;
  };

  static bool FitInHeader(std::span<const Encoded> attributes) {
    return std::ranges::all_of(attributes, [](const Encoded& attribute) {
      return attribute.message.size() <= hdf5::kLongestMessageBytes;
    });
  }

  std::vector<Encoded> EncodeAttributes() const {
    std::vector<Encoded> encoded;
    for (const auto& [name, value, is_text] : contents_.attributes) {
      std::string& out = encoded.emplace_back(Encoded{name}).message;
      is_text ? hdf5::PutTextAttribute(out, name, value)
              : hdf5::PutBytesAttribute(out, name, value);
    }
    for (const size_t number : referred_) {
      const char* const name = contents_.dataset_at(number).referring_attribute;
      hdf5::PutReferenceAttribute(encoded.emplace_back(Encoded{name}).message, name,
                                  headers_[number]);
    }
    return encoded;
  }

  void AppendLinkTables(hdf5::Area& area) {
    std::string all;
    std::vector<std::pair<size_t, size_t>> sizes;  // The sizes of each link's name and message.
    sizes.reserve(contents_.dataset_count + contents_.aliases.size());
    const auto add = [&](const std::string& name, size_t number) {
      const size_t begin = all.size();
      hdf5::PutLink(all, name, headers_[number]);
      sizes.emplace_back(name.size(), all.size() - begin);
    };
    for (size_t i = 0; i < contents_.dataset_count; ++i) {
      const Hdf5Dataset dataset = contents_.dataset_at(i);
      if (dataset.referring_attribute != nullptr) continue;
      add(PieceDatasetName(dataset.tensor->name, *dataset.box, dataset.is_only_piece), i);
    }
    for (const auto& [name, number] : contents_.aliases) add(DatasetName(name), number);

    std::vector<NamedMessage> links;
    links.reserve(sizes.size());
    std::string_view left = all;
    for (const auto& [name_bytes, bytes] : sizes) {
      links.push_back({left.substr(bytes - hdf5::kLinkTailBytes - name_bytes, name_bytes),
                       left.substr(0, bytes)});
      left.remove_prefix(bytes);
    }
    links_ = hdf5::AppendLinks(links, area);
  }

  const Hdf5Contents& contents_;
  const std::vector<int64_t>& headers_;
  const std::vector<size_t>& referred_;
  DenseStorage links_;
  DenseStorage attributes_;
};

}  // namespace

// The size of a header does not depend on the addresses in it. So each is made once with zeros for
// them, only to be measured.
Hdf5Layout::Hdf5Layout(Hdf5Contents contents)
    : dataset_at_(contents.dataset_at),
      link_counts_(contents.dataset_count, 1),
      headers_(contents.dataset_count + 1),
      data_(contents.dataset_count) {
  for (const Hdf5Contents::Alias& alias : contents.aliases) ++link_counts_[alias.dataset];
  std::vector<size_t> referred;
  std::string header;
  for (size_t i = 0; i < data_.size(); ++i) {
    const Hdf5Dataset dataset = dataset_at_(i);
    if (dataset.referring_attribute != nullptr) referred.push_back(i);
    if (!dataset.mapping)
      data_[i].end = ByteCount(dataset.tensor->dtype, ElementCount(dataset.box->shape));
    header.clear();
    AppendHeader(i, header);
    headers_[i + 1] = headers_[i] + std::ssize(header);
  }
  RootGroup root(contents, headers_, referred);
  const int64_t front_bytes = std::ssize(root.Front(0));
  for (int64_t& address : headers_) address += front_bytes;

  hdf5::Area tables{headers_.back(), std::move(contents.global_heap)};
  root.AppendTables(tables);
  size_ = tables.end();
  tables_ = std::move(tables.bytes);
  for (Range& data : data_) {
    if (data.size() >= kAlignFromBytes) size_ = RoundUp(size_, kDirectAlignment);
    data = {size_, size_ + data.size()};
    size_ = data.end;
  }
  front_ = root.Front(size_);
}

void Hdf5Layout::AppendHeader(size_t number, std::string& out) const {
  const Hdf5Dataset dataset = dataset_at_(number);
  const TensorInfo& tensor = *dataset.tensor;
  hdf5::HeaderWriter header(out);
  header.Begin(Message::kDataspace);
  if (ElementsPerPack(tensor.dtype) == 1) {
    hdf5::PutDataspace(out, dataset.box->shape);
  } else {
    hdf5::PutDataspace(out, DatasetBox(tensor, *dataset.box).shape);
  }
  header.Begin(Message::kDatatype);
  hdf5::PutDatatype(out, tensor.dtype);
  header.Begin(Message::kFillValue);
  PutFillValue(out, dataset);

  constexpr int kContiguous = 1;
  constexpr int kVirtual = 3;
  header.Begin(Message::kLayout);
  if (const auto& id = dataset.mapping) {
    Put<1, 1, 8, 4>(out, 4, kVirtual, headers_.back() + id->collection, id->index);
  } else {
    const Range data = data_[number];
    Put<1, 1, 8, 8>(out, 3, kContiguous, data.empty() ? kNoAddress : data.begin, data.size());
  }
  if (link_counts_[number] > 1) {
    header.Begin(Message::kReferenceCount);
    Put<1, 4>(out, 0, link_counts_[number]);
  }
  if (dataset.referring_attribute == nullptr) {
    header.Begin(Message::kAttributeInfo);
    PutStorage(out, {});
    header.Begin(Message::kAttribute);
    hdf5::PutTextAttribute(out, "name", tensor.name);
    header.Begin(Message::kAttribute);
    hdf5::PutTextAttribute(out, "dtype", DTypeName(tensor.dtype));
    header.Begin(Message::kAttribute);
    hdf5::PutNumbersAttribute(out, "global_shape", tensor.shape);
    header.Begin(Message::kAttribute);
    hdf5::PutNumbersAttribute(out, "offset", dataset.box->offset);
  }
  header.Finish();
}

void Hdf5Layout::Read(int64_t offset, MutableByteSpan out) const {
  const Range wanted{offset, offset + std::ssize(out)};
  const auto copy = [&](int64_t address, std::string_view bytes) {
    const Range part = Intersect(wanted, {address, address + std::ssize(bytes)});
    if (part.empty()) return;
    std::memcpy(&out[part.begin - offset], &bytes[part.begin - address], part.size());
  };
  std::ranges::fill(out, std::byte{0});
  copy(0, front_);
  const auto ends = std::span(headers_).subspan(1);
  std::string header;
  for (size_t i = std::ranges::upper_bound(ends, offset) - ends.begin();
       i < ends.size() && headers_[i] < wanted.end; ++i) {
    header.clear();
    AppendHeader(i, header);
    copy(headers_[i], header);
  }
  copy(headers_.back(), tables_);
}

}  // namespace shardkeep
