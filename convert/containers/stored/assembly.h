#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "ckpt/context.h"
#include "ckpt/model/source.h"
#include "convert/containers/stored/file_set.h"

namespace shardkeep {

// Builds a Source from arrays in files. A format's reader says which chunks make each tensor; this
// checks that they cover it exactly once, reads them, and verifies them. Whatever a file can get
// wrong, such as a shape or a gap, throws Error (kCorrupt).
class Assembly {
 public:
  // `path` is the checkpoint's, and file names are relative to `directory`.
  Assembly(const Context& context, std::string format, std::string path, std::string directory);
  ~Assembly();

  const Context& context() const;
  const std::string& path() const;
  FileSet& files() const;  // It lives as long as the Source.

  bool HasTensor(const std::string& name) const;

  // The chunks have the tensor's dtype, or all another, from which reads round them.
  void AddTensor(std::string name, DType dtype, Dims shape, std::vector<Chunk> chunks);
  void AddTensor(std::string name, DType dtype, Dims shape, std::vector<LazyChunk> chunks);
  // A whole tensor. It becomes an alias if this same array was added before.
  void AddTensor(std::string name, const StoredArray& array);
  void AddAlias(std::string name, const std::string& target);

  // It must hold no references to tensors.
  void AddObject(std::string name, const Value& value);
  // A bytes object that stays in its file until it is read.
  void AddBytes(std::string name, std::shared_ptr<Record> record);
  // Adds the file at `path` as the file object of the side file `name`, unless there is one.
  void AddSideFile(const std::string& name, const std::string& path);
  // Adds the side files that lie with the checkpoint in `subdirectory`. Call it after the
  // checkpoint's own files have been added, so that none of them is taken for a side file.
  void AddSideFiles(const std::string& subdirectory = "");

  void SetMetadata(const std::string& key, std::string text);
  void SetObjectSupport(ObjectSupport support);
  // Declares that two entries of one name are no sign of damage, so that they throw kUnsupported. A
  // sound pickle may hold both {"a.b": 1} and {"a": {"b": 2}}.
  void ExpectNameClashes();

  // Another copy of a part of a tensor, which verify compares with it.
  void AddReplica(const std::string& name, Chunk copy);
  // Any further check for verify. It gets the finished Source, and throws Error (kCorrupt).
  void AddCheck(size_t file, std::string name, std::function<void(const Source&)> check);

  // Tells the user, when the Source is finished, that `name` is not in it. `reason` is a clause.
  void LeaveOut(std::string name, const std::string& reason);

  SourcePtr Finish() &&;

  struct Parts;

 private:
  std::unique_ptr<Parts> parts_;
};

}  // namespace shardkeep
