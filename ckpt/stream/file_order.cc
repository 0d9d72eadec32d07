#include "ckpt/stream/file_order.h"

#include <algorithm>
#include <limits>
#include <map>
#include <numeric>
#include <tuple>
#include <utility>

#include "ckpt/base/parallel.h"
#include "ckpt/io/file_cache.h"
#include "ckpt/io/network.h"
#include "ckpt/model/tiling.h"

namespace shardkeep {
namespace {

constexpr uint32_t kWideGroup = std::numeric_limits<uint32_t>::max();
// The memory that a round takes for each piece, apart from its elements: the tile, the request, and
// the source's plan for reading it.
constexpr int64_t kBytesPerPieceRead = kKiB;
// A piece of this size is worth a call of its own.
constexpr int64_t kLargePieceBytes = kMiB;

int64_t BytesOfElements(const TileJob& job, int64_t count) {
  return count / 8 * job.bits + count % 8 * job.bits / 8;
}

// Returns the step at which `job` can be divided into boxes whose rows hold whole bytes.
int64_t LeastElementsOf(const TileJob& job) {
  const int64_t pack = ElementsPerPack(job.dtype);
  if (job.box.shape.empty() || job.box.shape.back() % pack == 0) return pack;
  return pack * RowMajorStrides(job.box.shape).front();
}

// Returns where to end a part of `job` that starts at `begin` and may have `count` elements. It
// prefers whole rows, which make fewer tiles.
int64_t WholeRowsEnd(const TileJob& job, int64_t begin, int64_t count) {
  const int64_t least = LeastElementsOf(job);
  for (const int64_t stride : RowMajorStrides(job.box.shape)) {
    if (stride <= count / 4 && stride % least == 0) return RoundDown(begin + count, stride);
  }
  return RoundDown(begin + count, least);
}

// The elements of a job from the first to the last that a stored piece holds.
struct PieceSpan {
  Range elements;
  uint32_t file = 0;
};

std::vector<PieceSpan> SpansOf(const TileJob& job, const std::vector<PiecePlace>& places) {
  std::vector<PieceSpan> spans;
  for (const auto& [box, file] : places) {
    std::optional<Box> common = Intersect(box, job.box);
    if (!common) continue;
    const int64_t first = FlatIndex(job.box, common->offset);
    for (size_t d = 0; d < common->shape.size(); ++d) common->offset[d] += common->shape[d] - 1;
    spans.push_back({{first, FlatIndex(job.box, common->offset) + 1}, static_cast<uint32_t>(file)});
  }
  std::ranges::sort(spans, {}, &PieceSpan::elements);
  return spans;
}

// Returns false if some piece of a packed dtype ends where `job` cannot be divided.
bool CanDivideAtPieces(const TileJob& job, const std::vector<PiecePlace>& places) {
  if (ElementsPerPack(job.dtype) == 1) return true;
  return std::ranges::all_of(SpansOf(job, places), [&](const PieceSpan& span) {
    return span.elements.end % LeastElementsOf(job) == 0;
  });
}

}  // namespace

std::vector<PiecePlace> StoredPlaces(const Source& source, size_t tensor) {
  const TensorInfo& info = source.tensors()[tensor];
  if (info.size_bytes() == 0) return {};
  return source.PlacesOf(info.alias_of ? source.TensorIndex(*info.alias_of) : tensor);
}

FileOrder::FileOrder(std::span<const TileJob> jobs, const Options& options)
    : jobs_(jobs),
      round_bytes_(options.window_bytes),
      tile_bytes_(options.tile_bytes),
      open_files_(OpenFilesPerReader()) {
  // A thread has the reader's buffer, four more to stage a cast, and its stack.
  constexpr int64_t kBuffersPerThread = 5;
  constexpr int64_t kLeastBufferBytes = 256 * kKiB;
  constexpr int64_t kStackBytes = 512 * kKiB;
  const int64_t threads = std::clamp<int64_t>(
      options.reader_bytes / (kBuffersPerThread * kLeastBufferBytes + kStackBytes), 1,
      WaitingThreads());
  read_options_.threads = static_cast<int>(threads);
  read_options_.buffer_bytes = std::clamp(
      FloorPowerOfTwo((options.reader_bytes / threads - kStackBytes) / kBuffersPerThread),
      kLeastBufferBytes, 4 * kMiB);
}

std::optional<FileOrder> FileOrder::Plan(std::span<const TileJob> jobs, const Options& options) {
  FileOrder order(jobs, options);
  const int64_t pieces = order.FindBands(options);
  int64_t bytes = 0;
  for (const TileJob& job : jobs) bytes += BytesOfElements(job, ElementCount(job.box.shape));
  if (std::cmp_less_equal(options.file_count, order.open_files_) &&
      bytes >= pieces * kLargePieceBytes) {
    return std::nullopt;
  }
  order.SortBands(options);
  return order;
}

int64_t FileOrder::FindBands(const Options& options) {
  // A file's group is the lowest file with which it shares a band.
  std::vector<uint32_t> groups(options.file_count);
  std::iota(groups.begin(), groups.end(), 0);
  // The vector can take three times its size while it grows, before any round needs the memory.
  const size_t most_bands = options.window_bytes / 4 / sizeof(Band);
  int64_t pieces = 0;
  for (uint32_t job = 0; job < jobs_.size(); ++job) {
    const int64_t count = ElementCount(jobs_[job].box.shape);
    if (count == 0) continue;
    const std::vector<PiecePlace> places = options.places_of(job);
    // A tensor that is derived from others may well have a piece in every file.
    const size_t expected =
        places.empty() ? std::min<size_t>(options.file_count, CeilDiv(count, 64)) : places.size();
    pieces += static_cast<int64_t>(expected);
    const size_t first = bands_.size();
    if (places.empty() || !CanDivideAtPieces(jobs_[job], places) ||
        bands_.size() + places.size() > most_bands) {
      bands_.push_back({{0, count}, job, kWideGroup, 0, static_cast<uint32_t>(expected)});
    } else {
      AddBands(job, places, groups);
    }
    const int64_t reads =
        options.reads_of && !places.empty() ? options.reads_of(job, places.front().box) : 1;
    most_reads_of_piece_ = std::max(most_reads_of_piece_, reads);
    for (Band& band : std::span(bands_).subspan(first)) {
      band.reads = static_cast<uint32_t>(
          std::clamp<int64_t>(band.reads * std::max<int64_t>(1, reads), 1, INT32_MAX));
    }
  }
  for (Band& band : bands_) {
    if (band.group != kWideGroup) band.group = groups[band.group];
  }
  std::vector<int> sizes(groups.size());
  for (const uint32_t group : groups) widest_group_ = std::max(widest_group_, ++sizes[group]);
  bands_.shrink_to_fit();
  round_bytes_ -= static_cast<int64_t>(std::min(most_bands, bands_.size()) * sizeof(Band));
  return pieces;
}

// The bands cover the job whatever `places` are, so those decide only the speed.
void FileOrder::AddBands(uint32_t job, const std::vector<PiecePlace>& places,
                         std::vector<uint32_t>& groups) {
  const std::vector<PieceSpan> spans = SpansOf(jobs_[job], places);
  const int64_t count = ElementCount(jobs_[job].box.shape);
  std::vector<uint32_t> files;
  auto span = spans.begin();
  for (int64_t begin = 0, end = 0; begin < count; begin = end) {
    files.clear();
    for (; span != spans.end() && (files.empty() || span->elements.begin < end); ++span) {
      end = std::max(end, span->elements.end);
      files.push_back(span->file);
    }
    if (span == spans.end()) end = count;
    Band band{{begin, end}, job, kWideGroup, 0, static_cast<uint32_t>(files.size())};
    std::ranges::sort(files);
    files.erase(std::unique(files.begin(), files.end()), files.end());
    if (!files.empty() && files.back() < groups.size() && std::ssize(files) <= open_files_) {
      band.group = files.front();
      for (const uint32_t file : files) groups[file] = std::min(groups[file], band.group);
      widest_group_ = std::max(widest_group_, static_cast<int>(files.size()));
    }
    bands_.push_back(band);
  }
}

int64_t FileOrder::CostOf(const Band& band) const {
  return BytesOfElements(jobs_[band.job], band.elements.size()) + kBytesPerPieceRead * band.reads;
}

int64_t FileOrder::MostSeams(int64_t round_bytes) const {
  // Any turn may be the last of its round. Only if all fits in one round is there no seam at all.
  int64_t cost = 0;
  std::map<uint32_t, int64_t> changes;
  for (size_t i = 0; i < bands_.size(); ++i) {
    cost += CostOf(bands_[i]);
    if (i == 0) continue;
    ++changes[std::min(bands_[i - 1].turn, bands_[i].turn)];
    --changes[std::max(bands_[i - 1].turn, bands_[i].turn)];
  }
  int64_t seams = 0;
  int64_t most = 0;
  for (const auto& [turn, change] : changes) most = std::max(most, seams += change);
  return cost <= round_bytes ? 0 : most;
}

void FileOrder::SortBands(const Options& options) {
  if (options.order == StreamOrder::kAsGiven) return;
  for (size_t i = 0; i < bands_.size(); ++i) {
    Band& band = bands_[i];
    band.turn = band.group;
    if (options.order == StreamOrder::kWithinEach && i > 0 && bands_[i - 1].job == band.job) {
      band.turn = std::max(band.turn, bands_[i - 1].turn);
    }
  }
  const int64_t seam_bytes =
      options.bytes_per_seam * most_reads_of_piece_ * MostSeams(round_bytes_);
  if (seam_bytes > round_bytes_ / 4 * 3) return;
  round_bytes_ -= seam_bytes;
  std::ranges::sort(bands_, {}, [](const Band& band) {
    return std::tuple(band.turn, band.job, band.elements.begin);
  });
}

std::optional<FileOrder::Round> FileOrder::Next() {
  if (next_ == bands_.size()) return std::nullopt;
  std::vector<Band> taken;
  int64_t room = round_bytes_;
  size_t turn_begin = next_;  // The first band of the last turn that was begun.
  const size_t round_begin = next_;
  for (; next_ < bands_.size(); ++next_) {
    if (bands_[next_].turn != bands_[turn_begin].turn) turn_begin = next_;
    if (CostOf(bands_[next_]) > room) break;
    room -= CostOf(taken.emplace_back(bands_[next_]));
  }
  if (next_ == bands_.size()) return MakeRound(std::move(taken));
  // A group that is divided between two rounds may be opened in both.
  if (turn_begin > round_begin) {
    taken.resize(turn_begin - round_begin);
    next_ = turn_begin;
    return MakeRound(std::move(taken));
  }
  // The round takes the start of the next band. A part of a band touches its share of the pieces
  // and, if those are columns, up to one in each file.
  Band& rest = bands_[next_];
  const TileJob& job = jobs_[rest.job];
  const double share = static_cast<double>(room) / static_cast<double>(CostOf(rest));
  const int64_t for_pieces = std::min(room / 2, kBytesPerPieceRead * rest.reads);
  int64_t count = std::min(static_cast<int64_t>(share * static_cast<double>(rest.elements.size())),
                           (room - for_pieces) * 8 / job.bits);
  count = WholeRowsEnd(job, rest.elements.begin, count) - rest.elements.begin;
  if (count <= 0 && taken.empty()) count = LeastElementsOf(job);
  if (count >= rest.elements.size()) {
    taken.push_back(bands_[next_++]);
  } else if (count > 0) {
    taken.push_back(rest);
    rest.elements.begin = taken.back().elements.end = rest.elements.begin + count;
  }
  return MakeRound(std::move(taken));
}

FileOrder::Round FileOrder::MakeRound(std::vector<Band> bands) const {
  std::ranges::stable_sort(bands, {}, &Band::group);
  Round round;
  std::optional<uint32_t> group;
  int64_t batch_bytes = 0;
  for (const Band& band : bands) {
    const TileJob& job = jobs_[band.job];
    for (const Box& box : FlatRangeBoxes(job.box, band.elements)) {
      if (band.group == kWideGroup) {
        round.wide.push_back({band.job, box});
        continue;
      }
      const Tiling tiles(box, job.dtype, tile_bytes_ * BitsPerElement(job.dtype) / job.bits);
      for (int64_t i = 0; i < tiles.size(); ++i) {
        Tile tile{band.job, tiles[i]};
        const int64_t bytes = BytesOfElements(job, ElementCount(tile.box.shape));
        if (std::exchange(group, band.group) != band.group || batch_bytes + bytes > tile_bytes_) {
          round.narrow.emplace_back();
          batch_bytes = 0;
        }
        batch_bytes += bytes;
        round.narrow.back().push_back(std::move(tile));
      }
    }
  }
  return round;
}

void FileOrder::Read(
    const Round& round,
    const std::function<void(size_t number, const Batch&, const ReadOptions&)>& read) const {
  const int batches_at_once = std::clamp(open_files_ / widest_group_, 1, read_options_.threads);
  ReadOptions narrow = read_options_;
  narrow.threads = std::min(widest_group_, read_options_.threads / batches_at_once);
  ParallelFor(std::ssize(round.narrow), batches_at_once, [&](int64_t i) {
    const FileCache::Visit visit(open_files_ / batches_at_once);
    read(i, round.narrow[i], narrow);
  });
  if (!round.wide.empty()) read(round.narrow.size(), round.wide, read_options_);
}

}  // namespace shardkeep
