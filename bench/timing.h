// Helpers that time an action and summarize the times.
#pragma once

#include <algorithm>
#include <chrono>
#include <functional>
#include <vector>

namespace shardkeep::bench {

using Action = std::function<void()>;

inline double SecondsOf(const Action& action) {
  const auto start = std::chrono::steady_clock::now();
  action();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

inline double Median(std::vector<double> values) {
  std::ranges::sort(values);
  return (values[values.size() / 2] + values[(values.size() - 1) / 2]) / 2;
}

}  // namespace shardkeep::bench
