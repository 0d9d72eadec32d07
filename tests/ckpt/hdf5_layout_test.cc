// libhdf5 reads and changes the files that Hdf5Layout lays out.
#include "ckpt/native/format/hdf5_layout.h"

#include <filesystem>
#include <map>
#include <random>
#include <set>

#include <fmt/core.h>
#include <gmock/gmock.h>
#include <hdf5.h>

#include "ckpt/model/limits.h"
#include "ckpt/native/format/hdf5_dataset.h"
#include "ckpt/native/format/hdf5_encoding.h"
#include "tests/support/files.h"

namespace shardkeep::testing {
namespace {

// Whole tensors, each as one dataset.
struct Datasets {
  std::vector<TensorInfo> tensors;
  std::vector<Box> boxes;

  void Add(std::string name, DType dtype = DType::kU8, const Dims& shape = {1}) {
    tensors.push_back({std::move(name), dtype, shape});
    boxes.push_back(WholeBox(shape));
  }

  static Datasets Numbered(int count) {
    Datasets datasets;
    for (int i = 0; i < count; ++i) datasets.Add(fmt::format("experts.{}.weight", i));
    return datasets;
  }

  Hdf5Contents contents() const {
    return {tensors.size(), [this](size_t i) { return Hdf5Dataset{&tensors[i], &boxes[i]}; }};
  }
};

std::string BytesOf(const Hdf5Layout& layout) {
  std::string bytes(layout.size(), 'x');
  layout.Read(0, AsMutableBytes(bytes));
  return bytes;
}

// Returns the names in the root group, by a walk of its whole tree.
std::set<std::string> WalkLinks(hid_t file) {
  std::set<std::string> links;
  const auto add = [](hid_t, const char* name, const H5L_info_t*, void* out) -> herr_t {
    static_cast<std::set<std::string>*>(out)->insert(name);
    return 0;
  };
  EXPECT_GE(H5Literate(file, H5_INDEX_NAME, H5_ITER_NATIVE, nullptr, add, &links), 0);
  return links;
}

std::string AttributeBytes(hid_t object, const char* name) {
  const hid_t attribute = H5Aopen(object, name, H5P_DEFAULT);
  const hid_t type = H5Aget_type(attribute);
  std::string bytes(H5Aget_storage_size(attribute), '\0');
  EXPECT_GE(H5Aread(attribute, type, bytes.data()), 0) << name;
  H5Tclose(type);
  H5Aclose(attribute);
  return bytes;
}

class Hdf5LayoutTest : public ::testing::Test {
 protected:
  const std::string& path() const { return path_; }

  hid_t Open(const Hdf5Layout& layout, unsigned mode = H5F_ACC_RDONLY) {
    Spill(path_, BytesOf(layout));
    return Reopen(mode);
  }
  hid_t Reopen(unsigned mode) { return H5Fopen(path_.c_str(), mode, H5P_DEFAULT); }

  // Checks that the file lists `datasets` and finds each by name. It opens every `stride`th.
  void ExpectHolds(const Datasets& datasets, size_t stride = 1) {
    const Hdf5Layout layout(datasets.contents());
    const hid_t file = Open(layout);
    ASSERT_GE(file, 0);
    EXPECT_EQ(WalkLinks(file).size(), datasets.tensors.size());
    EXPECT_EQ(H5Lexists(file, "absent", H5P_DEFAULT), 0);
    for (size_t i = 0; i < datasets.tensors.size(); ++i) {
      const TensorInfo& tensor = datasets.tensors[i];
      const std::string name = DatasetName(tensor.name);
      ASSERT_GT(H5Lexists(file, name.c_str(), H5P_DEFAULT), 0) << i;
      if (i % stride != 0) continue;
      const hid_t dataset = H5Dopen2(file, name.c_str(), H5P_DEFAULT);
      EXPECT_EQ(AttributeBytes(dataset, "name"), tensor.name);
      EXPECT_EQ(AttributeBytes(dataset, "dtype"), DTypeName(tensor.dtype));
      EXPECT_EQ(AttributeBytes(dataset, "global_shape").size(), 8 * tensor.shape.size());
      EXPECT_EQ(H5Dget_storage_size(dataset), tensor.size_bytes());
      if (tensor.size_bytes() > 0) {
        EXPECT_EQ(H5Dget_offset(dataset), layout.DataOf(i).begin);
      }
      H5Dclose(dataset);
    }
    H5Fclose(file);
  }

 private:
  TempDir dir_;
  std::string path_ = dir_ / "file.h5";
};

// The tree of names gains a level after 45, 1,149 and 26,449 of them.
TEST_F(Hdf5LayoutTest, EveryNameIsFoundAtEachDepthOfTheTree) {
  for (const int count : {0, 1, 2, 45, 46, 91, 92, 137, 138, 1149, 1150, 26449, 26450}) {
    SCOPED_TRACE(count);
    ExpectHolds(Datasets::Numbered(count), 101);
  }
}

TEST_F(Hdf5LayoutTest, NamesWithOneHashAreToldApart) {
  Datasets datasets = Datasets::Numbered(50);
  std::map<uint32_t, std::string> seen;
  for (int i = 0; datasets.tensors.size() < 56; ++i) {
    // Half of the names start with a byte that is negative as a char.
    const std::string name = fmt::format("{}{}", i % 2 == 0 ? "é" : "e", i);
    const auto [earlier, is_new] = seen.try_emplace(hdf5::Hash(name), name);
    if (is_new) continue;
    datasets.Add(name);
    datasets.Add(earlier->second);
  }
  ExpectHolds(datasets);
}

TEST_F(Hdf5LayoutTest, AnyNamesTypesAndShapesAreRead) {
  for (int seed = 0; seed < 30; ++seed) {
    SCOPED_TRACE(fmt::format("seed {}", seed));
    std::mt19937 rng(seed);
    Datasets datasets;
    for (int i = 0, count = 1 + static_cast<int>(rng() % 40); i < count; ++i) {
      std::string name = fmt::format("größe.{}.", i);
      const size_t length = rng() % (kMaxNameBytes >> (seed % 10));
      name.resize(rng() % 50 == 0 ? kMaxNameBytes : name.size() + length / 2, "w/\n"[rng() % 3]);
      const auto dtype = static_cast<DType>(rng() % kDTypeCount);
      Dims shape(rng() % 8 == 0 ? kMaxDimensions : rng() % 4, 1);
      for (int64_t& extent : std::span(shape).first(std::min<size_t>(shape.size(), 3))) {
        extent = static_cast<int64_t>(rng() % 40);
      }
      if (ElementCount(shape) % ElementsPerPack(dtype) != 0) shape = {4, 3};
      datasets.Add(name, dtype, shape);
    }
    ExpectHolds(datasets);

    const Hdf5Layout layout(datasets.contents());
    std::string in_parts(layout.size(), 'x');
    for (size_t at = 0; at < in_parts.size();) {
      const size_t size = std::min<size_t>(rng() % 700, in_parts.size() - at);
      layout.Read(static_cast<int64_t>(at), AsMutableBytes(in_parts).subspan(at, size));
      at += size;
    }
    EXPECT_TRUE(in_parts == BytesOf(layout));
  }
}

TEST_F(Hdf5LayoutTest, SmallDataAreDenseAndCostFewBytesOfStructure) {
  for (const int count : {1000, 10000}) {
    const Datasets datasets = Datasets::Numbered(count);
    const Hdf5Layout layout(datasets.contents());
    EXPECT_EQ(layout.DataOf(0).begin, layout.size() - count);
    EXPECT_EQ(layout.DataOf(count - 1).end, layout.size());
    EXPECT_LT(layout.size(), 350 * count);
  }
}

TEST_F(Hdf5LayoutTest, DataMayLieBeyondFourGiB) {
  Datasets datasets;
  datasets.Add("huge", DType::kU8, {5 * kGiB});
  datasets.Add("tail");
  const Hdf5Layout layout(datasets.contents());
  std::string structures(layout.DataOf(0).begin, 'x');
  layout.Read(0, AsMutableBytes(structures));
  Spill(path(), structures);
  std::filesystem::resize_file(path(), layout.size());
  const hid_t file = Reopen(H5F_ACC_RDONLY);
  for (const size_t i : {0, 1}) {
    const hid_t dataset = H5Dopen2(file, datasets.tensors[i].name.c_str(), H5P_DEFAULT);
    EXPECT_EQ(H5Dget_offset(dataset), structures.size() + i * 5 * kGiB);
    EXPECT_EQ(H5Dget_storage_size(dataset), datasets.tensors[i].size_bytes());
    H5Dclose(dataset);
  }
  H5Fclose(file);
}

TEST_F(Hdf5LayoutTest, LibraryAddsAndRemovesNamesAndAttributes) {
  for (const int count : {0, 3, 100, 400, 2000}) {
    SCOPED_TRACE(count);
    const Datasets datasets = Datasets::Numbered(count);
    Hdf5Contents contents = datasets.contents();
    const std::string value(count * 200 + 1, 'v');  // From 64 KiB on, this is not in the header.
    contents.attributes = {{"text", "short"}, {"bytes", value, false}};
    if (count > 0) contents.aliases = {{"alias", 0}};
    hid_t file = Open(Hdf5Layout(contents), H5F_ACC_RDWR);
    std::set<std::string> expected = WalkLinks(file);
    for (int i = 0; i < count; i += 2) {
      ASSERT_GE(H5Ldelete(file, datasets.tensors[i].name.c_str(), H5P_DEFAULT), 0);
      expected.erase(datasets.tensors[i].name);
    }
    for (int i = 0; i < 600; ++i) {
      const std::string name = std::to_string(i) + std::string(i * 5, 'n');
      ASSERT_GE(H5Lcreate_soft("/", file, name.c_str(), H5P_DEFAULT, H5P_DEFAULT), 0);
      expected.insert(name);
    }
    const hid_t scalar = H5Screate(H5S_SCALAR);
    EXPECT_GE(H5Aclose(H5Acreate2(file, "new", H5T_STD_U8LE, scalar, H5P_DEFAULT, H5P_DEFAULT)), 0);
    H5Sclose(scalar);
    EXPECT_GE(H5Adelete(file, "text"), 0);
    ASSERT_GE(H5Fclose(file), 0);

    file = Reopen(H5F_ACC_RDONLY);
    EXPECT_TRUE(WalkLinks(file) == expected);
    EXPECT_TRUE(AttributeBytes(file, "bytes") == value);
    if (count > 0) {
      const hid_t alias = H5Dopen2(file, "alias", H5P_DEFAULT);
      EXPECT_EQ(AttributeBytes(alias, "name"), datasets.tensors[0].name);
      H5Dclose(alias);
    }
    H5Fclose(file);
  }
}

}  // namespace
}  // namespace shardkeep::testing
