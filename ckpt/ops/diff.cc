#include "ckpt/diff.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <mutex>
#include <tuple>

#include "ckpt/base/fail.h"
#include "ckpt/base/progress.h"
#include "ckpt/base/text.h"
#include "ckpt/memory/buffer_pool.h"
#include "ckpt/ops/element_comparison.h"
#include "ckpt/stream/digests.h"
#include "ckpt/stream/stream.h"
#include "ckpt/stream/tile_batches.h"

namespace shardkeep {
namespace {

using Kind = Difference::Kind;

constexpr int64_t kSmallObjectBytes = kMiB;

bool HoldsAttributes(const Source& source) {
  return source.contents().object_support == ObjectSupport::kAll &&
         source.contents().holds_attributes;
}

class Differ {
 public:
  Differ(const Source& a, const Source& b, const Context& context, const DiffOptions& options)
      : a_(a), b_(b), context_(context), options_(options) {}

  DiffReport Run() {
    MatchTensors();
    options_.quick ? CompareDigests() : CompareValues();
    MatchObjects();
    for (const Source* source : {&a_, &b_}) {
      source->FinishReads({.threads = context_.thread_count()});
      for (const std::string& name : source->contents().left_out)
        Add(name, Kind::kUnreadable, "not compared: it cannot be read from " + source->path());
    }
    std::ranges::stable_sort(report_.differences, [](const Difference& x, const Difference& y) {
      return std::tie(x.is_object, x.name) < std::tie(y.is_object, y.name);
    });
    return report_;
  }

 private:
  struct Pair {
    size_t a;
    size_t b;
    Mismatches mismatches;
  };

  void Add(const std::string& name, Kind kind, std::string detail, bool is_object = false) {
    report_.differences.push_back({name, is_object, kind, std::move(detail)});
  }

  void MatchTensors() {
    for (size_t i = 0; i < a_.tensors().size(); ++i) {
      const TensorInfo& x = a_.tensors()[i];
      const std::optional<size_t> j = b_.FindTensor(x.name);
      if (!j) {
        Add(x.name, Kind::kOnlyInA, "only in " + a_.path());
        continue;
      }
      ++report_.tensors_compared;
      const TensorInfo& y = b_.tensors()[*j];
      const bool comparable =
          x.dtype == y.dtype || (options_.tolerance && IsFloat(x.dtype) && IsFloat(y.dtype));
      if (x.shape != y.shape || !comparable) {
        Add(x.name, x.shape != y.shape ? Kind::kShape : Kind::kDType,
            fmt::format("{} against {}", FormatType(x), FormatType(y)));
        continue;
      }
      if (x.attributes != y.attributes && HoldsAttributes(a_) && HoldsAttributes(b_)) {
        Add(x.name, Kind::kAttributes, "the attributes differ");
      } else if (x.attributes != y.attributes) {
        report_.not_compared.push_back(
            {"attributes of " + x.name,
             fmt::format("the {} format cannot hold them",
                         (HoldsAttributes(a_) ? b_ : a_).contents().format)});
      }
      pairs_.push_back({i, *j, {}});
      report_.bytes_compared += x.size_bytes();
    }
    for (const TensorInfo& y : b_.tensors()) {
      if (!a_.FindTensor(y.name)) Add(y.name, Kind::kOnlyInB, "only in " + b_.path());
    }
  }

  void CompareDigests() {
    ProgressMeter meter(context_.progress, report_.bytes_compared);
    for (const Pair& pair : pairs_) {
      const uint64_t x = DigestOf(a_, pair.a, context_.thread_count());
      const uint64_t y = DigestOf(b_, pair.b, context_.thread_count());
      const TensorInfo& tensor = a_.tensors()[pair.a];
      if (x != y)
        Add(tensor.name, Kind::kDigest, fmt::format("digest {} against {}", Hex(x), Hex(y)));
      meter.Add(tensor.size_bytes());
    }
  }

  void CompareValues() {
    std::vector<TileJob> jobs;
    for (const Pair& pair : pairs_) {
      const DType x = a_.tensors()[pair.a].dtype;
      const DType y = b_.tensors()[pair.b].dtype;
      jobs.push_back({WholeBox(a_.tensors()[pair.a].shape),
                      ElementsPerPack(x) >= ElementsPerPack(y) ? x : y,
                      BitsPerElement(x) + BitsPerElement(y)});
    }
    ProgressMeter meter(context_.progress, report_.bytes_compared);
    ForEachTileBatch(jobs, 8 * kMiB, context_.thread_count(),
                     [&](std::span<const Tile> tiles) { meter.Add(CompareTiles(tiles)); });
    for (const auto& [i, j, mismatches] : pairs_) {
      if (mismatches.count == 0) continue;
      const TensorInfo& tensor = a_.tensors()[i];
      report_.differences.push_back(
          {tensor.name, false, Kind::kValues,
           fmt::format("{} of {} differ{}, by at most {:.6g}", mismatches.count,
                       Counted(ElementCount(tensor.shape), "value"),
                       mismatches.count == 1 ? "s" : "", mismatches.max_difference),
           mismatches.count, mismatches.max_difference});
    }
  }

  // Compares `tiles`, and returns the number of bytes that they have in the first checkpoint.
  int64_t CompareTiles(std::span<const Tile> tiles) {
    const auto size_in = [](const Source& source, size_t tensor, const Tile& tile) {
      return ByteCount(source.tensors()[tensor].dtype, ElementCount(tile.box.shape));
    };
    int64_t a_bytes = 0;
    int64_t b_bytes = 0;
    for (const Tile& tile : tiles) {
      a_bytes += size_in(a_, pairs_[tile.job].a, tile);
      b_bytes += size_in(b_, pairs_[tile.job].b, tile);
    }
    const BufferPool::Lease buffer = buffers_.Take(a_bytes + b_bytes);
    const auto read = [&](const Source& source, size_t Pair::* side, std::byte* next) {
      std::vector<TensorRead> reads;
      for (const Tile& tile : tiles) {
        reads.push_back({pairs_[tile.job].*side, DensePiece(tile.box, next)});
        next += size_in(source, reads.back().tensor, tile);
      }
      source.Read(reads);
      return reads;
    };
    const std::vector<TensorRead> x = read(a_, &Pair::a, buffer.data());
    const std::vector<TensorRead> y = read(b_, &Pair::b, buffer.data() + a_bytes);
    for (size_t i = 0; i < tiles.size(); ++i) {
      const Mismatches found = CompareElements(
          a_.tensors()[x[i].tensor].dtype, static_cast<const std::byte*>(x[i].piece.data),
          b_.tensors()[y[i].tensor].dtype, static_cast<const std::byte*>(y[i].piece.data),
          ElementCount(tiles[i].box.shape), options_.tolerance);
      const std::lock_guard lock(mutex_);
      pairs_[tiles[i].job].mismatches += found;
    }
    return a_bytes;
  }

  void MatchObjects() {
    for (size_t i = 0; i < a_.objects().size(); ++i) {
      if (const auto j = b_.FindObject(a_.objects()[i].name)) CompareObjects(i, *j);
    }
    FindLoneObjects(a_, b_, Kind::kOnlyInA);
    FindLoneObjects(b_, a_, Kind::kOnlyInB);
  }

  void FindLoneObjects(const Source& here, const Source& there, Kind kind) {
    std::vector<std::string> excused;
    for (const ObjectInfo& object : here.objects()) {
      if (there.FindObject(object.name)) continue;
      if (CanHold(there.contents().object_support, object)) {
        Add(object.name, kind, "only in " + here.path(), true);
      } else {
        excused.push_back(object.name);
        report_.not_compared.push_back(
            {object.name, fmt::format("the {} format cannot hold it", there.contents().format)});
      }
    }
    if (excused.empty()) return;
    report_.notes.push_back(fmt::format("not compared, as the {} format cannot hold them: {}",
                                        there.contents().format, QuotedList(excused)));
  }

  bool ObjectsEqual(size_t i, size_t j) const {
    const ObjectInfo& x = a_.objects()[i];
    const ObjectInfo& y = b_.objects()[j];
    if (x.is_bytes != y.is_bytes || x.size_bytes != y.size_bytes) return false;
    if (options_.quick) return DigestOfObject(a_, i) == DigestOfObject(b_, j);
    bool equal = true;
    std::vector<std::byte> other;
    StreamObject(a_, i, [&](int64_t offset, ByteSpan data) {
      other.resize(data.size());
      b_.ReadObjectBytes(j, offset, other);
      equal = equal && std::memcmp(data.data(), other.data(), data.size()) == 0;
    });
    return equal;
  }

  void CompareObjects(size_t i, size_t j) {
    ++report_.objects_compared;
    if (ObjectsEqual(i, j)) return;
    const std::string& name = a_.objects()[i].name;
    const int64_t x_size = a_.objects()[i].size_bytes;
    const int64_t y_size = b_.objects()[j].size_bytes;
    std::string detail = fmt::format("the contents differ ({} against {})", FormatBytes(x_size),
                                     FormatBytes(y_size));
    if (std::max(x_size, y_size) <= kSmallObjectBytes) {
      const Value x = a_.ReadObject(name);
      const Value y = b_.ReadObject(name);
      if (options_.objects_equivalent && options_.objects_equivalent(name, x, y)) {
        report_.notes.push_back(Quoted(name) + " differs only in ways that do not count here");
        return;
      }
      if (!a_.objects()[i].is_bytes && FormatValue(x) != FormatValue(y)) {
        detail = fmt::format("{} against {}", FormatValue(x), FormatValue(y));
      }
    }
    Add(name, Kind::kValues, std::move(detail), true);
  }

  const Source& a_;
  const Source& b_;
  const Context& context_;
  const DiffOptions& options_;
  DiffReport report_;
  BufferPool buffers_;
  std::mutex mutex_;  // The mutex guards the `mismatches` of `pairs_`.
  std::vector<Pair> pairs_;
};

}  // namespace

const char* DifferenceKindName(Difference::Kind kind) {
  constexpr std::array kKinds = {"only_in_a", "only_in_b", "dtype",      "shape",
                                 "values",    "digest",    "attributes", "unreadable"};
  return kKinds.at(static_cast<size_t>(kind));
}

DiffReport Diff(const Source& a, const Source& b, const Context& context,
                const DiffOptions& options) {
  if (const std::optional<Tolerance>& tolerance = options.tolerance) {
    if (options.quick) {
      Fail(ErrorKind::kInvalidArgument,
           "digests cannot be compared within a tolerance. Ask for one or the other.");
    }
    if (!std::isfinite(tolerance->absolute + tolerance->relative) ||
        std::min(tolerance->absolute, tolerance->relative) < 0) {
      Fail(ErrorKind::kInvalidArgument, "a tolerance must be a finite number, and not negative.");
    }
  }
  return Differ(a, b, context, options).Run();
}

}  // namespace shardkeep
