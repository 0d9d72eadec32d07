#include "ckpt/plan/save_plan.h"

#include <algorithm>
#include <map>
#include <ranges>
#include <utility>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "ckpt/plan/owners.h"

namespace shardkeep {
namespace {

std::string Summary(const TensorInfo& info) {
  return info.alias_of ? "an alias of " + Quoted(*info.alias_of) : FormatType(info);
}

bool HasReplicas(const Holdings& holdings) {
  return std::ranges::any_of(holdings.cells,
                             [](const Holdings::Cell& cell) { return cell.ranks.size() > 1; });
}

Runs ReplicaCounts(const Holdings& holdings, Replicas replicas) {
  Runs counts;
  for (const Holdings::Cell& cell : holdings.cells) {
    counts.Append(replicas == Replicas::kTakeFirst ? 1 : std::ssize(cell.ranks));
  }
  return counts;
}

}  // namespace

SavePlanner::Tensor* SavePlanner::Find(std::string_view name) {
  if (name > greatest_name_) return nullptr;
  if (by_name_.empty()) by_name_.reserve(tensors_.size());
  for (size_t i = by_name_.size(); i < tensors_.size(); ++i) {
    by_name_.emplace(tensors_[i].info.name, &tensors_[i]);
  }
  const auto found = by_name_.find(name);
  return found == by_name_.end() ? nullptr : found->second;
}

SavePlanner::Tensor* SavePlanner::Declare(int rank, TensorInfo info, Replicas replicas) {
  Tensor* const found = Find(info.name);
  if (found == nullptr) {
    Tensor& added = tensors_.emplace_back(Tensor{std::move(info), replicas, rank});
    greatest_name_ = std::max<std::string_view>(greatest_name_, added.info.name);
    return &added;
  }
  Tensor& known = *found;
  if (info.alias_of.has_value() != known.info.alias_of.has_value()) {
    Fail(ErrorKind::kInvalidArgument,
         "tensor {} is {} on rank {} but {} on rank {}. Two names must share their memory on all "
         "ranks or on none, so give this one a copy of its own.",
         Quoted(info.name), Summary(known.info), known.first_rank, Summary(info), rank);
  }
  if (info.alias_of != known.info.alias_of || info.dtype != known.info.dtype ||
      info.shape != known.info.shape) {
    Fail(ErrorKind::kInvalidArgument,
         "tensor {} is {} on rank {} but {} on rank {}. All ranks must give its dtype and its "
         "global shape alike.",
         Quoted(info.name), Summary(known.info), known.first_rank, Summary(info), rank);
  }
  if (info.attributes != known.info.attributes || replicas != known.replicas) {
    Fail(ErrorKind::kInvalidArgument,
         "tensor {} has other attributes or another rule for replicas on rank {} than on rank {}. "
         "All ranks must give the same options.",
         Quoted(info.name), rank, known.first_rank);
  }
  return &known;
}

size_t SavePlanner::AddRole(const Schema& schema, std::span<const uint32_t> lists) {
  if (schema.size() != lists.size()) throw std::logic_error("a pattern does not fit its schema");
  const size_t role = roles_.size();
  roles_.emplace_back();
  std::map<std::pair<size_t, uint32_t>, size_t> extended;
  for (size_t i = 0; i < schema.size(); ++i) {
    if (lists[i] == 0) continue;
    size_t& last = schema[i]->last_offer;
    const auto [offer, is_new] = extended.try_emplace({last, lists[i]}, offers_.size());
    if (is_new) offers_.push_back({last, role, lists[i]});
    last = offer->second;
  }
  return role;
}

void SavePlanner::AddRank(int rank, size_t role, BoxLists boxes) {
  rank_count_ = std::max(rank_count_, rank + 1);
  roles_.at(role).push_back({rank, std::move(boxes)});
}

void SavePlanner::Add(int rank, const RankDescription& description) {
  BoxPacker packer;
  Schema schema;
  for (const RankDescription::Entry& entry : description.entries()) {
    schema.push_back(Declare(rank, entry.info, entry.replicas));
    packer.Add(description.box_lists().at(entry.box_list));
  }
  AddRank(rank, AddRole(schema, packer.pattern()), packer.lists());
}

SavePlanner::Tensor& SavePlanner::TargetOf(Tensor& alias) {
  Tensor* target = &alias;
  for (size_t hops = 0; target->info.alias_of; ++hops) {
    target = Find(*target->info.alias_of);
    if (target == nullptr || hops == tensors_.size()) {
      Fail(ErrorKind::kInvalidArgument,
           "{} is {} on rank {}, but no rank holds a tensor of that name. Add it, or drop the "
           "alias.",
           Quoted(alias.info.name), Summary(alias.info), alias.first_rank);
    }
  }
  return *target;
}

Holdings SavePlanner::HoldingsOf(const Tensor& tensor) const {
  std::vector<const Offer*> chain;
  for (size_t at = tensor.last_offer; at != 0; at = offers_[at].previous) {
    chain.push_back(&offers_[at]);
  }
  std::vector<OfferedBox> boxes;
  // The loop visits the roles in the order in which they were added, and then each role's ranks.
  // This order often yields the boxes already sorted.
  for (const Offer* offer : std::views::reverse(chain)) {
    for (const Member& member : roles_[offer->role]) {
      member.boxes.ForEachBox(offer->list, tensor.info.shape.size(),
                              [&](FlatBox box) { boxes.push_back({box, member.rank}); });
    }
  }
  return ResolveHoldings(tensor.info, std::move(boxes));
}

SavePlan SavePlanner::Finish() && {
  std::vector<Tensor*> sorted;
  sorted.reserve(tensors_.size());
  for (Tensor& tensor : tensors_) sorted.push_back(&tensor);
  // The first schema is in order but for its aliases, and is often nearly all that there is.
  const auto precedes = [](auto* a, auto* b) { return a->info.name < b->info.name; };
  const auto rest = std::ranges::is_sorted_until(sorted, precedes);
  std::sort(rest, sorted.end(), precedes);
  std::ranges::inplace_merge(sorted, rest, precedes);

  SavePlan plan;
  std::map<std::pair<size_t, Dims>, Holdings> analysed;
  std::map<std::pair<const Holdings*, Replicas>, uint64_t> replica_tables;
  std::vector<OwnerRequest> requests;
  for (Tensor* named : sorted) {
    Tensor& tensor = TargetOf(*named);
    named->target = &tensor;
    const auto [entry, is_new_cut] = analysed.try_emplace({tensor.last_offer, tensor.info.shape});
    if (is_new_cut) entry->second = HoldingsOf(tensor);
    const Holdings& holdings = entry->second;
    tensor.info.digest.reset();
    tensor.info.cut = holdings.cut;

    const auto [table, is_new_table] =
        replica_tables.try_emplace({&holdings, tensor.replicas}, plan.replica_tables.size());
    if (is_new_table) {
      plan.replica_tables.push_back(ReplicaCounts(holdings, tensor.replicas));
      if (tensor.replicas == Replicas::kKeepAll && HasReplicas(holdings)) plan.keeps_copies = true;
    }
    plan.replica_table_of.push_back(table->second);
    if (!tensor.request) {
      tensor.request = requests.size();
      requests.push_back(
          {&holdings, BitsPerElement(tensor.info.dtype), tensor.replicas == Replicas::kTakeFirst});
    }
  }

  by_name_.clear();
  for (Tensor* named : sorted) {
    if (named == named->target) continue;
    TensorInfo alias = named->target->info;
    alias.alias_of = std::exchange(alias.name, std::move(named->info.name));
    named->info = std::move(alias);
  }
  Owners owners = ChooseOwners(requests, rank_count_);
  plan.catalog.tensors.reserve(sorted.size());
  plan.catalog.owners.reserve(sorted.size());
  for (Tensor* named : sorted) {
    plan.catalog.tensors.push_back(std::move(named->info));
    plan.catalog.owners.push_back(owners.files[*named->target->request]);
  }
  plan.file_ranks = std::move(owners.file_ranks);
  return plan;
}

}  // namespace shardkeep
