#include "python/bindings/state_record.h"

#include <span>
#include <utility>

namespace shardkeep::python {

uint64_t StateRecord::Restart() {
  layout_count_ = call_count_ = names_size_ = 0;
  trace_.Restart();
  claims_.Clear();
  return ++number_;
}

uint32_t StateRecord::AddLayout(Layout layout) {
  if (layout_count_ == layouts_.size() || layouts_[layout_count_] != layout) {
    Finish();
    layouts_.push_back(std::move(layout));
  }
  return layout_count_++;
}

void StateRecord::AddTensor(std::string_view name, uint32_t layout, std::byte* data,
                            Options options) {
  const Call call{Call::Kind::kTensor, options, layout, name.size(), 0, data};
  if (!Repeats(call, name, {})) Append(call, name, {}, {});
}

void StateRecord::AddAlias(std::string_view name, std::string_view target) {
  const Call call{Call::Kind::kAlias, {}, 0, name.size(), target.size()};
  if (!Repeats(call, name, target)) Append(call, name, target, {});
}

void StateRecord::SetObject(std::string_view name, Value value, Options options) {
  const Call call{Call::Kind::kObject, options, 0, name.size()};
  if (Repeats(call, name, {})) {
    Apply(call, name, {}, std::move(value), dict_);
  } else {
    Append(call, name, {}, std::move(value));
  }
}

void StateRecord::Finish() {
  if (call_count_ < calls_.size()) {
    StateDict again;
    std::string_view names = names_;
    for (const Call& call : std::span(calls_).first(call_count_)) {
      const std::string_view name = names.substr(0, call.name_size);
      Value value = call.kind == Call::Kind::kObject ? dict_.object(std::string(name)) : Value();
      Apply(call, name, names.substr(call.name_size, call.target_size), std::move(value), again);
      names.remove_prefix(call.name_size + call.target_size);
    }
    dict_ = std::move(again);
    calls_.resize(call_count_);
    names_.resize(names_size_);
  }
  layouts_.resize(layout_count_);
}

void StateRecord::DropValues(uint64_t number) {
  if (number != number_) return;
  std::vector<std::string> names;
  for (const auto& [name, object] : dict_.objects()) names.push_back(name);
  for (const std::string& name : names) dict_.SetObject(name);
}

std::shared_ptr<TorchMemory> StateRecord::OpenDevice(nb::handle tensors) {
  if (device_) {
    device_->Restart(tensors);
  } else {
    device_ = std::make_shared<TorchMemory>(tensors);
  }
  return device_;
}

bool StateRecord::Repeats(const Call& call, std::string_view name, std::string_view target) {
  if (call_count_ == calls_.size() || calls_[call_count_] != call) return false;
  const std::string_view names = std::string_view(names_).substr(names_size_);
  if (!names.starts_with(name) || !names.substr(name.size()).starts_with(target)) return false;
  ++call_count_;
  names_size_ += name.size() + target.size();
  return true;
}

void StateRecord::Append(const Call& call, std::string_view name, std::string_view target,
                         Value value) {
  Finish();
  Apply(call, name, target, std::move(value), dict_);
  calls_.push_back(call);
  names_.append(name).append(target);
  call_count_ = calls_.size();
  names_size_ = names_.size();
}

void StateRecord::Apply(const Call& call, std::string_view name, std::string_view target,
                        Value value, StateDict& dict) {
  const std::string own(name);
  const Replicas replicas = call.options.take_first ? Replicas::kTakeFirst : Replicas::kKeepAll;
  if (call.kind == Call::Kind::kAlias) {
    dict.AddAlias(own, std::string(target));
  } else if (call.kind == Call::Kind::kObject && call.options.per_rank) {
    dict.SetPerRankObject(own, std::move(value));
  } else if (call.kind == Call::Kind::kObject) {
    dict.SetObject(own, std::move(value), replicas);
  } else {
    ++added_count_;
    const Layout& layout = layouts_[call.layout];
    std::vector<Piece> pieces;
    pieces.reserve(layout.parts.size());
    for (const Layout::Part& part : layout.parts) {
      pieces.push_back({part.box, call.data + part.offset_bytes, part.strides});
    }
    dict.AddPieces(own, layout.dtype, layout.shape, std::move(pieces),
                   {.replicas = replicas,
                    .per_rank = call.options.per_rank,
                    .is_snapshot = call.options.is_snapshot,
                    .device = layout.is_on_device ? device_ : nullptr});
  }
}

}  // namespace shardkeep::python
