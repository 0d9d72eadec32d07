// Builds a Source from the places where a checkpoint's tensors lie in its files. This is the usual
// way to implement FormatDriver::Open: the driver parses the format's index, and the Assembly does
// all the reading, slicing and verifying. For a file with one row-major tensor in `bytes`:
//
//   Assembly assembly(context, "toy", path, ParentPath(path));
//   const size_t file = assembly.files().Add(BaseName(path));
//   const auto record = assembly.files().AddRecord({file, bytes}, name);
//   assembly.AddTensor(name, {record, dtype, 0, shape, RowMajorStrides(shape)});
//   return std::move(assembly).Finish();
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "ckpt/context.h"
#include "ckpt/model/source.h"
#include "convert/containers/stored/file_set.h"

namespace shardkeep {

// Collects the tensors and objects of a checkpoint, without reading the tensors' data. The methods
// throw Error (kCorrupt) for what a damaged file can get wrong, such as an invalid shape, a name
// that is used twice, or chunks that leave a gap. They do not check that an array lies inside its
// record, which is up to the driver. One thread at a time may use an Assembly.
class Assembly {
 public:
  // `format` and `path` become those fields of the Source's Contents, and errors name `path`. The
  // names of the checkpoint's files are relative to `directory`.
  Assembly(const Context& context, std::string format, std::string path, std::string directory);
  ~Assembly();

  const Context& context() const;
  const std::string& path() const;
  // Returns the checkpoint's files. The FileSet lives as long as the finished Source.
  FileSet& files() const;

  bool HasTensor(const std::string& name) const;

  // Adds a tensor that is stored in `chunks`, which must cover `shape` exactly once. Either all
  // chunks have `dtype`, or all have one other floating-point dtype, which reads then cast to it.
  void AddTensor(std::string name, DType dtype, Dims shape, std::vector<Chunk> chunks);

  // Adds a tensor whose `chunks` are located only when they are first needed. They must cover
  // `shape` exactly once, and have `dtype`.
  void AddTensor(std::string name, DType dtype, Dims shape, std::vector<LazyChunk> chunks);
  // Adds a tensor that is all of `array`. If this overload was given the same non-empty array
  // before, as for tied weights, `name` becomes an alias of the earlier tensor.
  void AddTensor(std::string name, const StoredArray& array);

  // Adds `name` as a second name for the tensor `target`, which must have been added already.
  void AddAlias(std::string name, const std::string& target);

  // Adds an object, which is any state that is not a tensor, such as a step count. `value` must
  // hold no "tensor reference" (see convert/containers/pickle/python.h).
  void AddObject(std::string name, const Value& value);
  // Adds an object whose value is the bytes of `record`. They stay in the file until they are read.
  void AddBytes(std::string name, std::shared_ptr<Record> record);
  // Adds the file at `path`, relative to the directory, as the side file `name`, such as
  // "config.json". Does nothing if there is a side file of that name already.
  void AddSideFile(const std::string& name, const std::string& path);
  // Finds and adds the side files, such as a configuration and a tokenizer, in `subdirectory` of
  // the directory. Call this after the checkpoint's own files have been added to files(), so that
  // none of them is taken for a side file.
  void AddSideFiles(const std::string& subdirectory = "");

  // Sets the entry `key` of the Source's `Contents::metadata`.
  void SetMetadata(const std::string& key, std::string text);

  // Says which objects the format can hold. The default is ObjectSupport::kAll.
  void SetObjectSupport(ObjectSupport support);
  // Declares that two entries with one name are no sign of damage in this format, so that they
  // throw kUnsupported and not kCorrupt. For example, a valid pickle may hold both of the dicts
  // {"a.b": 1} and {"a": {"b": 2}}.
  void ExpectNameClashes();

  // Adds `copy` as a replica of a part of the tensor `name`. Reads do not use it, but a full
  // verification compares it with the tensor.
  void AddReplica(const std::string& name, Chunk copy);
  // Adds a `check` for a full verification to run. It gets the finished Source, and throws Error
  // (kCorrupt) if it finds damage. The report names the file numbered `file` and the tensor `name`.
  void AddCheck(size_t file, std::string name, std::function<void(const Source&)> check);

  // Records that the files hold `name` but the Source will not. Finish lists it in
  // `Contents::left_out`, and tells the user in a note. `reason` is a clause, such as "it is
  // sparse".
  void LeaveOut(std::string name, const std::string& reason);

  // Returns the Source. The Assembly must not be used afterwards.
  SourcePtr Finish() &&;

  struct Parts;

 private:
  std::unique_ptr<Parts> parts_;
};

}  // namespace shardkeep
