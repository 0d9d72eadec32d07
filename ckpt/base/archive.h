// Encoding with cereal's portable binary archive. Every file that decodes must include this header:
// the overload below is what stops cereal from allocating by an unchecked length.
#pragma once

#include <istream>
#include <sstream>
#include <streambuf>
#include <string>
#include <string_view>
#include <utility>

#define CEREAL_FUTURE_EXPERIMENTAL
#include <cereal/archives/portable_binary.hpp>
// This header needs the archive that is included above.
#include <cereal/archives/adapters.hpp>
#include <cereal/types/map.hpp>
#include <cereal/types/optional.hpp>
#include <cereal/types/set.hpp>
#include <cereal/types/string.hpp>
#include <cereal/types/utility.hpp>
#include <cereal/types/vector.hpp>

#include "ckpt/base/error.h"

namespace cereal {

inline void serialize(PortableBinaryInputArchive& archive, SizeTag<size_type&>& length) {
  archive(length.size);
  if (std::cmp_greater(length.size, get_user_data<std::streambuf>(archive).in_avail())) {
    throw Exception("a length exceeds the bytes that remain");
  }
}

}  // namespace cereal

namespace shardkeep {

using OutputArchive = cereal::PortableBinaryOutputArchive;
using InputArchive = cereal::PortableBinaryInputArchive;

// Encodes as Encode does, into a string that has room for `expected_bytes` from the start. A large
// string that grows step by step takes up to three times its size.
template <typename... T>
std::string EncodeWithRoom(size_t expected_bytes, const T&... values) {
  std::string room;
  room.reserve(expected_bytes);
  std::ostringstream out(std::move(room));
  out.exceptions(std::ios::badbit);
  OutputArchive archive(out);
  archive(values...);
  return std::move(out).str();
}

template <typename... T>
std::string Encode(const T&... values) {
  return EncodeWithRoom(0, values...);
}

// Fills `values` from `bytes`, which Encode has made. Throws Error (kCorrupt) unless `bytes` hold
// exactly these values.
template <typename... T>
void Decode(std::string_view bytes, T&... values) {
  struct Buffer : std::streambuf {
    Buffer(char* data, size_t size) { setg(data, data, data + size); }
  };
  if (!bytes.starts_with('\1')) throw Error(ErrorKind::kCorrupt, "not a little-endian archive");
  Buffer buffer(const_cast<char*>(bytes.data()), bytes.size());
  std::istream in(&buffer);
  try {
    cereal::UserDataAdapter<std::streambuf, InputArchive> archive(buffer, in);
    static_cast<InputArchive&>(archive)(values...);
  } catch (const cereal::Exception& error) {
    throw Error(ErrorKind::kCorrupt, error.what());
  }
  if (buffer.in_avail() > 0) throw Error(ErrorKind::kCorrupt, "bytes follow the last field");
}

// Encodes a value of type T for Group::OnRoot, which sends it to the other ranks.
template <typename T>
struct Archived {
  static std::string Write(const T& value) { return Encode(value); }

  static T Read(std::string_view bytes) {
    T value{};
    Decode(bytes, value);
    return value;
  }
};

template <typename Archive>
void serialize(Archive& archive, OptionChange& change) {
  archive(change.option, change.is_set, change.values);
}

template <typename Archive>
void serialize(Archive& archive, Remedy& remedy) {
  archive(remedy.purpose, remedy.changes, remedy.needs_conversion);
}

}  // namespace shardkeep
