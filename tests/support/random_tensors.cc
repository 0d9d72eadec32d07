#include "tests/support/random_tensors.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <numeric>
#include <set>

namespace shardkeep::testing {
namespace {

// Packed dtypes are handled in units of whole bytes along the last dimension.
int64_t UnitBytes(DType dtype) { return ElementsPerPack(dtype) * BitsPerElement(dtype) / 8; }

Dims InUnits(Dims dims, DType dtype) {
  if (!dims.empty()) dims.back() /= ElementsPerPack(dtype);
  return dims;
}

// Calls `visit` with the place and length of each run of adjacent elements of `shape`, in row-major
// order. No run is longer than a row.
template <typename Visitor>
void ForEachRun(const Dims& shape, const Dims& strides, int64_t place, Visitor&& visit,
                size_t dim = 0) {
  if (dim == shape.size()) {
    visit(place, 1);
    return;
  }
  const int64_t extent = shape[dim];
  const int64_t stride = strides[dim];
  if (dim + 1 < shape.size()) {
    for (int64_t i = 0; i < extent; ++i)
      ForEachRun(shape, strides, place + i * stride, visit, dim + 1);
  } else if (stride != 1) {
    for (int64_t i = 0; i < extent; ++i) visit(place + i * stride, 1);
  } else if (extent > 0) {
    visit(place, extent);
  }
}

Dims RandomBounds(Random& random, int64_t extent, int64_t most_cuts) {
  std::set<int64_t> bounds = {0, extent};
  for (int64_t cuts = random.Between(0, most_cuts); cuts > 0; --cuts)
    bounds.insert(random.Between(0, extent));
  return {bounds.begin(), bounds.end()};
}

std::vector<Box> RandomGrid(Random& random, const Dims& shape, size_t first_dim) {
  std::vector<Box> cells = {WholeBox(shape)};
  for (size_t dim = first_dim; dim < shape.size(); ++dim) {
    const Dims bounds = RandomBounds(random, shape[dim], 2);
    std::vector<Box> finer;
    for (Box cell : cells) {
      for (size_t i = 1; i < bounds.size(); ++i) {
        cell.offset[dim] = bounds[i - 1];
        cell.shape[dim] = bounds[i] - bounds[i - 1];
        finer.push_back(cell);
      }
    }
    cells = finer;
  }
  return cells;
}

std::vector<Box> RandomHalves(Random& random, const Dims& shape) {
  std::vector<Box> boxes = {WholeBox(shape)};
  for (int64_t cuts = random.Between(0, 8); cuts > 0 && !shape.empty(); --cuts) {
    Box& box = boxes[random.Between(0, std::ssize(boxes) - 1)];
    const int64_t dim = random.Between(0, std::ssize(shape) - 1);
    if (box.shape[dim] == 1) continue;
    Box rest = box;
    box.shape[dim] = random.Between(1, box.shape[dim] - 1);
    rest.offset[dim] += box.shape[dim];
    rest.shape[dim] -= box.shape[dim];
    boxes.push_back(rest);
  }
  return boxes;
}

}  // namespace

std::string Random::Bytes(int64_t size) {
  std::string bytes(8 * CeilDiv(size, 8), '\0');
  for (char *at = bytes.data(), *end = at + bytes.size(); at != end; at += 8) {
    const uint64_t word = engine_();
    std::memcpy(at, &word, 8);
  }
  bytes.resize(size);
  return bytes;
}

std::string TestTensor::BytesOf(const Box& box) const {
  const int64_t unit = UnitBytes(dtype);
  const Dims strides = RowMajorStrides(InUnits(shape, dtype));
  const Dims offset = InUnits(box.offset, dtype);
  std::string out;
  ForEachRun(InUnits(box.shape, dtype), strides,
             std::inner_product(offset.begin(), offset.end(), strides.begin(), int64_t{0}),
             [&](int64_t place, int64_t count) { out.append(bytes, place * unit, count * unit); });
  return out;
}

TestTensor MakeTensor(Random& random, std::string name, DType dtype, Dims shape) {
  std::string bytes = random.Bytes(ElementCount(shape) * BitsPerElement(dtype) / 8);
  return {std::move(name), dtype, std::move(shape), std::move(bytes)};
}

TestTensor RandomTensor(Random& random, std::string name, int64_t max_elements) {
  const auto dtype = static_cast<DType>(random.Between(0, kDTypeCount - 1));
  Dims shape(random.Between(ElementsPerPack(dtype) > 1 ? 1 : 0, 4));
  for (int64_t& extent : shape) {
    const double side =
        std::pow(static_cast<double>(max_elements), 1.0 / static_cast<double>(shape.size()));
    extent = random.OneIn(30) ? 0 : random.Between(1, std::llround(side));
  }
  if (!shape.empty()) shape.back() *= ElementsPerPack(dtype);
  return MakeTensor(random, std::move(name), dtype, shape);
}

std::vector<std::vector<Box>> RandomCut(Random& random, const TestTensor& tensor) {
  const Dims shape = InUnits(tensor.shape, tensor.dtype);
  std::vector<std::vector<Box>> groups;
  if (ElementCount(shape) == 0) return groups;
  if (random.OneIn(3)) {
    for (const Box& strip : RandomGrid(random, shape, 1)) {
      const Dims bounds = RandomBounds(random, ElementCount(strip.shape), 4);
      for (size_t i = 1; i < bounds.size(); ++i)
        groups.push_back(FlatRangeBoxes(strip, {bounds[i - 1], bounds[i]}));
    }
  } else {
    for (const Box& box :
         random.OneIn(2) ? RandomGrid(random, shape, 0) : RandomHalves(random, shape)) {
      groups.push_back({box});
    }
  }
  for (std::vector<Box>& group : groups) {
    for (Box& box : group) {
      if (shape.empty()) continue;
      box.offset.back() *= ElementsPerPack(tensor.dtype);
      box.shape.back() *= ElementsPerPack(tensor.dtype);
    }
  }
  return groups;
}

uint64_t PlainCrc(std::string_view bytes) {
  uint64_t crc = ~uint64_t{0};
  for (const char byte : bytes) {
    crc ^= static_cast<uint8_t>(byte);
    for (int bit = 0; bit < 8; ++bit) crc = (crc >> 1) ^ ((crc & 1) * 0xC96C5795D7870F42);
  }
  return ~crc;
}

std::string ReadWhole(const Source& source, const std::string& name) {
  const size_t index = source.TensorIndex(name);
  std::string bytes(source.tensors()[index].size_bytes(), '?');
  const TensorRead read{index, DensePiece(WholeBox(source.tensors()[index].shape), bytes.data())};
  source.Read({&read, 1});
  return bytes;
}

void TestState::Add(Random& random, const TestTensor& tensor, const std::vector<Box>& boxes,
                    bool filled) {
  const int64_t pack = ElementsPerPack(tensor.dtype);
  const int64_t unit = UnitBytes(tensor.dtype);
  std::vector<Piece> pieces;
  for (const Box& box : boxes) {
    const Dims shape = InUnits(box.shape, tensor.dtype);
    const bool dense = random.OneIn(2);
    // The order lists the innermost dimension first. The values in a byte keep their order.
    Dims order(shape.size());
    std::iota(order.rbegin(), order.rend(), 0);
    const int64_t first_free = pack > 1 ? 1 : 0;
    for (int64_t i = first_free; i < std::ssize(order) && !dense; ++i) {
      std::swap(order[i], order[random.Between(first_free, i)]);
    }
    Dims strides(shape.size());
    int64_t size = dense || pack > 1 ? 1 : random.Between(1, 2);
    int64_t start = 0;
    for (const int64_t dim : order) {
      const bool reversed = !dense && (pack == 1 || dim != order[0]) && random.OneIn(5);
      strides[dim] = reversed ? -size : size;
      if (reversed) start += size * (shape[dim] - 1);
      size = size * shape[dim] + (dense ? 0 : random.Between(0, 2));
    }

    Memory& memory =
        memory_.emplace_back(Memory{std::string(size * unit, '#'), std::string(size * unit, '#')});
    const std::string values = tensor.BytesOf(box);
    int64_t next = 0;
    ForEachRun(shape, strides, start, [&](int64_t place, int64_t count) {
      values.copy(&memory.expected[place * unit], count * unit, next * unit);
      next += count;
    });
    if (filled) memory.actual = memory.expected;
    for (size_t dim = 0; dim + 1 < strides.size(); ++dim) strides[dim] *= pack;
    pieces.push_back({box, &memory.actual[start * unit], strides});
  }
  dict.AddPieces(tensor.name, tensor.dtype, tensor.shape, pieces);
}

bool TestState::IsAsExpected() const {
  return std::ranges::all_of(memory_,
                             [](const Memory& memory) { return memory.actual == memory.expected; });
}

std::vector<TestState> Distribute(Random& random, const std::vector<TestTensor>& tensors, int ranks,
                                  bool filled) {
  std::vector<TestState> states(ranks);
  for (const TestTensor& tensor : tensors) {
    states[random.Between(0, ranks - 1)].Add(random, tensor, {}, filled);
    for (const std::vector<Box>& group : RandomCut(random, tensor)) {
      std::set<int64_t> holders = {random.Between(0, ranks - 1)};
      while (random.OneIn(3)) holders.insert(random.Between(0, ranks - 1));
      for (const int64_t rank : holders) states[rank].Add(random, tensor, group, filled);
    }
  }
  return states;
}

}  // namespace shardkeep::testing
