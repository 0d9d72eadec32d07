#include "ckpt/dist/agent_store.h"

#include <utility>

#include "ckpt/dist/deadline.h"

namespace shardkeep {
namespace {

// The numbers come from torch/csrc/distributed/c10d/TCPStoreBackend.hpp.
constexpr uint32_t kValidationMagic = 0x3C85F7CE;
enum class Query : uint8_t { kValidate = 0, kSet = 1, kCompareSet = 2, kWait = 6, kDeleteKey = 8 };

std::string Request(Query query, std::initializer_list<std::string_view> arguments) {
  std::string request;
  AppendScalar(request, query);
  for (const std::string_view argument : arguments) AppendString(request, argument);
  return request;
}

}  // namespace

AgentStore::AgentStore(Socket socket, const Deadline& deadline)
    : socket_(std::move(socket)), deadline_(deadline) {
  std::string request = Request(Query::kValidate, {});
  AppendScalar(request, kValidationMagic);
  socket_.Write(request, deadline_);
}

void AgentStore::Set(std::string_view key, std::string_view value) const {
  socket_.Write(Request(Query::kSet, {key, value}), deadline_);
}

void AgentStore::Delete(std::string_view key) const {
  socket_.Write(Request(Query::kDeleteKey, {key}), deadline_);
  socket_.ReadScalar<int64_t>(deadline_);
}

std::string AgentStore::Await(std::string_view key) const {
  std::string wait = Request(Query::kWait, {});
  AppendScalar<uint64_t>(wait, 1);
  AppendString(wait, key);
  socket_.Write(wait, deadline_);
  socket_.ReadScalar<uint8_t>(deadline_);

  // The store treats a plain read of an absent key as a fault. A compare-and-set that cannot match
  // returns the value, or the expected value if the key is absent.
  constexpr std::string_view kAbsent = "absent";
  socket_.Write(Request(Query::kCompareSet, {key, kAbsent, kAbsent}), deadline_);
  const std::string value = socket_.ReadString(deadline_);
  return value == kAbsent ? "" : value;
}

}  // namespace shardkeep
