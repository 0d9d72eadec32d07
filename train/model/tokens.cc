#include "train/model/tokens.h"

#include <algorithm>
#include <bit>
#include <limits>
#include <utility>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "train/data/proteins.h"
#include "train/data/zig_zag.h"

namespace shardkeep::train {
namespace {

int64_t LongestBetween(const std::vector<int32_t>& offsets) {
  int64_t longest = 0;
  for (size_t i = 1; i < offsets.size(); ++i)
    longest = std::max<int64_t>(longest, offsets[i] - offsets[i - 1]);
  return longest;
}

}  // namespace

TokenUploader::TokenUploader(const TransformerSpec& spec, const Topology& topology, Memory& memory)
    : spec_(spec),
      memory_(memory),
      cp_(topology.sizes().cp),
      row_unit_(topology.sizes().sequence_parallel ? topology.sizes().tp : 1) {}

// Returns the number of tokens in `pack`, rounded up to one of a few sizes. The libraries choose or
// generate code for each shape of a product, so there should be few shapes.
int64_t TokenUploader::RowsFor(const TokenPack& pack) const {
  constexpr int64_t kShapes = 32;
  const int64_t tokens = std::ssize(pack.ids);
  const auto step =
      static_cast<int64_t>(std::bit_floor<uint64_t>(std::max<int64_t>(pack.capacity / kShapes, 1)));
  const int64_t rounded = RoundUp(tokens, step);
  return RoundUp(tokens <= pack.capacity ? std::min(rounded, pack.capacity) : rounded, row_unit_);
}

void TokenUploader::ReserveFor(const TokenPack& pack) {
  const int64_t rows = RowsFor(pack);
  if (std::max(rows, pack.capacity) <= capacity_) return;
  if (rows * cp_ > std::numeric_limits<int32_t>::max()) {
    Fail(ErrorKind::kInvalidArgument, "a micro-batch has {}. Make it smaller.",
         Counted(rows * cp_, "token"));
  }
  // Context parallelism's padding may take a pack past the budget, and a later pack by even more,
  // so some spare capacity is added.
  const bool is_past_budget = cp_ > 1 && std::ssize(pack.ids) > pack.capacity;
  capacity_ = RoundUp(std::max(pack.capacity, is_past_budget ? rows + rows / 16 : rows), row_unit_);
  memory_.FreeSpare();
}

std::vector<float> TokenUploader::EmbeddingScales(const TokenPack& pack) const {
  constexpr float kMaskedInTraining = 0.15F * 0.8F;  // transformers has this value fixed too.
  std::vector<float> scales;
  for (int64_t i = 0; i < pack.sequences(); ++i) {
    const float scale =
        spec_.token_dropout ? (1 - kMaskedInTraining) / (1 - pack.masked_shares[i]) : 1;
    for (int64_t row = pack.cu_seqlens_padded[i] / cp_; row < pack.cu_seqlens_padded[i + 1] / cp_;
         ++row) {
      const int64_t key = pack.cu_seqlens[i] + pack.positions[row];
      const bool is_seen =
          key < pack.cu_seqlens[i + 1] && (pack.mask.empty() || pack.mask[key] != 0);
      scales.push_back(is_seen && !(spec_.token_dropout && pack.ids[row] == kMaskedResidue) ? scale
                                                                                            : 0);
    }
  }
  return scales;
}

void TokenUploader::UploadKeyOrder(const TokenPack& pack, Tokens& tokens) const {
  std::vector<int32_t> token_of_key(pack.cu_seqlens.back());
  std::vector<int32_t> key_of_token(cp_ * tokens.extent.rows, -1);
  for (int rank = 0; rank < cp_; ++rank) {
    auto token = static_cast<int32_t>(rank * tokens.extent.rows);
    for (int64_t i = 0; i < pack.sequences(); ++i) {
      const int64_t length = pack.cu_seqlens[i + 1] - pack.cu_seqlens[i];
      for (const Range slice : ZigZag(cp_).SlicesOf(length, rank)) {
        for (int64_t position = slice.begin; position < slice.end; ++position, ++token) {
          if (position >= length) continue;
          key_of_token[token] = pack.cu_seqlens[i] + static_cast<int32_t>(position);
          token_of_key[key_of_token[token]] = token;
        }
      }
    }
  }
  tokens.token_of_key = memory_.UploadVarying(DType::kI32, token_of_key, cp_ * capacity_);
  tokens.key_of_token = memory_.UploadVarying(DType::kI32, key_of_token, cp_ * capacity_);
}

Tokens TokenUploader::Upload(const TokenPack& pack, int64_t first_sample) const {
  const int64_t rows = RowsFor(pack);
  const auto per_token = [&](std::vector<int32_t> values, int32_t filler) {
    values.resize(rows, filler);
    return memory_.UploadVarying(DType::kI32, values, capacity_);
  };
  std::vector<int32_t> samples;
  std::vector<int32_t> offsets = {0};
  for (int64_t i = 0; i < pack.sequences(); ++i) {
    offsets.push_back(pack.cu_seqlens_padded[i + 1] / cp_);
    samples.resize(offsets.back(), static_cast<int32_t>(first_sample + i));
  }
  offsets.push_back(static_cast<int32_t>(rows));
  // On one rank, the filler sequence attends to itself. The keys that several ranks exchange leave
  // it out.
  std::vector<int32_t> key_offsets = pack.cu_seqlens;
  key_offsets.push_back(cp_ > 1 ? key_offsets.back() : offsets.back());
  // No sequence but the filler is empty, which bounds the number of offsets.
  const int64_t most_offsets = capacity_ + 2;

  Tokens tokens{.extent = {rows, capacity_},
                .ids = per_token(pack.ids, spec_.task.pad_id),
                .labels = per_token(pack.labels, kNoLabel),
                .positions = per_token(pack.positions, 0),
                .samples = per_token(std::move(samples), 0),
                .offsets = memory_.UploadVarying(DType::kI32, offsets, most_offsets),
                .max_length = LongestBetween(offsets),
                .key_offsets = memory_.UploadVarying(DType::kI32, key_offsets, most_offsets),
                .max_keys = LongestBetween(key_offsets)};
  if (spec_.task.kind == Task::Kind::kMaskedResidues) {
    std::vector<float> scales = EmbeddingScales(pack);
    scales.resize(rows);
    tokens.scales = memory_.UploadVarying(DType::kF32, scales, capacity_);
  }
  if (!pack.mask.empty()) {
    std::vector<int32_t> mask = pack.mask;
    mask.resize(key_offsets.back(), 1);
    tokens.key_mask = memory_.UploadVarying(DType::kI32, mask, cp_ * capacity_);
  }
  if (cp_ > 1) UploadKeyOrder(pack, tokens);
  return tokens;
}

}  // namespace shardkeep::train
