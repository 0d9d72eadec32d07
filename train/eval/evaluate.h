#pragma once

#include <cstdint>
#include <string>

#include "ckpt/context.h"
#include "ckpt/model/dtype.h"

namespace shardkeep::train {

// As the options of `shardkeep eval`. Exactly one of `batch` and `text` is a path.
struct EvalOptions {
  std::string path;
  std::string config;
  std::string batch;
  std::string text;
  std::string tokenizer;
  int64_t seq_len = 0;
  std::string layout;
  bool sequence_parallel = false;
  DType dtype = DType::kF32;
  std::string device = "auto";
  std::string out;
  bool grads = false;
  // What messages call `seq_len` and `layout`. A front end gives its own names for them.
  std::string seq_len_origin = "seq_len";
  std::string layout_origin = "layout";
};

struct EvalReport {
  double loss = 0;     // NaN if there is no label.
  int64_t labels = 0;  // The tokens that it is the mean over.
  std::string device;
};

// Collective. Runs a model without dropout. Errors in what it is given are the same on all ranks.
EvalReport Evaluate(const EvalOptions& options, const Context& context);

}  // namespace shardkeep::train
