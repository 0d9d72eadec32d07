#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "ckpt/device/device_memory.h"
#include "ckpt/device/device_piece.h"
#include "ckpt/device/snapshot.h"

namespace shardkeep {

// The DigestTerms of pieces in device memory, which the device computes while the caller goes on.
class DeviceTerms {
 public:
  // Passes over a piece on the host.
  void Add(const TensorInfo& tensor, const TypedPiece& typed) {
    if (typed.device == nullptr) return;
    device_ = typed.device;
    places_[typed.piece] = boxes_.size();
    boxes_.push_back(DeviceDigestOf(tensor, *typed.piece));
  }

  void Start() {
    terms_.resize(boxes_.size());
    if (device_ != nullptr) work_ = device_->StartDigests(boxes_, terms_);
  }

  void Wait() {
    if (work_) work_->Wait();
  }

  // After Wait. None for a piece that has never been on a device.
  std::optional<uint64_t> Of(const TypedPiece& typed) const {
    return typed.device != nullptr ? terms_[places_.at(typed.piece)] : typed.device_term;
  }

 private:
  DeviceMemory* device_ = nullptr;
  std::vector<DeviceDigest> boxes_;
  std::map<const Piece*, size_t> places_;
  std::vector<uint64_t> terms_;
  std::unique_ptr<DeviceMemory::Work> work_;
};

}  // namespace shardkeep
