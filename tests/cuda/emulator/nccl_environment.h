// How the stand-in for NCCL reads its settings, following the source of NCCL 2.28.9.
#pragma once

namespace shardkeep::emulator {

struct NcclEnvironment {
  bool is_blocking = true;
  bool orders_launches = false;
  bool sums_in_switch = false;
};

// Returns the settings of a communicator that starts now. The caller must hold the lock of
// LockMachine.
NcclEnvironment ReadNcclEnvironment();

}  // namespace shardkeep::emulator
