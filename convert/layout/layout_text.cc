#include <map>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "convert/convert.h"

namespace shardkeep {

Layout ParseLayout(std::string_view text) {
  constexpr int64_t kMaxRanks = int64_t{1} << 20;
  const auto refuse = [&](const std::string& problem) {
    Fail(
        ErrorKind::kInvalidArgument,
        "the layout {} {}. Write it like tp=2,pp=2,dp=4, with the axes tp, pp, vpp, ep, dp and cp.",
        Quoted(text), problem);
  };
  Layout layout;
  const std::map<std::string, int64_t*> axes = {{"tp", &layout.tp},   {"pp", &layout.pp},
                                                {"vpp", &layout.vpp}, {"ep", &layout.ep},
                                                {"dp", &layout.dp},   {"cp", &layout.cp}};
  std::map<std::string, int64_t*> unused = axes;
  int64_t room = kMaxRanks;
  std::string_view rest = text;
  do {
    const std::string_view item = rest.substr(0, rest.find(','));
    rest.remove_prefix(std::min(rest.size(), item.size() + 1));
    const size_t equals = item.find('=');
    if (equals == std::string_view::npos) refuse("has no '=' in " + Quoted(item));
    const std::string axis = AsciiLower(Trimmed(item.substr(0, equals)));
    const int64_t degree = ParseDecimal(Trimmed(item.substr(equals + 1))).value_or(0);
    if (!axes.contains(axis)) refuse("has the unknown axis " + Quoted(axis));
    if (unused.erase(axis) == 0) refuse(fmt::format("gives {} twice", axis));
    if (degree < 1) refuse(fmt::format("needs a positive whole number for {}", axis));
    if (degree > room) refuse(fmt::format("has more than {}", Counted(kMaxRanks, "rank")));
    room /= degree;
    *axes.at(axis) = degree;
  } while (!Trimmed(rest).empty());
  return layout;
}

}  // namespace shardkeep
