// Runs the trainer on very small models for tests, with threads as ranks.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "tests/support/files.h"
#include "train/loop/trainer.h"

namespace shardkeep::train {

// These return the text of a config.json, with dropout everywhere. Fresh weights are large enough
// for attention and the nonlinearities to matter.
std::string TinyGpt2(int heads, int layers, bool tied = true);
std::string TinyLlama(int heads, int kv_heads, int layers, bool tied = false);
// Returns the config.json of the first T5, or of v1.1 with its gated network and its own head.
std::string TinyT5(int heads, int encoder_layers, int decoder_layers, bool is_v1_1 = false);
std::string TinyEsm(int heads, int layers);

class TinyRun {
 public:
  using Changes = std::vector<std::string>;

  // Prepares runs of `model`, the text of a config.json. The data is random ids, or for ESM-2
  // proteins of 1 to 30 residues.
  explicit TinyRun(const std::string& model, uint32_t tokens = 24 * 50);

  std::string Path(const std::string& name) const { return directory_ / name; }

  // Makes a Trainer on each of `ranks` ranks, in the run directory `name`, and calls `body` with
  // it.
  void With(int ranks, const std::string& name, Changes changes,
            const std::function<void(Trainer&, const Context&)>& body) const;

  // Trains in the run directory `name`, and returns the metrics of the steps that this job takes.
  std::vector<StepMetrics> Train(int ranks, const std::string& name, Changes changes = {}) const;

  const std::vector<std::string>& notes() const { return notes_; }

 private:
  testing::TempDir directory_;
  std::string data_;
  mutable std::vector<std::string> notes_;
};

inline TinyRun::Changes operator+(TinyRun::Changes a, const TinyRun::Changes& b) {
  a.insert(a.end(), b.begin(), b.end());
  return a;
}

// Returns the names of the entries that differ between the checkpoints or runs at `a` and `b`.
std::vector<std::string> Differences(const std::string& a, const std::string& b);

// Expects each of `steps` to match the same step of `curve` within `tolerance`. `steps` may start
// anywhere in `curve`.
void ExpectOnCurve(const std::vector<StepMetrics>& steps, const std::vector<StepMetrics>& curve,
                   double tolerance);

}  // namespace shardkeep::train
