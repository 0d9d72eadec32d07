#include "ckpt/native/replica_check.h"

#include <algorithm>
#include <array>
#include <map>
#include <vector>

#include "ckpt/base/fail.h"
#include "ckpt/base/mix_bits.h"
#include "ckpt/base/text.h"
#include "ckpt/dist/distinct.h"
#include "ckpt/model/serialization.h"
#include "ckpt/plan/holdings.h"

namespace shardkeep {
namespace {

// Returns a number that sums to zero over the holders of a piece if their copies are equal. For
// that, the stored copy is weighted against all the others.
uint64_t BalanceOf(const Catalog& catalog, const Replica& replica) {
  const auto& [tensor, box] = replica.piece;
  const uint64_t place = FlatIndex(WholeBox(catalog.tensors[tensor].shape), box->offset);
  const uint64_t weight = replica.is_stored ? 1 - replica.holder_count : 1;
  return weight * MixBits(replica.term + MixBits(place + MixBits(tensor)));
}

// What a rank tells rank 0 about one of its replicas of a tensor that differs.
struct ReportedReplica {
  uint64_t tensor = 0;
  Box box;
  uint64_t term = 0;
  bool may_differ = false;

  template <typename Archive>
  void serialize(Archive& archive) {
    archive(tensor, box, term, may_differ);
  }
};

struct ReportedBox {
  std::map<uint64_t, std::vector<int>> ranks_by_term;
  bool may_differ = false;
};

CopyTable TableOf(const Catalog& catalog, const Distinct& reports) {
  std::vector<std::vector<ReportedReplica>> decoded(reports.messages.size());
  for (size_t i = 0; i < decoded.size(); ++i) Decode(reports.messages[i], decoded[i]);
  std::map<StoredPiece, ReportedBox> boxes;
  for (int rank = 0; rank < std::ssize(reports.of_rank); ++rank) {
    for (const ReportedReplica& replica : decoded[reports.of_rank[rank]]) {
      ReportedBox& reported = boxes[{replica.tensor, &replica.box}];
      reported.ranks_by_term[replica.term].push_back(rank);
      reported.may_differ = replica.may_differ;
    }
  }

  CopyTable table{.rank_count = std::ssize(reports.of_rank)};
  for (const auto& [piece, reported] : boxes) {
    if (reported.ranks_by_term.size() == 1) continue;
    std::vector<std::vector<int>> copies;
    copies.reserve(reported.ranks_by_term.size());
    for (const auto& [term, ranks] : reported.ranks_by_term) copies.push_back(ranks);
    std::ranges::sort(copies);
    const std::string& name = catalog.tensors[piece.tensor].name;
    if (!reported.may_differ) {
      Fail(ErrorKind::kInvalidArgument,
           "tensor {} has replicas that differ at {}, between {} and {}. If they are different "
           "parts, correct their offsets; if they differ by design, ask to keep all of them.",
           Quoted(name), FormatBox(*piece.box), FormatRanks(copies[0]), FormatRanks(copies[1]));
    }
    CopyHolders& holders = table.tensors[name].emplace_back(DifferingBox{*piece.box}).holders;
    for (const std::vector<int>& ranks : copies) {
      holders.push_back(Runs::Of({ranks.begin(), ranks.end()}));
    }
  }
  if (table.empty()) throw std::logic_error("replicas were miscounted");
  return table;
}

}  // namespace

bool ReplicasAgree(const Catalog& catalog, std::span<const Replica> mine, const Group& group,
                   const std::exception_ptr& failure) {
  std::array<uint64_t, 2> sums = {0, failure ? 1U : 0U};
  auto& [balance, failure_count] = sums;
  for (const Replica& replica : mine) balance += BalanceOf(catalog, replica);
  group.AllReduce(sums, Reduction::kSum);
  if (failure_count != 0) {
    group.OnAll([&] {
      if (failure) std::rethrow_exception(failure);
    });
  }
  return balance == 0;
}

CopyTable FindDifferingCopies(const Catalog& catalog, std::span<const Replica> mine,
                              const Group& group) {
  std::vector<uint64_t> balances(catalog.tensors.size());
  for (const Replica& replica : mine) balances[replica.piece.tensor] += BalanceOf(catalog, replica);
  group.AllReduce(balances, Reduction::kSum);
  if (std::ranges::all_of(balances, [](uint64_t sum) { return sum == 0; })) return {};

  std::vector<Replica> suspects;
  std::ranges::copy_if(mine, std::back_inserter(suspects),
                       [&](const Replica& replica) { return balances[replica.piece.tensor] != 0; });
  // The report is sorted, so that ranks with equal copies have equal reports, which GatherDistinct
  // sends only once.
  std::ranges::sort(suspects, std::less(), &Replica::piece);
  std::vector<ReportedReplica> report;
  report.reserve(suspects.size());
  for (const Replica& replica : suspects) {
    report.push_back({replica.piece.tensor, *replica.piece.box, replica.term, replica.may_differ});
  }
  const Distinct reports = GatherDistinct(Encode(report), group);
  return group.OnRoot([&] { return TableOf(catalog, reports); });
}

}  // namespace shardkeep
