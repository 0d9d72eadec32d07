#pragma once

#include <string>

#include "ckpt/context.h"
#include "ckpt/model/source.h"
#include "ckpt/verify_options.h"

namespace shardkeep {

// Collective: the ranks share the reading, and all get the whole report. Reads from the disk, not
// the page cache. Damage is reported; other failures, such as a lack of permission, are thrown.
VerifyReport Verify(const Source& source, const Context& context = {},
                    const VerifyOptions& options = {});

// The same for the native checkpoint at `path`, or the newest finished step of a run. A damaged
// manifest is reported too.
VerifyReport Verify(const std::string& path, const Context& context = {},
                    const VerifyOptions& options = {});

}  // namespace shardkeep
