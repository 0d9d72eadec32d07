#pragma once

#include <memory>

#include "train/model/decoder_spec.h"
#include "train/strategy/model.h"

namespace shardkeep::train {

// A model that predicts the next token.
std::unique_ptr<Architecture> MakeDecoder(DecoderSpec spec);

}  // namespace shardkeep::train
