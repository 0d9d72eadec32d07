#include "convert/transform/band_cache.h"

#include <algorithm>
#include <list>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "ckpt/memory/buffer_pool.h"
#include "ckpt/memory/run_map.h"
#include "ckpt/model/tiling.h"

namespace shardkeep {
namespace {

// No tile is smaller than this, so a tensor of this size is read at once even without a cache.
constexpr int64_t kSmallBytes = 256 * kKiB;

// Returns the size beyond which a larger band of `tensor` saves no reading. The matrices of a stack
// are transposed one by one, so a band need not hold more than one.
int64_t UsefulBandBytes(const TensorInfo& tensor) {
  const Dims matrix(tensor.shape.end() - std::min<int64_t>(2, std::ssize(tensor.shape)),
                    tensor.shape.end());
  return std::max(16 * kMiB, ByteCount(tensor.dtype, ElementCount(matrix)));
}

class BandCache final : public Source {
 public:
  BandCache(Contents contents, SourcePtr base, std::vector<bool> is_banded, int64_t capacity_bytes)
      : Source(std::move(contents)),
        base_(std::move(base)),
        is_banded_(std::move(is_banded)),
        capacity_bytes_(capacity_bytes) {}

  // A banded tensor has no places, since reading it piece by piece would defeat the cache.
  std::vector<PiecePlace> PlacesOf(size_t tensor) const override {
    return is_banded_[tensor] ? std::vector<PiecePlace>() : base_->PlacesOf(tensor);
  }

 private:
  struct Band {
    size_t tensor = 0;
    Box box;
    int64_t size_bytes = 0;
    int64_t unread_bytes = 0;
    std::mutex mutex;  // The mutex is held while the buffer is being filled.
    std::unique_ptr<AlignedBuffer> buffer;
  };

  struct Use {
    std::shared_ptr<Band> band;
    Piece wanted;
  };

  void DoRead(std::span<const TensorRead> reads, const ReadOptions& options) const override {
    std::vector<TensorRead> direct;
    while (!reads.empty()) {
      size_t count = 1;
      if (!is_banded_[reads[0].tensor]) {
        direct.push_back(reads[0]);
      } else {
        while (count < reads.size() && IsNextInGroup(reads[count - 1], reads[count])) ++count;
        ReadGroup(reads.first(count), options, direct);
      }
      reads = reads.subspan(count);
    }
    base_->Read(direct, options);
  }

  // Returns whether `b` asks for the same box as `a`, in a later tensor of the same read group. The
  // order matters because bands are locked in the order of their tensors.
  bool IsNextInGroup(const TensorRead& a, const TensorRead& b) const {
    const TensorInfo& first = tensors()[a.tensor];
    const TensorInfo& second = tensors()[b.tensor];
    return a.tensor < b.tensor && is_banded_[b.tensor] && first.read_group != 0 &&
           first.read_group == second.read_group && first.shape == second.shape &&
           a.piece.box == b.piece.box;
  }

  // Serves `group`, whose reads ask for one box of tensors with the same `read_group`, from bands.
  // Adds to `direct` the reads that no band serves.
  void ReadGroup(std::span<const TensorRead> group, const ReadOptions& options,
                 std::vector<TensorRead>& direct) const {
    const TensorInfo& tensor = tensors()[group[0].tensor];
    int64_t bits = BitsPerElement(tensor.dtype);
    for (const TensorRead& read : group.subspan(1))
      bits += BitsPerElement(tensors()[read.tensor].dtype);
    const Tiling bands(WholeBox(tensor.shape), tensor.dtype,
                       std::min(capacity_bytes_ / 2 * BitsPerElement(tensor.dtype) / bits,
                                UsefulBandBytes(tensor)));
    for (int64_t i = 0; i < bands.size(); ++i) {
      const std::optional<Box> common = Intersect(bands[i], group[0].piece.box);
      if (!common) continue;
      std::vector<Use> uses;
      for (const auto& [number, piece] : group) {
        Piece wanted = SubPiece(piece, tensors()[number].dtype, *common);
        std::shared_ptr<Band> band = common == bands[i] ? nullptr : Find(number, bands[i]);
        band ? uses.push_back({std::move(band), std::move(wanted)})
             : direct.push_back({number, std::move(wanted)});
      }
      Fill(uses, options);
      for (const Use& use : uses) CopyOut(use);
    }
  }

  void DoReadObject(size_t object, int64_t offset, MutableByteSpan out) const override {
    base_->ReadObjectBytes(object, offset, out);
  }

  // Returns the band for this `box` of `tensor`, which is new and unfilled if it was not cached.
  // Returns null if there is no room, because other threads are using all of it.
  std::shared_ptr<Band> Find(size_t tensor, const Box& box) const {
    const std::lock_guard lock(mutex_);
    for (const std::shared_ptr<Band>& band : bands_) {
      if (band->tensor == tensor && band->box == box) return band;
    }
    const int64_t size = ByteCount(tensors()[tensor].dtype, ElementCount(box.shape));
    for (auto band = bands_.begin(); band != bands_.end();) {
      const bool goes = band->use_count() == 1 &&
                        ((*band)->unread_bytes <= 0 || held_bytes_ + size > capacity_bytes_);
      if (goes) held_bytes_ -= (*band)->size_bytes;
      band = goes ? bands_.erase(band) : std::next(band);
    }
    if (held_bytes_ + size > capacity_bytes_) return nullptr;
    held_bytes_ += size;
    const std::shared_ptr<Band>& band = bands_.emplace_back(std::make_shared<Band>());
    band->tensor = tensor;
    band->box = box;
    band->size_bytes = band->unread_bytes = size;
    return band;
  }

  // Reads the bands of `uses` that are not filled yet. It does so in one call, so that tensors of
  // one read group share their reads.
  void Fill(std::span<const Use> uses, const ReadOptions& options) const {
    std::vector<std::unique_lock<std::mutex>> locks;
    std::vector<std::pair<Band*, std::unique_ptr<AlignedBuffer>>> filled;
    std::vector<TensorRead> reads;
    for (const auto& [band, wanted] : uses) {
      locks.emplace_back(band->mutex);
      if (band->buffer) continue;
      filled.emplace_back(band.get(), std::make_unique<AlignedBuffer>(band->size_bytes));
      reads.push_back({band->tensor, DensePiece(band->box, filled.back().second->data())});
    }
    if (reads.empty()) return;
    base_->Read(reads, {.threads = options.threads,
                        .buffer_bytes = options.buffer_bytes,
                        .bypass_cache = options.bypass_cache});
    for (auto& [band, buffer] : filled) band->buffer = std::move(buffer);
  }

  void CopyOut(const Use& use) const {
    const auto& [band, wanted] = use;
    const DType dtype = tensors()[band->tensor].dtype;
    CopyPiece(dtype, SubPiece(DensePiece(band->box, band->buffer->data()), dtype, wanted.box),
              wanted);
    const std::lock_guard lock(mutex_);
    band->unread_bytes -= ByteCount(dtype, ElementCount(wanted.box.shape));
  }

  SourcePtr base_;
  std::vector<bool> is_banded_;
  int64_t capacity_bytes_;
  mutable std::mutex mutex_;  // Guards `bands_`, `held_bytes_` and each band's `unread_bytes`.
  mutable std::list<std::shared_ptr<Band>> bands_;  // The cached bands, oldest first.
  mutable int64_t held_bytes_ = 0;
};

}  // namespace

SourcePtr WithBandCache(SourcePtr source, int64_t capacity_bytes) {
  std::vector<bool> is_banded(source->tensors().size());
  int64_t banded_bytes = 0;
  int64_t useful_bytes = 0;
  for (size_t i = 0; i < is_banded.size(); ++i) {
    const TensorInfo& tensor = source->tensors()[i];
    is_banded[i] = tensor.size_bytes() > kSmallBytes && ElementsPerPack(tensor.dtype) == 1 &&
                   source->IsTransposed(i);
    if (!is_banded[i]) continue;
    banded_bytes = std::min(capacity_bytes, banded_bytes + tensor.size_bytes());
    useful_bytes = std::max(useful_bytes, 4 * UsefulBandBytes(tensor));
  }
  capacity_bytes = std::min(capacity_bytes, useful_bytes);
  if (banded_bytes == 0 || capacity_bytes < 4 * kSmallBytes) return source;
  Contents contents = source->contents();
  contents.index_memory_bytes += std::min(banded_bytes, capacity_bytes);
  return std::make_shared<BandCache>(std::move(contents), std::move(source), std::move(is_banded),
                                     capacity_bytes);
}

}  // namespace shardkeep
