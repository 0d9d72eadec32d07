#include "ckpt/load.h"

#include <algorithm>
#include <set>
#include <utility>

#include "ckpt/agreement.h"
#include "ckpt/base/archive.h"
#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "ckpt/hash.h"
#include "ckpt/open.h"
#include "ckpt/plan/description.h"

namespace shardkeep {
namespace {

// The number of ranks that saved `name` per rank, if any did.
template <typename Entry>
std::optional<int64_t> SavingRanks(const std::vector<Entry>& entries, const std::string& name) {
  const std::string start = name + '@';
  for (auto entry = std::ranges::lower_bound(entries, start, {}, &Entry::name);
       entry != entries.end() && entry->name.starts_with(start); ++entry) {
    if (const auto count = PerRankCount(entry->name, name)) return count;
  }
  return std::nullopt;
}

template <typename Entry>
std::vector<std::string> PerRankNames(const Source& source, const std::vector<Entry>& entries,
                                      const std::string& name) {
  const std::optional<int64_t> count = SavingRanks(entries, name);
  if (!count || *count > std::ssize(entries)) {
    Fail(ErrorKind::kNotFound, "{}: {} was not saved per rank by all ranks.", source.path(),
         Quoted(name));
  }
  std::vector<std::string> names;
  names.reserve(*count);
  for (int rank = 0; rank < *count; ++rank) {
    names.push_back(PerRankName(name, rank, static_cast<int>(*count)));
  }
  return names;
}

std::string_view FirstComponent(std::string_view name) { return name.substr(0, name.find('.')); }

// One rank's request, matched with what is stored.
class Request {
 public:
  Request(const StateDict& state, const Source& source, const Group& group, bool strict)
      : state_(state),
        source_(source),
        group_(group),
        strict_(strict),
        stored_count_(source.tensors().size() + source.objects().size()),
        flags_(CeilDiv(2 * static_cast<int64_t>(stored_count_), 64)) {}

  // Returns the names that are missing.
  std::set<std::string> Match() {
    for (const auto& [name, tensor] : state_.tensors()) MatchTensor(name, tensor);
    for (const auto& [name, target] : state_.aliases()) MatchAlias(name, target);
    for (const auto& [name, object] : state_.objects()) {
      const std::string stored = NameFor(source_.objects(), name, object.per_rank);
      if (Claim(source_.FindObject(stored), stored, source_.tensors().size())) {
        objects_.emplace_back(name, stored);
      }
    }
    for (size_t i = 0; i < stored_count_; ++i) {
      if (components_.contains(FirstComponent(StoredNameAt(i)))) Raise(stored_count_ + i);
    }
    return missing_;
  }

  // Collective.
  std::vector<std::string> FindUnexpected() {
    group_.AllReduce(flags_, Reduction::kOr);
    std::vector<std::string> names;
    for (size_t i = 0; i < stored_count_; ++i) {
      if (IsRaised(stored_count_ + i) && !IsRaised(i) && !IsCoveredByTarget(i)) {
        names.push_back(StoredNameAt(i));
      }
    }
    std::ranges::sort(names);
    return names;
  }

  const std::vector<TensorRead>& reads() const { return reads_; }
  const std::vector<std::pair<std::string, std::string>>& objects() const { return objects_; }

 private:
  void Raise(size_t flag) { flags_[flag / 64] |= uint64_t{1} << flag % 64; }
  bool IsRaised(size_t flag) const { return (flags_[flag / 64] >> flag % 64 & 1) != 0; }

  const std::string& StoredNameAt(size_t i) const {
    const size_t tensors = source_.tensors().size();
    return i < tensors ? source_.tensors()[i].name : source_.objects()[i - tensors].name;
  }

  // Nothing is forgotten when a tensor is loaded under one of its names.
  bool IsCoveredByTarget(size_t i) const {
    if (i >= source_.tensors().size()) return false;
    const std::optional<std::string>& target = source_.tensors()[i].alias_of;
    return target && IsRaised(source_.TensorIndex(*target));
  }

  template <typename Entry>
  std::string NameFor(const std::vector<Entry>& entries, const std::string& name,
                      bool per_rank) const {
    const std::optional<int64_t> saved = per_rank ? SavingRanks(entries, name) : std::nullopt;
    if (strict_ && saved && *saved != group_.size()) {
      Fail(ErrorKind::kInvalidArgument,
           "{}: {} was saved per rank by {}, and cannot be loaded on {}. Leave it out of the "
           "request, or read it as a list.",
           source_.path(), Quoted(name), Counted(*saved, "rank"), group_.size());
    }
    return StoredName(name, per_rank, group_.rank(), group_.size());
  }

  std::optional<size_t> Claim(std::optional<size_t> index, const std::string& name,
                              size_t base = 0) {
    components_.emplace(FirstComponent(name));
    if (index) {
      Raise(base + *index);
    } else {
      missing_.insert(name);
    }
    return index;
  }

  void MatchTensor(const std::string& name, const StateDict::Tensor& tensor) {
    const std::string stored = NameFor(source_.tensors(), name, tensor.per_rank);
    const std::optional<size_t> index = Claim(source_.FindTensor(stored), stored);
    if (!index) return;
    const TensorInfo& info = source_.tensors()[*index];
    if (info.dtype != tensor.info.dtype || info.shape != tensor.info.shape) {
      Fail(ErrorKind::kInvalidArgument,
           "{}: tensor {} is stored as {} but requested as {}. Give its stored dtype and global "
           "shape, or convert the checkpoint first.",
           source_.path(), Quoted(stored), FormatType(info), FormatType(tensor.info));
    }
    if (tensor.read_only) {
      Fail(ErrorKind::kInvalidArgument,
           "tensor {} was added through a pointer to const, so it cannot be loaded into.",
           Quoted(name));
    }
    if (info.alias_of) Raise(source_.TensorIndex(*info.alias_of));
    for (const Piece& piece : tensor.pieces) {
      for (size_t d = 0; d < piece.strides.size(); ++d) {
        if (piece.strides[d] != 0 || piece.box.shape[d] == 1) continue;
        Fail(ErrorKind::kInvalidArgument,
             "tensor {} has a stride of 0, so it cannot be loaded into.", Quoted(name));
      }
      reads_.push_back({*index, piece});
    }
  }

  // The memory is filled under the target's name. The alias need not be stored, since Hugging Face
  // leaves a tied head out; but if it is stored with other values, tying the two would lose those.
  void MatchAlias(const std::string& name, const std::string& target) {
    const std::optional<size_t> target_index = source_.FindTensor(target);
    const std::optional<size_t> index = source_.FindTensor(name);
    if (!target_index) missing_.insert(target);
    components_.emplace(FirstComponent(target));  // So that some rank must ask for the target.
    if (!index || !target_index) return;
    Claim(index, name);
    const TensorInfo& a = source_.tensors()[*index];
    const TensorInfo& b = source_.tensors()[*target_index];
    if (a.dtype != b.dtype || a.shape != b.shape ||
        DigestOf(source_, *index) != DigestOf(source_, *target_index)) {
      Fail(ErrorKind::kInvalidArgument,
           "{}: {} is requested as an alias of {}, but they are stored with different values. Load "
           "them as two tensors.",
           source_.path(), Quoted(name), Quoted(target));
    }
  }

  const StateDict& state_;
  const Source& source_;
  const Group& group_;
  bool strict_;
  size_t stored_count_;
  // For each stored name, whether it is requested; then, whether its first component is.
  std::vector<uint64_t> flags_;
  std::set<std::string, std::less<>> components_;
  std::set<std::string> missing_;
  std::vector<TensorRead> reads_;
  std::vector<std::pair<std::string, std::string>> objects_;  // As requested, and as stored.
};

std::vector<std::string> MatchTogether(Request& request, const Group& group) {
  const std::vector<std::string> ranks = group.Collect([&] {
    const std::set<std::string> own = request.Match();
    return Encode(std::vector<std::string>(own.begin(), own.end()));
  });
  std::vector<std::string> missing;
  const std::string merged = group.OnRoot([&] {
    std::set<std::string> all;
    for (const std::string& encoded : ranks) {
      Decode(encoded, missing);
      all.insert(missing.begin(), missing.end());
    }
    return Encode(std::vector<std::string>(all.begin(), all.end()));
  });
  Decode(merged, missing);
  return missing;
}

void RequireExactMatch(const Source& source, const LoadReport& report) {
  if (report.missing.empty() && report.unexpected.empty()) return;
  std::string message = source.path() + ": the checkpoint does not match the request.";
  if (!report.missing.empty()) {
    message += fmt::format(" Requested but not stored: {}.", QuotedList(report.missing));
  }
  if (!report.unexpected.empty()) {
    message += fmt::format(" Stored but not requested: {}.", QuotedList(report.unexpected));
  }
  Fail(report.missing.empty() ? ErrorKind::kInvalidArgument : ErrorKind::kNotFound,
       "{} Correct the names, or turn strict loading off.", message);
}

}  // namespace

LoadReport Load(StateDict& state, const Source& source, const Context& context,
                const LoadOptions& options) {
  const Group group = context.group();
  RequireSameSource(source, group);
  Request request(state, source, group, options.strict);
  LoadReport report{.missing = MatchTogether(request, group),
                    .unexpected = request.FindUnexpected()};
  if (options.strict) RequireExactMatch(source, report);

  std::vector<Value> values;
  group.OnAll([&] {
    source.Read(request.reads(), {.threads = context.thread_count(), .progress = context.progress});
    for (const auto& [name, stored] : request.objects())
      values.push_back(source.ReadObject(stored));
  });
  for (size_t i = 0; i < values.size(); ++i) {
    const auto& [name, stored] = request.objects()[i];
    name == stored ? state.SetObject(name, values[i]) : state.SetPerRankObject(name, values[i]);
  }
  return report;
}

LoadReport Load(StateDict& state, const std::string& path, const Context& context,
                const LoadOptions& options) {
  return Load(state, *OpenCheckpoint(path, context), context, options);
}

std::vector<Value> ReadPerRankObject(const Source& source, const std::string& name) {
  std::vector<Value> values;
  for (const std::string& stored : PerRankNames(source, source.objects(), name)) {
    values.push_back(source.ReadObject(stored));
  }
  return values;
}

std::vector<size_t> FindPerRankTensor(const Source& source, const std::string& name) {
  std::vector<size_t> indices;
  for (const std::string& stored : PerRankNames(source, source.tensors(), name)) {
    indices.push_back(source.TensorIndex(stored));
  }
  return indices;
}

}  // namespace shardkeep
