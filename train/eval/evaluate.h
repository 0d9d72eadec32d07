// Computes a model's loss, logits and gradients on a batch or a text, as `shardkeep eval` does.
#pragma once

#include <cstdint>
#include <string>

#include "ckpt/context.h"
#include "ckpt/model/dtype.h"

namespace shardkeep::train {

// The options of `shardkeep eval`, under the same names. Exactly one of `batch` and `text` must be
// set.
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
  double loss = 0;     // The mean loss, or NaN if no token has a label.
  int64_t labels = 0;  // The number of labelled tokens, which the loss is the mean over.
  std::string device;
};

// Runs the model at `options.path` without dropout, writes the results to `options.out` if that is
// set, and returns the loss. All ranks must call this together. A mistake in the options or the
// files throws the same Error on all ranks.
EvalReport Evaluate(const EvalOptions& options, const Context& context);

}  // namespace shardkeep::train
