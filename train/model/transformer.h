// The Architecture that all model families share, which a TransformerSpec configures.
#pragma once

#include <memory>

#include "train/model/spec.h"
#include "train/strategy/model.h"

namespace shardkeep::train {

std::unique_ptr<Architecture> MakeTransformer(TransformerSpec spec);

}  // namespace shardkeep::train
