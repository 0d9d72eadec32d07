// Splits dotted names into their words, and knows the words that training code commonly uses.
#pragma once

#include <algorithm>
#include <cstddef>
#include <initializer_list>
#include <string_view>
#include <vector>

#include "ckpt/base/text.h"
#include "convert/containers/tensor_names.h"

namespace shardkeep {

inline bool IsAmong(std::string_view word, std::initializer_list<std::string_view> words) {
  return std::ranges::find(words, word) != words.end();
}

// The components of a dotted name, such as "layers", "0" and "weight". The name is borrowed.
class Words {
 public:
  explicit Words(std::string_view name) : name_(name), words_(NameComponents(name)) {}

  size_t size() const { return words_.size(); }
  std::string_view operator[](size_t index) const { return words_[index]; }
  std::string_view back() const { return words_.back(); }

  // These return the index of the first word that fits, or else size().
  size_t Find(std::string_view word) const {
    return std::ranges::find(words_, word) - words_.begin();
  }
  size_t Find(bool (*fits)(std::string_view)) const {
    return std::ranges::find_if(words_, fits) - words_.begin();
  }

  size_t FindNumber() const {
    return Find([](std::string_view word) { return ParseDecimal(word).has_value(); });
  }
  bool HasNumber() const { return FindNumber() < size(); }

  // Returns the words before `index` with the dot that follows them, as a prefix.
  std::string_view Before(size_t index) const { return name_.substr(0, Start(index)); }
  std::string_view From(size_t index) const { return name_.substr(Start(index)); }
  // Returns the words from `begin` up to but not including `end`, which must be greater than
  // `begin` and less than size().
  std::string_view Between(size_t begin, size_t end) const {
    return name_.substr(Start(begin), Start(end) - Start(begin) - 1);
  }

 private:
  size_t Start(size_t index) const {
    return index < size() ? words_[index].data() - name_.data() : name_.size();
  }

  std::string_view name_;
  std::vector<std::string_view> words_;
};

// Returns whether training code commonly keeps its model under this key.
inline bool IsModelWord(std::string_view word) {
  return IsAmong(word, {"model", "module", "state_dict", "model_state_dict"});
}

inline bool IsMasterWord(std::string_view word) {
  return IsAmong(word, {"master", "param", "fp32_param", "master_param"});
}

inline bool IsRemainderWord(std::string_view word) {
  return IsAmong(word, {"remainder", "param_remainders"});
}

// Returns `name` without the leading words for which IsModelWord is true, such as "module.".
inline std::string_view WithoutUsualWrappers(std::string_view name) {
  for (size_t dot = name.find('.'); dot != name.npos && IsModelWord(name.substr(0, dot));
       dot = name.find('.')) {
    name.remove_prefix(dot + 1);
  }
  return name;
}

}  // namespace shardkeep
