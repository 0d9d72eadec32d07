// libhdf5 trusts its input: a damaged file can make it crash, loop or allocate without end. So it
// reads other tools' files only in a child process, which has limits and can open no file.
#pragma once

#include <cstddef>
#include <functional>
#include <optional>
#include <string>

#include "ckpt/io/file_system.h"
#include "convert/formats/hdf5/library.h"

namespace shardkeep {

// The file as the child process sees it. Its bytes come from the parent, over a socket.
class ConfinedFile {
 public:
  ConfinedFile(int socket, std::string path, int64_t size_bytes);
  ConfinedFile(const ConfinedFile&) = delete;
  ConfinedFile& operator=(const ConfinedFile&) = delete;

  const std::string& path() const { return path_; }
  const Hdf5Input& input() const { return input_; }

  // Returns what libhdf5 gave as the cause of its last failure.
  std::string& last_error() { return last_error_; }

  // Restarts the child's timer. The child is killed if it spends too much processor time between
  // two calls: a few seconds, or more for a large file.
  void NoteProgress() const;

  // Calls `read` with a dummy buffer, and returns the range of the file that libhdf5 tries to read
  // into that buffer, if any. Those bytes are not fetched.
  std::optional<Range> Locate(const std::function<void(void* buffer)>& read);

 private:
  void Read(int64_t offset, MutableByteSpan out);

  int socket_;
  std::string path_;
  Hdf5Input input_;
  std::string last_error_;
  std::byte dummy_buffer_{};
  std::optional<Range> located_;
};

// Runs `work` in a child process, and returns its result. An Error from `work` is thrown again
// here, as kCorrupt unless it was kUnsupported. If libhdf5 fails or the child dies, throws Error
// (kCorrupt) with a clause that says so.
std::string RunConfined(const ReadableFile& file,
                        const std::function<std::string(ConfinedFile&)>& work);

}  // namespace shardkeep
