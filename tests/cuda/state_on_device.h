#pragma once

#include <vector>

#include "ckpt/model/state_dict.h"
#include "train/device/device.h"

namespace shardkeep::testing {

// A state again in a device's memory, with the same strides and padding. The uploads are only
// queued, so whatever does not wait for the compute stream finds zeros.
class StateOnDevice {
 public:
  // Names that start with "host" stay where they are.
  StateOnDevice(train::Device& device, const StateDict& host, TensorOptions options = {});
  StateOnDevice(const StateOnDevice&) = delete;
  StateOnDevice& operator=(const StateOnDevice&) = delete;
  ~StateOnDevice();

  // Over the host's memory, padding included.
  void CopyBack();
  void Zero();

  StateDict dict;

 private:
  struct Span {
    std::byte* host;
    train::Matrix bytes;
  };

  train::Device& device_;
  std::vector<Span> spans_;
};

}  // namespace shardkeep::testing
