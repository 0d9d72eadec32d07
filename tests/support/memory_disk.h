// A model of a disk that knows which changes a power cut would lose.
#pragma once

#include <cstdint>
#include <functional>
#include <limits>
#include <map>
#include <memory>
#include <string>
#include <vector>

namespace shardkeep::testing {

// Files and directories in memory, together with what of them is durable. It is a value: a copy is
// a snapshot. Not safe from several threads.
//
// It promises as little as a file system can on which a save is still possible:
// - A file's bytes and size are durable only once the file is synced. That does not sync its name.
// - A change of names is durable only once a directory that it touches is synced.
// - A rename is atomic, and changes to one name become durable in order. Nothing else is ordered.
class MemoryDisk {
 public:
  using Inode = size_t;
  static constexpr Inode kNone = 0;
  static constexpr Inode kRoot = 1;

  struct Contents {
    std::shared_ptr<const std::string> bytes = std::make_shared<const std::string>();
    // A number that grows with each change, and depends only on the changes' sizes.
    int64_t version = 0;
  };

  struct Node {
    bool is_directory = false;
    size_t birth = 0;  // The number of changes in the disk's history when the node was made.
    Contents contents;
    Contents durable;
    std::map<std::string, Inode> entries;
  };

  // Gives a name in a directory to a node, or to kNone.
  struct Edit {
    Inode directory = kNone;
    std::string name;
    Inode after = kNone;
    Inode before = kNone;  // The node that had the name before. Apply fills it in.

    bool HasSameName(const Edit& other) const {
      return directory == other.directory && name == other.name;
    }
  };

  // Edits that happen together or not at all.
  struct Change {
    std::vector<Edit> edits;
    const void* author = nullptr;

    bool SharesNameWith(const Change& other) const;
  };

  MemoryDisk();

  const Node& node(Inode inode) const { return nodes_.at(inode); }
  Inode Find(Inode directory, const std::string& name) const;

  size_t change_count() const { return history_.size(); }
  const Change& change(size_t number) const { return *history_.at(number); }
  // Returns the numbers of the changes that are not durable, in ascending order.
  const std::vector<size_t>& unsynced_changes() const { return unsynced_; }
  bool HasUnsyncedData() const;

  // Returns a new node without a name. The next change should give it one.
  Inode NewNode(bool is_directory);
  void Apply(Change change);
  void SetBytes(Inode file, std::string bytes, int64_t bytes_changed);
  void SyncFile(Inode file);
  void SyncDirectory(Inode directory);

  // Returns the sum of the sizes of the files that have a name.
  int64_t UsedBytes() const;
  int64_t capacity_bytes = std::numeric_limits<int64_t>::max();

  // What becomes of a file's unsynced bytes.
  enum class Data : uint8_t {
    kLost,
    kKept,
    kZeros,  // The size is new, but the bytes are not.
    kTorn,   // The size is new, and so is the first half.
  };

  // Returns the disk after a power cut. `keep` has a flag for each unsynced change. A change that
  // follows a dropped change to the same name is dropped too.
  MemoryDisk AfterPowerCut(const std::vector<bool>& keep, const std::function<Data()>& data) const;

  // Returns a text that lists every path with its file's origin, size and version, and all that is
  // unsynced. Random ids are numbered in the order of their first use, so two runs of one operation
  // that leave the same state give the same text.
  std::string Describe() const;

 private:
  void Walk(Inode directory, const std::string& path,
            const std::function<void(const std::string&, Inode)>& visit) const;
  void Set(const Edit& edit, Inode inode);

  std::vector<Node> nodes_;
  std::vector<std::shared_ptr<const Change>> history_;
  std::vector<size_t> unsynced_;
};

// Returns `name` with each id of 16 hexadecimal digits replaced by what `replace` gives for it.
std::string ReplaceIds(const std::string& name,
                       const std::function<std::string(const std::string& id)>& replace);

}  // namespace shardkeep::testing
