#include "train/data/tokenizer/pattern.h"

#include <pcre2.h>

#include <array>
#include <cstdint>
#include <new>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "train/data/tokenizer/pattern_syntax.h"
#include "train/data/tokenizer/spec.h"

namespace shardkeep::train {
namespace {

template <typename T>
using Owned = std::unique_ptr<T, void (*)(T*)>;

std::string Describe(int code) {
  std::array<PCRE2_UCHAR, 256> message{};
  pcre2_get_error_message(code, message.data(), message.size());
  return reinterpret_cast<const char*>(message.data());
}

}  // namespace

struct Pattern::Compiled {
  Owned<pcre2_code> code{nullptr, pcre2_code_free};
  Owned<pcre2_match_data> data{pcre2_match_data_create(1, nullptr), pcre2_match_data_free};
  Owned<pcre2_match_context> limits{pcre2_match_context_create(nullptr), pcre2_match_context_free};
};

Pattern::Pattern(std::string_view source, const std::string& origin)
    : compiled_(std::make_unique<Compiled>()) {
  if (!compiled_->data || !compiled_->limits) throw std::bad_alloc();
  const std::string translated = TranslatePattern(source, origin);
  int error = 0;
  PCRE2_SIZE offset = 0;
  compiled_->code.reset(pcre2_compile(reinterpret_cast<PCRE2_SPTR>(translated.data()),
                                      translated.size(), PCRE2_UTF, &error, &offset, nullptr));
  if (!compiled_->code) {
    RefuseTokenizer(origin, fmt::format("the pattern {} ({})", Quoted(source), Describe(error)));
  }
  uint32_t matches_empty = 0;
  pcre2_pattern_info(compiled_->code.get(), PCRE2_INFO_MATCHEMPTY, &matches_empty);
  if (matches_empty != 0) {
    RefuseTokenizer(origin,
                    fmt::format("the pattern {}, which matches empty text", Quoted(source)));
  }
  // If this compilation fails, as it does without executable memory, PCRE2's interpreter finds the
  // same matches.
  pcre2_jit_compile(compiled_->code.get(), PCRE2_JIT_COMPLETE | PCRE2_JIT_PARTIAL_HARD);
  // The default limit is too low for backtracking out of a long sequence of spaces.
  pcre2_set_match_limit(compiled_->limits.get(), 1'000'000'000);
}

Pattern::~Pattern() = default;

Pattern::Match Pattern::Find(std::string_view text, size_t from, bool more_may_follow) {
  const int result =
      pcre2_match(compiled_->code.get(), reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(),
                  from, PCRE2_NO_UTF_CHECK | (more_may_follow ? PCRE2_PARTIAL_HARD : 0),
                  compiled_->data.get(), compiled_->limits.get());
  if (result == PCRE2_ERROR_NOMATCH) return {text.size(), text.size(), false};
  if (result < 0 && result != PCRE2_ERROR_PARTIAL) {
    Fail(ErrorKind::kUnsupported, "the tokenizer's pattern fails on this text ({})",
         Describe(result));
  }
  const PCRE2_SIZE* bounds = pcre2_get_ovector_pointer(compiled_->data.get());
  return {bounds[0], bounds[1], result >= 0};
}

}  // namespace shardkeep::train
