// Checksums pieces that are in device memory.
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

// Has the device compute the checksums of pieces while the caller continues. They are DigestTerms
// or fingerprints, as DeviceMemory::has_digest_terms says. Call Add for each piece, and then Start,
// Wait and Of.
class DeviceTerms {
 public:
  // Adds `typed`, a piece of `tensor`. It does nothing for a piece on the host.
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

  // Returns the checksum of `typed`, or nothing if no device has computed one. Call it after Wait.
  std::optional<uint64_t> Of(const TypedPiece& typed) const {
    const auto place = places_.find(typed.piece);
    return place != places_.end() ? terms_[place->second] : typed.device_term;
  }

 private:
  DeviceMemory* device_ = nullptr;
  std::vector<DeviceDigest> boxes_;
  std::map<const Piece*, size_t> places_;
  std::vector<uint64_t> terms_;
  std::unique_ptr<DeviceMemory::Work> work_;
};

}  // namespace shardkeep
