// Reads Python's pickles without executing them: each opcode only builds or joins inert nodes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <string>
#include <string_view>
#include <vector>

#include "ckpt/io/file_system.h"

namespace shardkeep {

inline constexpr int64_t kMaxPickleBytes = 4 * kGiB - 1;
inline constexpr size_t kMaxPickleNodes = size_t{1} << 27;

class Pickle;

// A value in a Pickle, which it borrows. The values form a graph that may have cycles. Asking a
// node for what its kind lacks gives zero, nothing or None, so checks can wait for the last step.
class PyNode {
 public:
  enum class Kind : uint8_t {
    kNone,
    kBool,
    kInt,
    kLong,  // Past 64 bits. Its text is its bytes, little-endian, in two's complement.
    kFloat,
    kString,
    kBytes,
    kByteArray,
    kTuple,
    kList,
    kDict,  // Keys and values take turns among its items.
    kSet,
    kFrozenSet,
    kGlobal,        // Its text is "module.name".
    kCall,          // The result of calling `type` with `arguments`.
    kInstance,      // The same from `type.__new__`.
    kPersistentId,  // Its one item is the id.
  };

  PyNode(const Pickle& pickle, uint32_t id) : pickle_(&pickle), id_(id) {}

  uint32_t id() const { return id_; }
  Kind kind() const;
  bool Is(Kind kind) const { return this->kind() == kind; }
  bool IsObject() const { return Is(Kind::kCall) || Is(Kind::kInstance); }
  bool IsSequence() const { return Is(Kind::kTuple) || Is(Kind::kList); }

  int64_t integer() const;  // Of a bool too.
  double real() const;
  std::string_view text() const;

  size_t size() const;
  PyNode operator[](size_t index) const;

  // The parts of an object. Items and entries are a list and a dict of what was added to it.
  PyNode type() const { return Part(0); }
  PyNode arguments() const { return Part(1); }
  PyNode keywords() const { return Part(2); }
  PyNode state() const { return Part(3); }
  PyNode added_items() const { return Part(4); }
  PyNode added_entries() const { return Part(5); }

  // Of an object's class or function.
  std::string_view type_name() const { return type().Is(Kind::kGlobal) ? type().text() : ""; }

  // The entry of a dict, or the attribute of an object.
  PyNode Field(std::string_view name) const;

 private:
  PyNode Part(size_t index) const;

  const Pickle* pickle_;
  uint32_t id_;
};

// Both constructors throw Error: kCorrupt for a malformed pickle, and kUnsupported past a limit or
// for what only its writer can read. Memory grows with the bytes read, never by a stored length.
class Pickle {
 public:
  Pickle(std::string bytes, std::string origin);
  // The one that starts at `range.begin`, and may end before `range.end`.
  Pickle(const ReadableFile& file, Range range);

  PyNode root() const { return {*this, root_}; }
  size_t node_count() const { return nodes_.size(); }  // Their ids count from 0.
  const std::string& origin() const { return origin_; }
  int64_t size_bytes() const { return size_bytes_; }

 private:
  friend class PyNode;
  friend class PickleMachine;

  struct Node {
    PyNode::Kind kind = PyNode::Kind::kNone;
    uint32_t size = 0;
    // A scalar's bits, or a place: in `bytes_` for text, `names_` for a global, `growing_` for a
    // list, dict or set, and `fixed_` for all else that has items or parts. Text that had to be
    // decoded is in `names_`, at the place ~value.
    int64_t value = 0;
  };

  std::string origin_;
  std::string bytes_;
  std::deque<Node> nodes_;  // The first is None.
  std::deque<uint32_t> fixed_;
  std::deque<std::vector<uint32_t>> growing_;
  std::deque<std::string> names_;
  uint32_t root_ = 0;
  int64_t size_bytes_ = 0;
};

}  // namespace shardkeep
