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

// A handle to one value in a Pickle, which must outlive it. The values form a graph that may have
// cycles. An accessor that does not apply to a node's kind returns zero, empty text or the node for
// None. So a caller can chain accessors and check only the last result.
class PyNode {
 public:
  enum class Kind : uint8_t {
    kNone,
    kBool,
    kInt,
    kLong,  // An integer of over 64 bits. text() has its bytes, little-endian, in two's complement.
    kFloat,
    kString,
    kBytes,
    kByteArray,
    kTuple,
    kList,
    kDict,  // Its items alternate between keys and values.
    kSet,
    kFrozenSet,
    kGlobal,        // A class or function. text() returns "module.name".
    kCall,          // The result of calling `type` with `arguments`.
    kInstance,      // The result of calling `type.__new__` with `arguments`.
    kPersistentId,  // A reference to data outside the pickle. Its only item is the id.
  };

  PyNode(const Pickle& pickle, uint32_t id) : pickle_(&pickle), id_(id) {}

  uint32_t id() const { return id_; }
  Kind kind() const;
  bool Is(Kind kind) const { return this->kind() == kind; }
  bool IsObject() const { return Is(Kind::kCall) || Is(Kind::kInstance); }
  bool IsSequence() const { return Is(Kind::kTuple) || Is(Kind::kList); }

  // Returns the value of an int, or 0 or 1 for a bool.
  int64_t integer() const;
  double real() const;
  std::string_view text() const;

  size_t size() const;
  PyNode operator[](size_t index) const;

  // The next six methods return the parts of an object. `added_items` is a list of what the pickle
  // appended to the object, and `added_entries` is a dict of the keys that it set in it.
  PyNode type() const { return Part(0); }
  PyNode arguments() const { return Part(1); }
  PyNode keywords() const { return Part(2); }
  PyNode state() const { return Part(3); }
  PyNode added_items() const { return Part(4); }
  PyNode added_entries() const { return Part(5); }

  // Returns the "module.name" of the class or function that makes an object.
  std::string_view type_name() const { return type().Is(Kind::kGlobal) ? type().text() : ""; }

  // Returns the entry `name` of a dict, or the attribute `name` of an object.
  PyNode Field(std::string_view name) const;

 private:
  PyNode Part(size_t index) const;

  const Pickle* pickle_;
  uint32_t id_;
};

// A parsed pickle. Both constructors throw Error: kCorrupt if the pickle is malformed, and
// kUnsupported if it exceeds a limit or only the program that wrote it could read it. Memory use
// grows with the bytes actually read, so a damaged length cannot cause a huge allocation.
class Pickle {
 public:
  // Parses `bytes`. Error messages call the pickle `origin`.
  Pickle(std::string bytes, std::string origin);
  // Parses the pickle that starts at `range.begin` of `file`. It may end before `range.end`, and
  // size_bytes() says how long it is.
  Pickle(const ReadableFile& file, Range range);

  PyNode root() const { return {*this, root_}; }
  // Returns the number of nodes, whose ids count from 0.
  size_t node_count() const { return nodes_.size(); }
  const std::string& origin() const { return origin_; }
  int64_t size_bytes() const { return size_bytes_; }

 private:
  friend class PyNode;
  friend class PickleMachine;

  struct Node {
    PyNode::Kind kind = PyNode::Kind::kNone;
    uint32_t size = 0;
    // The bits of a scalar, or else an index: into `bytes_` for text, `names_` for a global,
    // `growing_` for a list, dict or set, and `fixed_` for anything else with items or parts. Text
    // that had to be decoded has a negative value, and is `names_[~value]`.
    int64_t value = 0;
  };

  std::string origin_;
  std::string bytes_;
  std::deque<Node> nodes_;  // Node 0 is None.
  std::deque<uint32_t> fixed_;
  std::deque<std::vector<uint32_t>> growing_;
  std::deque<std::string> names_;
  uint32_t root_ = 0;
  int64_t size_bytes_ = 0;
};

}  // namespace shardkeep
