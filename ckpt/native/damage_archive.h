// Lets a verification send the damage that it has found to other ranks.
#pragma once

#include "ckpt/base/archive.h"
#include "ckpt/verify.h"

namespace shardkeep {

template <typename Archive>
void serialize(Archive& archive, Damage& damage) {
  archive(damage.file, damage.name, damage.message);
}

}  // namespace shardkeep
