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

struct ObjectInfo {
  std::string name;
  bool is_bytes = false;   // Its stored form is the bytes themselves, not an encoded Value.
  int64_t size_bytes = 0;  // Of the stored form.
  std::optional<uint64_t> digest;
};

// Bytes objects whose names start with this are files that travel with a model, such as
// "files/config.json". An export to a directory writes them out again.
inline constexpr std::string_view kFilePrefix = "files/";

bool IsFileObject(const ObjectInfo& object);

// Which objects a format has room for.
enum class ObjectSupport : uint8_t { kNone, kFiles, kAll };

bool CanHold(ObjectSupport support, const ObjectInfo& object);

struct StoredFile {
  std::string path;  // Relative to the checkpoint's directory.
  int64_t size_bytes = 0;
};

inline constexpr std::string_view kNativeFormat = "shardkeep";

// Why a source is, or may be, only a part of a checkpoint.
struct Partiality {
  std::string reason;  // A clause, such as "it is one of 3 files of a model".
  std::string advice;  // A sentence that says how to get the whole.
  // True if the tensors may be slices that only their format's own reader knows how to place.
  bool has_unplaced_slices = false;
};

// What a checkpoint holds.
struct Contents {
  std::string format;  // Such as "shardkeep", "safetensors" or "dcp".
  std::string path;
  std::vector<StoredFile> files;
  std::vector<TensorInfo> tensors;  // In a Source, sorted by name.
  std::vector<ObjectInfo> objects;  // Likewise.
  Attributes metadata;              // As in a safetensors header.
  ObjectSupport object_support = ObjectSupport::kAll;
  int64_t index_memory_bytes = 0;  // That the Source will hold once all of it has been read.
  bool holds_attributes = true;    // Counts only with room for all objects.
  std::shared_ptr<const Integrity> integrity;  // Null for formats that have none, and the native.
  std::vector<std::string> left_out;           // Names in the files that cannot be read.
  std::optional<Partiality> partiality;        // Empty for a whole checkpoint.
  // If set, it throws Error (kReplaced) if a file has changed since the Source was opened.
  std::function<void()> require_unchanged;

  // Of all tensors, counting aliases once.
  int64_t TensorBytes() const;
};

// A stored piece, and its place in `Contents::files`.
struct PiecePlace {
  Box box;
  size_t file = 0;
};

// A wanted piece of `Source::tensors()[tensor]`.
struct TensorRead {
  size_t tensor = 0;
  Piece piece;
};

struct ReadOptions {
  int threads = 1;
  int64_t buffer_bytes = 2 * kMiB;  // Per thread; a power of two, at least 256 KiB.
  bool bypass_cache = false;        // Read the disk, even where the page cache has the bytes.
  // The bytes can lead to a refusal but to no result, so FinishReads need not check the rest of the
  // records that they lie in.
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

  std::optional<size_t> FindTensor(std::string_view name) const;
  std::optional<size_t> FindObject(std::string_view name) const;

  // As above, but throw Error (kNotFound).
  size_t TensorIndex(std::string_view name) const;
  size_t ObjectIndex(std::string_view name) const;

  // How a tensor is stored. Empty if it has no bytes, or is derived from other tensors.
  virtual std::vector<PiecePlace> PlacesOf(size_t /*tensor*/) const { return {}; }

  // Whether the elements of a row lie far apart in the files, so that a few rows at a time are
  // costly to read.
  virtual bool IsTransposed(size_t /*tensor*/) const { return false; }

  // Fills the pieces, with whatever checks the format allows. Pieces given in one call share their
  // reads. After an exception their memory holds unspecified bytes.
  void Read(std::span<const TensorRead> reads, const ReadOptions& options = {}) const;

  // Call this before relying on what Read gave. Where a format's checksums cover more than was
  // asked for, it reads and checks the rest. Throws Error: kCorrupt, or kReplaced if a file has
  // changed since the Source was opened.
  void FinishReads(const ReadOptions& options = {}) const;

  // Fills `out` with the stored form of an object, from `offset` on.
  void ReadObjectBytes(size_t object, int64_t offset, MutableByteSpan out) const;

  Value ReadObject(std::string_view name) const;

 protected:
  // Sorts the names. Throws Error (kInvalidArgument) if one stands twice.
  explicit Source(Contents contents);

 private:
  // These get only checked, non-empty requests, with aliases resolved.
  virtual void DoRead(std::span<const TensorRead> reads, const ReadOptions& options) const = 0;
  virtual void DoReadObject(size_t object, int64_t offset, MutableByteSpan out) const = 0;

  Contents contents_;
};

using SourcePtr = std::shared_ptr<const Source>;

}  // namespace shardkeep
