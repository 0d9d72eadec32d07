#include <bit>

#include "convert/containers/pickle/pickle.h"

namespace shardkeep {

using enum PyNode::Kind;

PyNode::Kind PyNode::kind() const { return pickle_->nodes_[id_].kind; }

int64_t PyNode::integer() const { return Is(kInt) || Is(kBool) ? pickle_->nodes_[id_].value : 0; }

double PyNode::real() const {
  return Is(kFloat) ? std::bit_cast<double>(pickle_->nodes_[id_].value) : 0;
}

std::string_view PyNode::text() const {
  const Pickle::Node& node = pickle_->nodes_[id_];
  if (node.kind == kGlobal) return pickle_->names_[node.value];
  if (!Is(kString) && !Is(kBytes) && !Is(kByteArray) && !Is(kLong)) return {};
  if (node.value < 0) return pickle_->names_[~node.value];
  return std::string_view(pickle_->bytes_).substr(node.value, node.size);
}

size_t PyNode::size() const {
  const Pickle::Node& node = pickle_->nodes_[id_];
  if (Is(kList) || Is(kDict) || Is(kSet)) return pickle_->growing_[node.value].size();
  return Is(kTuple) || Is(kFrozenSet) || Is(kPersistentId) ? node.size : 0;
}

PyNode PyNode::operator[](size_t index) const {
  if (index >= size()) return {*pickle_, 0};
  const int64_t place = pickle_->nodes_[id_].value;
  const bool grows = Is(kList) || Is(kDict) || Is(kSet);
  return {*pickle_, grows ? pickle_->growing_[place][index] : pickle_->fixed_[place + index]};
}

PyNode PyNode::Part(size_t index) const {
  return {*pickle_, IsObject() ? pickle_->fixed_[pickle_->nodes_[id_].value + index] : 0};
}

PyNode PyNode::Field(std::string_view name) const {
  const PyNode dict = IsObject() ? state() : *this;
  // The search runs backwards, because a key that is set twice has its last value.
  for (size_t i = dict.Is(kDict) ? dict.size() : 0; i > 0; i -= 2) {
    if (dict[i - 2].Is(kString) && dict[i - 2].text() == name) return dict[i - 1];
  }
  return {*pickle_, 0};
}

}  // namespace shardkeep
