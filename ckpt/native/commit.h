// The protocol that makes a save atomic. It needs no locks and no clocks; docs/architecture.md says
// why it is safe. Only rank 0 runs it.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "ckpt/context.h"
#include "ckpt/native/format/manifest.h"

namespace shardkeep {

class Commit {
 public:
  // Creates the directory and this save's pending file. Removes the pending files and shards of
  // earlier uncommitted saves, which can then never commit. Throws Error (kAlreadyExists) if there
  // is a checkpoint and `overwrite` is not set.
  Commit(const Context& context, std::string directory, bool overwrite);
  Commit(const Commit&) = delete;
  Commit& operator=(const Commit&) = delete;

  // Unless Publish has succeeded, the destructor withdraws the save and removes its shards as far
  // as it can.
  ~Commit();

  uint64_t save_id() const { return save_id_; }

  // Records that ranks which have timed out may still write shards. The destructor then leaves the
  // pending file, so that those shards are not mistaken for a damaged checkpoint.
  void ExpectStragglers() { expects_stragglers_ = true; }

  // Commits `manifest`, whose file's bytes are `encoded`. The ranks must have synced their shards
  // and the directory. On return the checkpoint is durable. The shards of the one that it replaced
  // are removed, with a warning if that fails.
  void Publish(const Manifest& manifest, std::string_view encoded);

 private:
  void Begin();
  void Withdraw() noexcept;
  void RemoveDirectory() const;
  void AwaitShards(const Manifest& manifest) const;
  void MoveManifestIntoPlace();
  void CheckNotFenced() const;

  const Context& context_;
  FileSystem& fs_;
  std::string directory_;
  bool overwrite_;
  uint64_t save_id_;
  std::string pending_path_;
  std::unique_ptr<WritableFile> pending_;
  bool created_directory_ = false;
  bool expects_stragglers_ = false;
  bool may_have_renamed_ = false;
  bool published_ = false;
};

// Throws Error (kAlreadyExists) if the directory's entries `names` include the steps of a run.
void CheckNotRunDirectory(const std::string& directory, std::span<const std::string> names);

// A manifest that the caller has at hand.
struct KnownManifest {
  uint64_t save_id = 0;
  std::string_view bytes;
};

// Deletes the shards that no save can commit any more, and that the manifest does not name, with
// the markers that abandoned them. It is safe to call during any number of saves. It deletes
// nothing if there is a manifest that cannot be read. If the manifest's bytes are those of `known`,
// it need not be decoded.
void RemoveOrphanedShards(FileSystem& fs, const std::string& directory,
                          const std::optional<KnownManifest>& known = std::nullopt);

}  // namespace shardkeep
