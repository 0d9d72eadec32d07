// Runs a job of several ranks as threads of the test's process.
#pragma once

#include <functional>
#include <optional>
#include <string>

#include "ckpt/base/error.h"
#include "ckpt/context.h"

namespace shardkeep::testing {

using RankBody = std::function<void(const Context& context, int rank)>;

// Runs `body` on `count` threads that form a job. Returns the Error that all of them threw, if any.
// Throws std::logic_error if they did not all end alike, or one was left waiting for the others.
std::optional<Error> TryRanks(int count, const RankBody& body, const Context& base = {});

// Runs `body` as TryRanks does, but throws the ranks' Error.
void RunRanks(int count, const RankBody& body, const Context& base = {});

// These return the Error that the ranks, or `body`, must throw.
Error RanksError(int count, const RankBody& body, const Context& base = {});
Error ErrorOf(const std::function<void()>& body);

}  // namespace shardkeep::testing
