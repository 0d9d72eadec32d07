#include "train/strategy/fit.h"

#include <algorithm>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"

namespace shardkeep::train {
namespace {

std::string UnlessOne(std::string_view axis, int64_t size) {
  return size > 1 ? fmt::format(",{}={}", axis, size) : "";
}

}  // namespace

int64_t NearestThat(int64_t value, const std::function<bool(int64_t)>& fits) {
  for (int64_t distance = 0;; ++distance) {
    if (value - distance <= 1 || fits(value - distance))
      return std::max<int64_t>(value - distance, 1);
    if (fits(value + distance)) return value + distance;
  }
}

Layout ParseJobLayout(std::string_view text) {
  Layout layout = Trimmed(text).empty() ? Layout() : ParseLayout(text);
  if (AsciiLower(text).find("dp") == std::string::npos) layout.dp = 0;
  return layout;
}

Parallelism FitLayout(const Layout& layout, bool sequence_parallel, int ranks,
                      const Architecture& architecture, std::string_view origin) {
  const auto refuse = [&](const std::string& problem) {
    Fail(ErrorKind::kInvalidArgument, "{}: {}.", origin, problem);
  };
  if (layout.ep > 1) refuse("this model has no experts. Leave ep out");

  const auto require = [&](std::string_view axis, int64_t size,
                           const std::function<std::string(int64_t)>& not_divided) {
    const std::string what = not_divided(size);
    if (what.empty()) return;
    refuse(fmt::format("{0}={1} does not divide {2}. The nearest that fits the model is {0}={3}",
                       axis, size, what,
                       NearestThat(size, [&](int64_t n) { return not_divided(n).empty(); })));
  };
  require("tp", layout.tp, [&](int64_t tp) { return architecture.NotDividedByRanks(tp); });
  require("pp", layout.pp, [&](int64_t pp) { return architecture.NotDividedByParts(pp); });
  require("vpp", layout.vpp, [&](int64_t vpp) {
    const std::string what = architecture.NotDividedByParts(layout.pp * vpp);
    return what.empty() ? what : fmt::format("{} over pp={}", what, layout.pp);
  });

  const int64_t replica = layout.tp * layout.cp * layout.pp;
  const int64_t dp = layout.dp > 0 ? layout.dp : std::max<int64_t>(1, ranks / replica);
  if (replica * dp != ranks) {
    refuse(fmt::format(
        "tp={}{},pp={}{} needs {}{}, but the job has {}. Start it with 'mpirun -n {}', or change "
        "the "
        "layout",
        layout.tp, UnlessOne("cp", layout.cp), layout.pp,
        layout.dp > 0 ? fmt::format(",dp={}", dp) : "", layout.dp > 0 ? "" : "a multiple of ",
        Counted(layout.dp > 0 ? replica * dp : replica, "rank"), ranks, replica * dp));
  }
  // vpp has no effect with one stage, nor sequence parallelism with one tensor-parallel rank, so
  // they are turned off there.
  return {.tp = static_cast<int>(layout.tp),
          .cp = static_cast<int>(layout.cp),
          .pp = static_cast<int>(layout.pp),
          .vpp = layout.pp > 1 ? static_cast<int>(layout.vpp) : 1,
          .dp = static_cast<int>(dp),
          .sequence_parallel = sequence_parallel && layout.tp > 1};
}

std::string DescribeLayout(const Parallelism& sizes) {
  return fmt::format("tp={}{},pp={}{},dp={}{}", sizes.tp, UnlessOne("cp", sizes.cp), sizes.pp,
                     UnlessOne("vpp", sizes.vpp), sizes.dp,
                     sizes.sequence_parallel ? ", sequence-parallel" : "");
}

}  // namespace shardkeep::train
