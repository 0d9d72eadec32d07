#include "ckpt/native/format/hdf5_tree.h"

#include <bit>
#include <vector>

#include "ckpt/base/bytes.h"

namespace shardkeep::hdf5 {
namespace {

constexpr int64_t kNodeBytes = 512;
// The signature, the version, the type and the checksum take this much of each node.
constexpr int64_t kNodeOverheadBytes = 10;
// A pointer gives the records in a child in one byte, which suffices for nodes of this size.
constexpr int64_t kChildCountBytes = 1;

int64_t BytesToHold(int64_t number) {
  return CeilDiv(static_cast<int64_t>(std::bit_width(static_cast<uint64_t>(number))), 8);
}

class TreeWriter {
 public:
  TreeWriter(TreeType type, std::string_view records, int64_t record_bytes, Area& area)
      : type_(type), records_(records), record_bytes_(record_bytes), area_(area) {}

  int64_t Write() {
    const int64_t count = std::ssize(records_) / record_bytes_;
    capacities_ = {(kNodeBytes - kNodeOverheadBytes) / record_bytes_};
    while (capacities_.back() < count) {
      const int64_t pointer_bytes = 8 + kChildCountBytes + TotalBytes(capacities_.size() - 1);
      const int64_t own =
          (kNodeBytes - kNodeOverheadBytes - pointer_bytes) / (record_bytes_ + pointer_bytes);
      capacities_.push_back(own + (own + 1) * capacities_.back());
    }
    const size_t depth = capacities_.size() - 1;
    const Node root = WriteNode({0, count}, depth);

    constexpr int kSplitPercent = 100;
    constexpr int kMergePercent = 40;
    const int64_t address = area_.end();
    std::string& out = area_.bytes;
    out += "BTHD";
    Put<1, 1, 4, 2, 2>(out, 0, type_, kNodeBytes, record_bytes_, depth);
    Put<1, 1, 8, 2, 8>(out, kSplitPercent, kMergePercent, root.address, root.record_count, count);
    Seal(out, address - area_.base);
    return address;
  }

 private:
  struct Node {
    int64_t address = 0;
    int64_t record_count = 0;  // The records in the node itself.
  };

  // Returns the width with which a pointer to a node of `depth` counts all records in its subtree.
  int64_t TotalBytes(size_t depth) const {
    return depth == 0 ? 0 : BytesToHold(capacities_[depth]);
  }

  std::string_view Records(Range range) const {
    return records_.substr(range.begin * record_bytes_, range.size() * record_bytes_);
  }

  // Writes the subtree for the records in `range`. They are spread evenly over the fewest children
  // that hold them, so each child is about half full or more.
  Node WriteNode(Range range, size_t depth) {
    std::string own(depth == 0 ? Records(range) : "");
    std::string pointers;
    const int64_t children = depth == 0 ? 0 : CeilDiv(range.size() + 1, capacities_[depth - 1] + 1);
    for (int64_t child = 0; child < children; ++child) {
      // The record after a child's share separates it from the next child.
      const Range share{range.begin + (range.size() + 1) * child / children,
                        range.begin + (range.size() + 1) * (child + 1) / children - 1};
      const Node node = WriteNode(share, depth - 1);
      Put<8, kChildCountBytes, 8>(pointers, node.address, node.record_count, share.size());
      pointers.resize(pointers.size() - 8 + TotalBytes(depth - 1));
      if (share.end < range.end) own += Records({share.end, share.end + 1});
    }
    const Node node{area_.end(), std::ssize(own) / record_bytes_};
    std::string& out = area_.bytes;
    const size_t begin = out.size();
    out += depth == 0 ? "BTLF" : "BTIN";
    Put<1, 1>(out, 0, type_);
    out.append(own).append(pointers);
    Seal(out, begin);
    out.resize(begin + kNodeBytes);
    return node;
  }

  TreeType type_;
  std::string_view records_;
  int64_t record_bytes_;
  Area& area_;
  // The most records that a subtree of each depth can hold. A leaf has the depth 0.
  std::vector<int64_t> capacities_;
};

}  // namespace

int64_t AppendTree(TreeType type, std::string_view records, size_t record_bytes, Area& area) {
  return TreeWriter(type, records, static_cast<int64_t>(record_bytes), area).Write();
}

}  // namespace shardkeep::hdf5
