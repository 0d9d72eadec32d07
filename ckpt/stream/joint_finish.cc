#include "ckpt/stream/joint_finish.h"

#include "ckpt/model/integrity.h"

namespace shardkeep {

void FinishReadsTogether(const Source& source, const ReadOptions& options, const Group& group) {
  const std::shared_ptr<const Integrity>& integrity = source.contents().integrity;
  if (integrity && group.size() > 1) integrity->CheckReadsTogether(options, group);
  group.OnAll([&] { source.FinishReads(options); });
}

}  // namespace shardkeep
