// Copies a test's StateDict to a device, to test saves and loads of device memory.
#pragma once

#include <vector>

#include "ckpt/model/state_dict.h"
#include "train/device/device.h"

namespace shardkeep::testing {

// A copy of a state in a device's memory, with the same strides and padding. The uploads are only
// queued, so code that does not wait for the compute stream finds zeros.
class StateOnDevice {
 public:
  // Copies the tensors of `host` to `device`. Those whose names start with "host" stay on the host.
  StateOnDevice(train::Device& device, const StateDict& host, TensorOptions options = {});
  StateOnDevice(const StateOnDevice&) = delete;
  StateOnDevice& operator=(const StateOnDevice&) = delete;
  ~StateOnDevice();

  // Overwrites the host's memory with the device's, including the padding.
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
