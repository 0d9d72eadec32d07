#include "train/loop/event_records.h"

#include <array>
#include <bit>
#include <chrono>

#include <isa-l/crc.h>

namespace shardkeep::train {
namespace {

static_assert(std::endian::native == std::endian::little);

// These keys are a field's number and wire type in TensorBoard's event.proto and summary.proto.
constexpr char kEventWallTime = 1 << 3 | 1;
constexpr char kEventStep = 2 << 3 | 0;
constexpr char kEventFileVersion = 3 << 3 | 2;
constexpr char kEventSummary = 5 << 3 | 2;
constexpr char kEventSessionLog = 7 << 3 | 2;
constexpr char kSessionLogStatus = 1 << 3 | 0;
constexpr char kSummaryValue = 1 << 3 | 2;
constexpr char kValueTag = 1 << 3 | 2;
constexpr char kValueSimple = 2 << 3 | 5;
constexpr char kStatusStart = 1;

// The offset of the step within an event. Each of our events begins with the time and the step.
constexpr size_t kStepOffset = 1 + sizeof(double) + 1;
constexpr uint64_t kMostEventBytes = 1 << 16;

template <typename T>
std::string BytesOf(T value) {
  const auto bytes = std::bit_cast<std::array<char, sizeof(T)>>(value);
  return {bytes.begin(), bytes.end()};
}

std::string Varint(uint64_t value) {
  std::string bytes;
  for (; value >= 0x80; value >>= 7) bytes += static_cast<char>(value | 0x80);
  return bytes + static_cast<char>(value);
}

uint64_t VarintAtStartOf(std::string_view bytes) {
  uint64_t value = 0;
  for (size_t i = 0; i < bytes.size() && 7 * i < 64; ++i) {
    const auto byte = static_cast<uint8_t>(bytes[i]);
    value |= uint64_t{byte & 0x7fU} << (7 * i);
    if (byte < 0x80) break;
  }
  return value;
}

std::string Field(char key, std::string_view bytes) {
  return (key + Varint(bytes.size())).append(bytes);
}

// Returns `bytes`, followed by their CRC-32C as the format masks it.
std::string WithChecksum(std::string bytes) {
  constexpr uint32_t kMask = 0xa282ead8;
  const uint32_t crc = ~crc32_iscsi(reinterpret_cast<unsigned char*>(bytes.data()),
                                    static_cast<int>(bytes.size()), ~0U);
  return bytes + BytesOf(std::rotr(crc, 15) + kMask);
}

std::string Framed(const std::string& event) {
  return WithChecksum(BytesOf<uint64_t>(event.size())) + WithChecksum(event);
}

std::string Record(int64_t step, const std::string& content) {
  const std::chrono::duration<double> now = std::chrono::system_clock::now().time_since_epoch();
  return Framed(kEventWallTime + BytesOf(now.count()) + kEventStep + Varint(step) + content);
}

}  // namespace

std::string VersionRecord() { return Record(0, Field(kEventFileVersion, "brain.Event:2")); }

std::string RestartRecord(int64_t step) {
  return Record(step, Field(kEventSessionLog, std::string{kSessionLogStatus, kStatusStart}));
}

std::string ScalarsRecord(int64_t step, std::span<const NamedScalar> scalars) {
  std::string summary;
  for (const auto& [tag, value] : scalars) {
    summary += Field(kSummaryValue,
                     Field(kValueTag, tag) + kValueSimple + BytesOf(static_cast<float>(value)));
  }
  return Record(step, Field(kEventSummary, summary));
}

RecordsPrefix RecordsUpTo(int64_t step, std::istream& file) {
  RecordsPrefix prefix;
  for (uint64_t size = 0; file.read(reinterpret_cast<char*>(&size), sizeof(size));) {
    if (size <= kStepOffset || size > kMostEventBytes) break;
    // The event lies between the checksum of its size and its own checksum.
    std::string rest(size + 2 * sizeof(uint32_t), '\0');
    if (!file.read(rest.data(), std::ssize(rest))) break;
    const std::string event = rest.substr(sizeof(uint32_t), size);
    const std::string record = BytesOf(size) + rest;
    const auto its_step = static_cast<int64_t>(VarintAtStartOf(event.substr(kStepOffset)));
    if (record != Framed(event) || its_step > step) break;
    prefix = {.size_bytes = prefix.size_bytes + std::ssize(record), .last_step = its_step};
  }
  return prefix;
}

}  // namespace shardkeep::train
