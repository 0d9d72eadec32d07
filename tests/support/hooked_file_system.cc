#include "tests/support/hooked_file_system.h"

#include <utility>

namespace shardkeep::testing {
namespace {

class Reader final : public ReadableFile {
 public:
  Reader(HookedFileSystem& fs, std::unique_ptr<ReadableFile> file)
      : fs_(fs), file_(std::move(file)) {}

  const std::string& path() const override { return file_->path(); }
  const FileInfo& info() const override { return file_->info(); }
  bool WasWritten() const override { return file_->WasWritten(); }
  bool IsCached(int64_t) const override { return !fs_.looks_cold; }

  bool WithMapped(Range bytes, const std::function<void(const std::byte*)>& use) const override {
    if (fs_.can_map) fs_.Before("map", path());
    return fs_.can_map && file_->WithMapped(bytes, use);
  }

  int64_t Read(int64_t offset, MutableByteSpan out) const override {
    fs_.Before("read", path());
    return Finish(offset, out, file_->Read(offset, out));
  }

  int64_t ReadDirect(int64_t offset, MutableByteSpan out) const override {
    fs_.Before("read_direct", path());
    // The real file system would silently fall back to an ordinary read.
    if ((offset | out.size() | reinterpret_cast<uintptr_t>(out.data())) % kDirectAlignment != 0) {
      throw std::logic_error("an unaligned direct read");
    }
    return Finish(offset, out,
                  fs_.real_direct ? file_->ReadDirect(offset, out) : file_->Read(offset, out));
  }

 private:
  int64_t Finish(int64_t offset, MutableByteSpan out, int64_t bytes) const {
    if (const int64_t at = fs_.damaged_byte - offset; at >= 0 && at < bytes)
      out[at] ^= std::byte{1};
    fs_.bytes_read += bytes;
    ++fs_.reads;
    return bytes;
  }

  HookedFileSystem& fs_;
  std::unique_ptr<ReadableFile> file_;
};

class Writer final : public WritableFile {
 public:
  Writer(HookedFileSystem& fs, const std::string& path, WriteMode mode)
      : fs_(fs),
        path_(path),
        mode_(mode),
        file_(LocalFileSystem().Create(path, WriteMode::kBuffered)) {}

  void Reserve(int64_t) override { fs_.Before("reserve", path_); }
  void Sync() override { fs_.Before("sync", path_); }

  void Write(int64_t offset, ByteSpan data) override {
    fs_.Before("write", path_);
    if (mode_ == WriteMode::kDirect &&
        (offset | data.size() | reinterpret_cast<uintptr_t>(data.data())) % kDirectAlignment != 0) {
      throw std::logic_error("an unaligned direct write");
    }
    file_->Write(offset, data);
  }

  void Truncate(int64_t size_bytes) override {
    fs_.Before("truncate", path_);
    file_->Truncate(size_bytes);
  }

  void Close() override {
    fs_.Before("close", path_);
    file_->Close();
  }

 private:
  HookedFileSystem& fs_;
  std::string path_;
  WriteMode mode_;
  std::unique_ptr<WritableFile> file_;
};

}  // namespace

FileSystem& HookedFileSystem::After(std::string_view call, const std::string& path) const {
  Before(call, path);
  return LocalFileSystem();
}

std::unique_ptr<ReadableFile> HookedFileSystem::OpenForRead(const std::string& path) {
  return std::make_unique<Reader>(*this, After("open", path).OpenForRead(path));
}

std::unique_ptr<WritableFile> HookedFileSystem::Create(const std::string& path, WriteMode mode) {
  Before("create", path);
  return std::make_unique<Writer>(*this, path, mode);
}

std::optional<FileInfo> HookedFileSystem::Stat(const std::string& path) {
  return After("stat", path).Stat(path);
}

std::optional<FileInfo> HookedFileSystem::StatLink(const std::string& path) {
  return After("stat", path).StatLink(path);
}

std::vector<std::string> HookedFileSystem::List(const std::string& directory) {
  return After("list", directory).List(directory);
}

bool HookedFileSystem::CreateDirectories(const std::string& path) {
  return After("mkdir", path).CreateDirectories(path);
}

void HookedFileSystem::Rename(const std::string& from, const std::string& to, RenameMode mode) {
  After("rename", to).Rename(from, to, mode);
  Before("renamed", to);
}

void HookedFileSystem::Link(const std::string& existing, const std::string& path) {
  After("link", path).Link(existing, path);
}

void HookedFileSystem::CopyPermissions(const std::string& from, const std::string& to) {
  After("chmod", to).CopyPermissions(from, to);
}

void HookedFileSystem::Unlock(const std::string& directory) {
  After("chmod", directory).Unlock(directory);
}

bool HookedFileSystem::Remove(const std::string& path) {
  return After("remove", path).Remove(path);
}

void HookedFileSystem::SyncDirectory(const std::string& path) { Before("sync_directory", path); }

std::string HookedFileSystem::RealPath(const std::string& path) {
  return After("real_path", path).RealPath(path);
}

}  // namespace shardkeep::testing
