#include "convert/live/live_source.h"

#include <algorithm>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "ckpt/base/fail.h"
#include "ckpt/base/parallel.h"
#include "ckpt/base/progress.h"
#include "ckpt/base/text.h"
#include "ckpt/digest/digest_term.h"
#include "ckpt/memory/buffer_pool.h"
#include "ckpt/memory/run_map.h"
#include "ckpt/model/tiling.h"
#include "ckpt/native/state_plan.h"
#include "ckpt/plan/holdings.h"
#include "convert/transform/derivation.h"

namespace shardkeep {
namespace {

constexpr int64_t kTileBytes = kMiB;

// A piece that this rank holds.
struct OwnPiece {
  const TensorInfo* tensor = nullptr;
  const Piece* piece = nullptr;
  size_t number = 0;  // The index among this rank's pieces of the tensor.
  bool is_fetched = false;
};

// Returns this rank's pieces, in the order of PiecesOf.
std::vector<OwnPiece> OwnPieces(const LiveTensors& live) {
  std::vector<OwnPiece> pieces;
  for (const auto& [name, tensor] : live.state->tensors()) {
    for (size_t i = 0; i < tensor.pieces.size(); ++i)
      pieces.push_back({&tensor.info, &tensor.pieces[i], i, live.fetched.contains(name)});
  }
  return pieces;
}

// Fills `wanted`, whose box lies inside that of `own`.
void CopyFrom(const LiveTensors& live, const OwnPiece& own, Piece wanted) {
  const DType dtype = own.tensor->dtype;
  if (!own.is_fetched) return CopyPiece(dtype, SubPiece(*own.piece, dtype, wanted.box), wanted);
  for (size_t d = 0; d < wanted.box.offset.size(); ++d)
    wanted.box.offset[d] -= own.piece->box.offset[d];
  live.fetch(own.tensor->name, own.number, wanted);
}

// Returns what the piece `own` contributes to the digest of its tensor.
uint64_t TermOf(const LiveTensors& live, const OwnPiece& own, BufferPool& buffers) {
  if (!own.is_fetched) return DigestTermOf(*own.tensor, *own.piece);
  const DType dtype = own.tensor->dtype;
  const BufferPool::Lease buffer = buffers.Take(kTileBytes);
  const Tiling tiles(own.piece->box, dtype, kTileBytes);
  DigestTerm term(*own.tensor, own.piece->box);
  int64_t position = 0;
  for (int64_t i = 0; i < tiles.size(); ++i) {
    CopyFrom(live, own, DensePiece(tiles[i], buffer.data()));
    const ByteSpan bytes(buffer.data(), ByteCount(dtype, ElementCount(tiles[i].shape)));
    term.Add(position, bytes);
    position += std::ssize(bytes);
  }
  return term.value();
}

// Returns the pieces that this rank stores or compares, with their digest terms. All ranks must
// call this together.
std::vector<Replica> Checksummed(const LiveTensors& live, const StatePlan& plan,
                                 std::span<const OwnPiece> pieces, const Context& context) {
  std::vector<StatePlan::Held> held = plan.stored();
  held.insert(held.end(), plan.compared().begin(), plan.compared().end());
  std::vector<Replica> replicas(held.size());
  context.group().OnAll([&] {
    BufferPool buffers;
    // The meter counts nothing, but lets the caller cancel.
    ProgressMeter meter(context.progress, 0);
    ParallelFor(std::ssize(held), context.thread_count(), [&](int64_t i) {
      replicas[i] = held[i].replica;
      replicas[i].term = TermOf(live, pieces[held[i].piece], buffers);
      meter.Add(0);
    });
  });
  return replicas;
}

// Returns, for each file of `plan`, the rank that would write it in a save. All ranks must call
// this together.
std::vector<uint64_t> RanksOfFiles(const StatePlan& plan, const Group& group) {
  std::vector<uint64_t> ranks(plan.file_count());
  if (!plan.stored().empty()) {
    const size_t tensor = plan.stored()[0].replica.piece.tensor;
    plan.catalog().tensors[tensor].cut->ForEachPiece(
        *plan.stored()[0].replica.piece.box, [&](int64_t cell, const Box&) {
          ranks[(*plan.catalog().owners[tensor])[cell]] = group.rank();
        });
  }
  group.AllReduce(ranks, Reduction::kSum);
  return ranks;
}

std::string RanksIn(const Runs& runs) {
  std::vector<int> ranks(runs.size());
  for (int64_t i = 0; i < runs.size(); ++i) ranks[i] = static_cast<int>(runs[i]);
  return FormatRanks(ranks);
}

// Which ranks hold the tensors. `owners` and `readable` are in the order of the Source's tensors.
struct TensorLocations {
  // The file of each piece, as in `Catalog::owners`.
  std::vector<std::shared_ptr<const Runs>> owners;
  std::vector<uint64_t> file_ranks;
  std::vector<std::vector<OwnPiece>> readable;  // The pieces that are this rank's to read.
  CopyTable differing;
};

class LiveSource final : public Source {
 public:
  LiveSource(Contents contents, const LiveTensors& live, TensorLocations where)
      : Source(std::move(contents)), live_(live), where_(std::move(where)) {}

  std::vector<PiecePlace> PlacesOf(size_t tensor) const override {
    const TensorInfo& info = tensors()[tensor];
    RequireEqualReplicas(info.name);
    std::vector<PiecePlace> places;
    if (info.size_bytes() == 0) return places;
    info.cut->ForEachPiece(WholeBox(info.shape), [&](int64_t cell, const Box& piece) {
      places.push_back({piece, where_.file_ranks[(*where_.owners[tensor])[cell]]});
    });
    return places;
  }

 private:
  void RequireEqualReplicas(const std::string& name) const {
    const auto found = where_.differing.tensors.find(name);
    if (found == where_.differing.tensors.end()) return;
    const auto& [box, holders] = found->second.front();
    Fail(ErrorKind::kInvalidArgument,
         {{"To take the lowest rank's copy, but only if the copies differ by design, as running "
           "statistics do",
           {Set(Option::kTakeFirst)}}},
         "{}: tensor {} differs at {} between {} and {}, so the ranks do not hold one model. In "
         "all, these differ: {}. If the ranks hold different parts, make those DTensors, or give "
         "the layers of each pipeline stage the names that they have in the whole model.",
         path(), Quoted(name), FormatBox(box), RanksIn(holders[0]), RanksIn(holders[1]),
         QuotedList(where_.differing.Names()));
  }

  void DoRead(std::span<const TensorRead> reads, const ReadOptions& /*options*/) const override {
    for (const auto& [tensor, wanted] : reads) {
      int64_t missing = ElementCount(wanted.box.shape);
      for (const OwnPiece& own : where_.readable[tensor]) {
        if (!Overlap(own.piece->box, wanted.box)) continue;
        const Box common = Intersect(own.piece->box, wanted.box).value();
        CopyFrom(live_, own, SubPiece(wanted, tensors()[tensor].dtype, common));
        missing -= ElementCount(common.shape);
      }
      if (missing == 0) continue;
      Fail(ErrorKind::kUnsupported,
           "{}: this export depends on values of tensor {} that another rank holds. Save a "
           "checkpoint, and convert that.",
           path(), Quoted(tensors()[tensor].name));
    }
  }

  // This is never called, since a LiveSource has no objects.
  void DoReadObject(size_t /*object*/, int64_t /*offset*/, MutableByteSpan /*out*/) const override {
  }

  const LiveTensors& live_;
  TensorLocations where_;
};

}  // namespace

SourcePtr OpenLiveTensors(const LiveTensors& tensors, std::map<std::string, std::string> files,
                          const std::string& label, const Context& context) {
  const Group group = context.group();
  std::unique_ptr<StatePlan> plan;
  StatePlan::Update(plan, *tensors.state, group);
  const Catalog& catalog = plan->catalog();
  const std::vector<OwnPiece> pieces = OwnPieces(tensors);

  std::vector<Replica> replicas = Checksummed(tensors, *plan, pieces, context);
  std::vector<uint64_t> remainders(catalog.tensors.size());
  for (const Replica& replica : replicas) {
    if (replica.is_stored) remainders[replica.piece.tensor] ^= replica.term;
  }
  group.AllReduce(remainders, Reduction::kXor);
  std::erase_if(replicas, [](const Replica& replica) { return replica.holder_count == 1; });

  TensorLocations where{.owners = catalog.owners,
                        .file_ranks = RanksOfFiles(*plan, group),
                        .differing = FindDifferingCopies(catalog, replicas, group)};
  SourcePtr source;
  group.OnAll([&] {
    where.readable.resize(catalog.tensors.size());
    for (const StatePlan::Held& held : plan->stored())
      where.readable[held.replica.piece.tensor].push_back(pieces[held.piece]);
    Contents contents{.format = "live", .path = label, .tensors = catalog.tensors};
    for (size_t i = 0; i < remainders.size(); ++i) {
      TensorInfo& tensor = contents.tensors[i];
      // A tensor whose replicas differ must not pass for a tied copy of one whose replicas agree.
      const bool differs = where.differing.tensors.contains(tensor.name);
      tensor.digest = CrcFromRemainder(remainders[i] + (differs ? 1 : 0), tensor.size_bytes());
    }
    Derivation derivation(
        std::make_shared<LiveSource>(std::move(contents), tensors, std::move(where)));
    for (auto& [name, bytes] : files)
      derivation.SetBytes(std::string(kFilePrefix) + name, std::move(bytes));
    source = std::move(derivation).Finish();
  });
  return source;
}

}  // namespace shardkeep
