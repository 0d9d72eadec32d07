#include "ckpt/model/runs.h"

#include <algorithm>
#include <utility>

#include "ckpt/base/fail.h"
#include "ckpt/model/limits.h"

namespace shardkeep {

Runs::Runs(std::vector<Run> runs) : runs_(std::move(runs)) {
  for (const Run& run : runs_) {
    const bool valid = run.count >= 1 && run.count <= kMaxCells + 1 - size() && run.start >= 0 &&
                       run.start <= kMaxElements &&
                       run.step <= kMaxElements / std::max<int64_t>(1, run.count - 1) &&
                       run.step >= -kMaxElements / std::max<int64_t>(1, run.count - 1) &&
                       run.last() >= 0 && run.last() <= kMaxElements;
    if (!valid) {
      Fail(ErrorKind::kCorrupt, "a run of {} values from {} in steps of {} is out of range",
           run.count, run.start, run.step);
    }
    ends_.push_back(size() + run.count);
  }
}

Runs Runs::Of(const std::vector<int64_t>& values) {
  Runs runs;
  for (const int64_t value : values) runs.Append(value);
  return runs;
}

void Runs::Append(int64_t value) {
  if (!runs_.empty()) {
    Run& run = runs_.back();
    if (run.count == 1) run.step = value - run.start;
    if (value == run.last() + run.step) {
      ++run.count;
      ++ends_.back();
      return;
    }
  }
  runs_.push_back({value, 0, 1});
  ends_.push_back(size() + 1);
}

int64_t Runs::operator[](int64_t index) const {
  const size_t at = std::ranges::upper_bound(ends_, index) - ends_.begin();
  const Run& run = runs_[at];
  return run.start + run.step * (index - (ends_[at] - run.count));
}

bool Runs::IsStrictlyAscending() const {
  int64_t previous = -1;
  for (const Run& run : runs_) {
    if (run.start <= previous || (run.count > 1 && run.step <= 0)) return false;
    previous = run.last();
  }
  return true;
}

bool Runs::Contains(int64_t value) const {
  const int64_t index = Floor(value);
  return index >= 0 && (*this)[index] == value;
}

int64_t Runs::Floor(int64_t value) const {
  const size_t after = std::ranges::upper_bound(runs_, value, {}, &Run::start) - runs_.begin();
  if (after == 0) return -1;
  const Run& run = runs_[after - 1];
  const int64_t within = value >= run.last() ? run.count - 1 : (value - run.start) / run.step;
  return ends_[after - 1] - run.count + within;
}

}  // namespace shardkeep
