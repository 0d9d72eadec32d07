#include "ckpt/native/format/step_metric.h"

#include <charconv>
#include <cmath>

#include <fmt/core.h>

namespace shardkeep {
namespace {

constexpr const char* kMetricExtension = "metric";

}  // namespace

void StoreMetric(double metric, Attributes& extensions) {
  extensions[kMetricExtension] = std::isnan(metric) ? "nan" : fmt::format("{}", metric);
}

std::optional<double> StoredMetric(const Attributes& extensions) {
  const auto found = extensions.find(kMetricExtension);
  if (found == extensions.end()) return std::nullopt;
  const std::string& text = found->second;
  double metric = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), metric);
  if (error != std::errc() || end != text.data() + text.size()) return std::nullopt;
  return metric;
}

}  // namespace shardkeep
