// The interface for reading a checkpoint of any format: its list of tensors and objects, and their
// bytes.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "ckpt/base/bytes.h"
#include "ckpt/model/tensor.h"
#include "ckpt/model/value.h"

namespace shardkeep {

class Integrity;

// Describes a stored object, which is any part of a state that is not a tensor.
struct ObjectInfo {
  std::string name;
  // Whether the stored form is the object's own bytes, and not an encoded Value.
  bool is_bytes = false;
  int64_t size_bytes = 0;  // The size of the stored form.
  std::optional<uint64_t> digest;
};

// A bytes object whose name starts with this prefix is a side file of the model, such as
// "files/config.json". An export to a directory writes it out as a file again.
inline constexpr std::string_view kFilePrefix = "files/";

// Returns whether `object` is a side file.
bool IsFileObject(const ObjectInfo& object);

// Which objects a format can hold: none, only side files, or all.
enum class ObjectSupport : uint8_t { kNone, kFiles, kAll };

bool CanHold(ObjectSupport support, const ObjectInfo& object);

struct StoredFile {
  std::string path;  // The path, relative to the checkpoint's directory.
  int64_t size_bytes = 0;
};

inline constexpr std::string_view kNativeFormat = "shardkeep";

// Why a source is, or may be, only a part of a checkpoint.
struct Partiality {
  std::string reason;  // A clause, such as "it is one of 3 files of a model".
  std::string advice;  // A sentence that says how to get the whole.
  // Whether the tensors may be slices that only their format's own reader knows how to place.
  bool has_unplaced_slices = false;
};

// What a checkpoint holds.
struct Contents {
  std::string format;  // The format's name, such as "shardkeep", "safetensors" or "dcp".
  std::string path;
  std::vector<StoredFile> files;
  std::vector<TensorInfo> tensors;  // The tensors. A Source keeps them sorted by name.
  std::vector<ObjectInfo> objects;  // The objects. A Source keeps them sorted by name.
  Attributes metadata;              // Free-form strings, like those of a safetensors header.
  ObjectSupport object_support = ObjectSupport::kAll;
  // The memory that the Source's indexes will take once all of it has been read.
  int64_t index_memory_bytes = 0;
  // Whether the format holds tensors' attributes. It matters only with ObjectSupport::kAll.
  bool holds_attributes = true;
  // The format's own checks. It is null if there are none, and for a native checkpoint.
  std::shared_ptr<const Integrity> integrity;
  // The names of values that are in the files, but that Shardkeep cannot read.
  std::vector<std::string> left_out;
  std::optional<Partiality> partiality;  // The value is empty for a whole checkpoint.
  // If this is set, it throws Error (kReplaced) when a file has changed since the Source was
  // opened.
  std::function<void()> require_unchanged;

  // Returns the size of all tensors. An alias adds nothing to it.
  int64_t TensorBytes() const;
};

// A stored piece, and the index of its file in `Contents::files`.
struct PiecePlace {
  Box box;
  size_t file = 0;
};

// A request to fill `piece` from `Source::tensors()[tensor]`.
struct TensorRead {
  size_t tensor = 0;
  Piece piece;
};

struct ReadOptions {
  int threads = 1;
  // The size of each thread's buffer. It is a power of two, and at least 256 KiB.
  int64_t buffer_bytes = 2 * kMiB;
  // Whether to read from the disk even where the page cache has the bytes.
  bool bypass_cache = false;
  // Whether the bytes are read only for a check, which may refuse the checkpoint but puts nothing
  // into a result. FinishReads then need not verify the rest of the records that they lie in.
  bool is_spot_check = false;
  ProgressCallback progress;
};

// A checkpoint in any format, or a lazy transform of one. Load, verify, diff and convert are
// written against this interface alone. All methods are safe from any thread.
class Source {
 public:
  virtual ~Source() = default;
  Source(const Source&) = delete;
  Source& operator=(const Source&) = delete;

  const Contents& contents() const { return contents_; }
  const std::string& path() const { return contents_.path; }
  const std::vector<TensorInfo>& tensors() const { return contents_.tensors; }
  const std::vector<ObjectInfo>& objects() const { return contents_.objects; }

  // FindTensor and FindObject return the index of `name` in tensors() or objects(), or nothing if
  // it is not there.
  std::optional<size_t> FindTensor(std::string_view name) const;
  std::optional<size_t> FindObject(std::string_view name) const;

  // TensorIndex and ObjectIndex return the index of `name` in tensors() or objects(). They throw
  // Error (kNotFound) if it is not there.
  size_t TensorIndex(std::string_view name) const;
  size_t ObjectIndex(std::string_view name) const;

  // Returns the stored pieces of `tensor` and their files. Returns none if it has no bytes, or is
  // derived from other tensors.
  virtual std::vector<PiecePlace> PlacesOf(size_t /*tensor*/) const { return {}; }
  // Returns those of the places that overlap `within`, which must not be empty.
  virtual std::vector<PiecePlace> PlacesIn(size_t tensor, const Box& within) const;

  // Returns whether the elements of a row of `tensor` lie far apart in the files, so that reading a
  // few rows at a time is costly.
  virtual bool IsTransposed(size_t /*tensor*/) const { return false; }

  // Fills the pieces of `reads`, with whatever checks the format allows. Pieces that are given in
  // one call share their I/O. After an exception their memory holds unspecified bytes.
  void Read(std::span<const TensorRead> reads, const ReadOptions& options = {}) const;

  // Reads and checks the rest of each record that Read has covered only in part, in formats that
  // checksum whole records. Call it before relying on what Read gave. Throws Error: kCorrupt, or
  // kReplaced if a file has changed since the Source was opened.
  void FinishReads(const ReadOptions& options = {}) const;

  // Fills `out` with the stored form of `objects()[object]`, from `offset` on.
  void ReadObjectBytes(size_t object, int64_t offset, MutableByteSpan out) const;

  // Returns the object `name`, decoded. Throws Error: kNotFound if there is none, or kCorrupt if it
  // is damaged.
  Value ReadObject(std::string_view name) const;

 protected:
  // Sorts the tensors and objects by name. Throws Error (kInvalidArgument) if a name occurs twice.
  explicit Source(Contents contents);

 private:
  // A subclass implements DoRead and DoReadObject. They get only checked, non-empty requests, with
  // aliases resolved.
  virtual void DoRead(std::span<const TensorRead> reads, const ReadOptions& options) const = 0;
  virtual void DoReadObject(size_t object, int64_t offset, MutableByteSpan out) const = 0;

  Contents contents_;
};

using SourcePtr = std::shared_ptr<const Source>;

}  // namespace shardkeep
