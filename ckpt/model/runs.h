// A compact list of integers, for the bounds and owners of cells.
#pragma once

#include <cstdint>
#include <vector>

namespace shardkeep {

// A sequence of integers stored as arithmetic progressions. Split points and the owners of pieces
// are nearly always regular, so 16,384 of them take a few dozen bytes.
class Runs {
 public:
  struct Run {
    int64_t start = 0;
    int64_t step = 0;
    int64_t count = 0;

    int64_t last() const { return start + step * (count - 1); }
    friend auto operator<=>(const Run&, const Run&) = default;
  };

  Runs() = default;

  // Builds the sequence from stored `runs`. Throws Error (kCorrupt) unless the values lie in [0,
  // kMaxElements] and number at most kMaxCells + 1.
  explicit Runs(std::vector<Run> runs);

  static Runs Of(const std::vector<int64_t>& values);

  void Append(int64_t value);

  int64_t size() const { return ends_.empty() ? 0 : ends_.back(); }
  int64_t operator[](int64_t index) const;
  const std::vector<Run>& runs() const { return runs_; }

  bool IsStrictlyAscending() const;

  // Returns the index of the last value that is at most `value`, or -1 if there is none. The
  // sequence must be ascending.
  int64_t Floor(int64_t value) const;

  // Returns whether the sequence has `value`. It must be ascending.
  bool Contains(int64_t value) const;

  friend auto operator<=>(const Runs&, const Runs&) = default;

 private:
  std::vector<Run> runs_;
  std::vector<int64_t> ends_;  // The number of values up to and including each run.
};

}  // namespace shardkeep
