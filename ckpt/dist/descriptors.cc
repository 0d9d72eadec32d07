#include "ckpt/dist/descriptors.h"

#include <fcntl.h>
#include <sys/resource.h>

#include <algorithm>
#include <climits>

#include "ckpt/base/fail.h"

namespace shardkeep {
namespace {

// Returns whether `count` descriptors below `limit` are unused. This opens none. The lowest are
// given out first, so it seldom has to look at more than `count`.
bool HasUnusedDescriptors(int count, rlim_t limit) {
  for (auto fd = static_cast<int>(std::min<rlim_t>(limit, INT_MAX)); count > 0 && fd > 0;) {
    if (fcntl(--fd, F_GETFD) < 0) --count;
  }
  return count <= 0;
}

}  // namespace

void RequireDescriptors(int count) {
  constexpr rlim_t kForOtherFiles = 1024;
  rlimit limit = {};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0 || HasUnusedDescriptors(count, limit.rlim_cur)) return;
  const rlim_t wanted = limit.rlim_cur + count + kForOtherFiles;
  const rlimit raised{.rlim_cur = std::min(wanted, limit.rlim_max), .rlim_max = limit.rlim_max};
  if (setrlimit(RLIMIT_NOFILE, &raised) == 0) limit = raised;
  if (HasUnusedDescriptors(count, limit.rlim_cur)) return;
  Fail(ErrorKind::kIo,
       "the limit of {} open files leaves too few for the connections to other ranks. Raise it "
       "before the job starts, as with 'ulimit -n {}'.",
       limit.rlim_cur, wanted);
}

}  // namespace shardkeep
