#include "tests/support/memory_disk.h"

#include <algorithm>
#include <ranges>
#include <set>
#include <utility>

#include <fmt/core.h>

namespace shardkeep::testing {
namespace {

MemoryDisk::Contents Survivor(const MemoryDisk::Node& file, MemoryDisk::Data data) {
  using enum MemoryDisk::Data;
  if (data == kLost) return file.durable;
  if (data == kKept) return file.contents;
  const std::string& latest = *file.contents.bytes;
  std::string bytes = *file.durable.bytes;
  bytes.resize(latest.size());
  if (data == kTorn) std::copy_n(latest.begin(), latest.size() / 2, bytes.begin());
  // The version is negative, so that it differs from every version that was written.
  return {std::make_shared<const std::string>(std::move(bytes)),
          -2 * file.contents.version - (data == kTorn ? 1 : 0)};
}

}  // namespace

bool MemoryDisk::Change::SharesNameWith(const Change& other) const {
  return std::ranges::find_first_of(edits, other.edits, &Edit::HasSameName) != edits.end();
}

MemoryDisk::MemoryDisk() : nodes_(kRoot + 1) { nodes_[kRoot].is_directory = true; }

MemoryDisk::Inode MemoryDisk::Find(Inode directory, const std::string& name) const {
  const auto found = node(directory).entries.find(name);
  return found == node(directory).entries.end() ? kNone : found->second;
}

bool MemoryDisk::HasUnsyncedData() const {
  return std::ranges::any_of(
      nodes_, [](const Node& each) { return each.contents.version != each.durable.version; });
}

MemoryDisk::Inode MemoryDisk::NewNode(bool is_directory) {
  nodes_.push_back({is_directory, history_.size()});
  return nodes_.size() - 1;
}

void MemoryDisk::Set(const Edit& edit, Inode inode) {
  if (inode == kNone) {
    nodes_[edit.directory].entries.erase(edit.name);
  } else {
    nodes_[edit.directory].entries[edit.name] = inode;
  }
}

void MemoryDisk::Apply(Change change) {
  for (Edit& edit : change.edits) {
    edit.before = Find(edit.directory, edit.name);
    Set(edit, edit.after);
  }
  unsynced_.push_back(history_.size());
  history_.push_back(std::make_shared<const Change>(std::move(change)));
}

void MemoryDisk::SetBytes(Inode file, std::string bytes, int64_t bytes_changed) {
  Contents& contents = nodes_.at(file).contents;
  contents = {std::make_shared<const std::string>(std::move(bytes)),
              contents.version + 1 + bytes_changed};
}

void MemoryDisk::SyncFile(Inode file) { nodes_.at(file).durable = node(file).contents; }

void MemoryDisk::SyncDirectory(Inode directory) {
  std::set<size_t> synced;
  for (const size_t number : std::views::reverse(unsynced_)) {
    const auto needs_it = [&](size_t later) {
      return change(later).SharesNameWith(change(number));
    };
    if (std::ranges::count(change(number).edits, directory, &Edit::directory) > 0 ||
        std::ranges::any_of(synced, needs_it)) {
      synced.insert(number);
    }
  }
  std::erase_if(unsynced_, [&](size_t number) { return synced.contains(number); });
}

void MemoryDisk::Walk(Inode directory, const std::string& path,
                      const std::function<void(const std::string&, Inode)>& visit) const {
  for (const auto& [name, inode] : node(directory).entries) {
    const std::string inner = fmt::format("{}/{}", path, name);
    visit(inner, inode);
    Walk(inode, inner, visit);
  }
}

int64_t MemoryDisk::UsedBytes() const {
  std::set<Inode> seen;
  int64_t bytes = 0;
  Walk(kRoot, "", [&](const std::string&, Inode inode) {
    if (seen.insert(inode).second) bytes += std::ssize(*node(inode).contents.bytes);
  });
  return bytes;
}

MemoryDisk MemoryDisk::AfterPowerCut(const std::vector<bool>& keep,
                                     const std::function<Data()>& data) const {
  std::vector<size_t> dropped;
  for (size_t i = 0; i < unsynced_.size(); ++i) {
    const auto precedes = [&](size_t earlier) {
      return change(earlier).SharesNameWith(change(unsynced_[i]));
    };
    if (!keep.at(i) || std::ranges::any_of(dropped, precedes)) dropped.push_back(unsynced_[i]);
  }
  MemoryDisk after = *this;
  after.unsynced_.clear();
  for (const size_t number : std::views::reverse(dropped)) {
    for (const Edit& edit : change(number).edits) after.Set(edit, edit.before);
  }
  for (Node& file : after.nodes_) {
    if (file.contents.version == file.durable.version) continue;
    file.durable = file.contents = Survivor(file, data());
  }
  return after;
}

std::string MemoryDisk::Describe() const {
  std::vector<std::string> ids;
  const std::function number = [&](const std::string& id) {
    const auto place = std::ranges::find(ids, id) - ids.begin();
    if (place == std::ssize(ids)) ids.push_back(id);
    return fmt::format("<{}>", place);
  };
  std::vector<std::string> first_names;
  first_names.reserve(history_.size());
  for (const auto& each : history_) first_names.push_back(ReplaceIds(each->edits[0].name, number));
  // Names alone would confuse the files of two exports, and inodes vary with the order of ranks.
  const auto origin = [&](Inode inode) {
    if (inode <= kRoot) return std::string(inode == kRoot ? "/" : "nothing");
    const size_t birth = node(inode).birth;
    const auto namesakes =
        std::count(first_names.begin(), first_names.begin() + birth, first_names[birth]);
    return fmt::format("{}#{}", first_names[birth], namesakes);
  };

  std::vector<std::string> lines;
  Walk(kRoot, "", [&](const std::string& path, Inode inode) {
    const Node& each = node(inode);
    lines.push_back(fmt::format(
        "{} is {}, {} bytes, version {}, synced {}\n", ReplaceIds(path, number), origin(inode),
        each.contents.bytes->size(), each.contents.version, each.durable.version));
  });
  for (const size_t each : unsynced_) {
    const Edit& edit = change(each).edits[0];
    lines.push_back(fmt::format("unsynced: {} in {} goes from {} to {}\n", first_names[each],
                                origin(edit.directory), origin(edit.before), origin(edit.after)));
  }
  std::ranges::sort(lines);
  std::string text;
  for (const std::string& line : lines) text += line;
  return text;
}

std::string ReplaceIds(const std::string& name,
                       const std::function<std::string(const std::string& id)>& replace) {
  constexpr size_t kIdDigits = 16;
  std::string result;
  size_t digits = 0;
  for (const char c : name) {
    result += c;
    digits = (c >= '0' && c <= '9') || (c >= 'a' && c <= 'f') ? digits + 1 : 0;
    if (digits < kIdDigits) continue;
    const size_t start = result.size() - std::exchange(digits, 0);
    result.replace(start, kIdDigits, replace(result.substr(start)));
  }
  return result;
}

}  // namespace shardkeep::testing
