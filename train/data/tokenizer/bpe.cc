#include "train/data/tokenizer/bpe.h"

#include <algorithm>
#include <array>
#include <functional>
#include <string>
#include <unordered_map>
#include <utility>

namespace shardkeep::train {
namespace {

constexpr int32_t kNone = -1;
constexpr size_t kRememberedWords = size_t{1} << 16;

uint64_t Pack(uint32_t high, uint32_t low) { return uint64_t{high} << 32 | low; }

// One entry of a cache of short words and their tokens. Most words of a text are short and have
// come before.
struct alignas(64) RememberedWord {
  std::array<char, 30> bytes;
  uint8_t size_bytes = 0;
  uint8_t id_count = 0;
  std::array<int32_t, 8> ids;
};

class BpeStep final : public TokenizerStep {
 public:
  BpeStep(BpeSpec spec, std::vector<int32_t>& ids) : spec_(std::move(spec)), ids_(ids) {
    byte_ids_.fill(kNone);
    for (const auto& [bytes, id] : spec_.vocabulary) {
      if (bytes.size() == 1) byte_ids_[static_cast<uint8_t>(bytes[0])] = id;
      if (spec_.ignore_merges) whole_words_.emplace(bytes, id);
    }
    ranks_.reserve(spec_.merges.size());
    for (int32_t rank = 0; const Merge& merge : spec_.merges) {
      ranks_[Pack(merge.left, merge.right)] = rank++;
    }
  }

 private:
  struct Symbol {
    int32_t id;  // The token's id, or kNone once it is merged into the symbol before it.
    int32_t previous;
    int32_t next;
  };

  size_t Consume(std::string_view word, bool ends_piece) override {
    if (!ends_piece || word.empty()) return 0;
    RememberedWord& slot = remembered_[std::hash<std::string_view>()(word) % kRememberedWords];
    if (word == std::string_view(slot.bytes.data(), slot.size_bytes)) {
      for (int i = 0; i < slot.id_count; ++i) ids_.push_back(slot.ids[i]);
      return word.size();
    }
    const size_t first = ids_.size();
    Encode(word);
    if (word.size() <= slot.bytes.size() && ids_.size() - first <= slot.ids.size()) {
      slot.size_bytes = word.copy(slot.bytes.data(), word.size());
      slot.id_count = ids_.size() - first;
      std::copy(ids_.begin() + first, ids_.end(), slot.ids.begin());
    }
    return word.size();
  }

  void Encode(std::string_view word) {
    RequireShort(word);
    if (const auto whole = whole_words_.find(word); whole != whole_words_.end()) {
      ids_.push_back(whole->second);
      return;
    }
    SplitIntoBytes(word);
    for (int32_t at = 0; at < std::ssize(symbols_); ++at) Offer(at);
    while (!queue_.empty()) {
      std::ranges::pop_heap(queue_, std::greater());
      const uint64_t best = queue_.back();
      queue_.pop_back();
      Apply(spec_.merges[best >> 32], static_cast<int32_t>(best));
    }
    for (const Symbol& symbol : symbols_) {
      if (symbol.id != kNone) ids_.push_back(symbol.id);
    }
  }

  void SplitIntoBytes(std::string_view word) {
    symbols_.clear();
    symbols_.reserve(word.size());
    bool after_unknown = false;
    for (const char byte : word) {
      int32_t id = byte_ids_[static_cast<uint8_t>(byte)];
      const bool is_fused = std::exchange(after_unknown, id == kNone) && spec_.fuse_unknown;
      if (id == kNone) {
        if (!spec_.unknown_id || is_fused) continue;
        id = *spec_.unknown_id;
      }
      const auto at = static_cast<int32_t>(symbols_.size());
      symbols_.push_back({id, at - 1, at + 1});
    }
    if (!symbols_.empty()) symbols_.back().next = kNone;
  }

  // Queues the merge of the symbol at `at` with the next one, if the tokenizer has such a merge.
  void Offer(int32_t at) {
    if (at == kNone || symbols_[at].next == kNone) return;
    const auto rank = ranks_.find(Pack(symbols_[at].id, symbols_[symbols_[at].next].id));
    if (rank == ranks_.end()) return;
    queue_.push_back(Pack(rank->second, at));
    std::ranges::push_heap(queue_, std::greater());
  }

  // Applies `merge` to the symbol at `at` and the next one. It does nothing if another merge has
  // taken either symbol since this one was queued.
  void Apply(const Merge& merge, int32_t at) {
    Symbol& left = symbols_[at];
    if (left.id != merge.left || left.next == kNone) return;
    Symbol& right = symbols_[left.next];
    if (right.id != merge.right) return;
    left.id = merge.result;
    right.id = kNone;
    left.next = right.next;
    if (left.next != kNone) symbols_[left.next].previous = at;
    Offer(left.previous);
    Offer(at);
  }

  const BpeSpec spec_;
  std::array<int32_t, 256> byte_ids_{};
  std::unordered_map<std::string_view, int32_t> whole_words_;
  std::unordered_map<uint64_t, int32_t> ranks_;
  std::vector<RememberedWord> remembered_{kRememberedWords};
  std::vector<Symbol> symbols_;
  // A heap of merges as (rank, position), which gives the lowest rank first, and then the leftmost.
  std::vector<uint64_t> queue_;
  std::vector<int32_t>& ids_;
};

}  // namespace

std::unique_ptr<TokenizerStep> MakeBpeStep(BpeSpec spec, std::vector<int32_t>& ids) {
  return std::make_unique<BpeStep>(std::move(spec), ids);
}

}  // namespace shardkeep::train
