// Errors and notes. Both carry their advice as data, so that the command, the trainer and the
// Python package can each word it with their own flags, keys or keywords. No code reads a message's
// text.
#pragma once

#include <cstdint>
#include <memory>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace shardkeep {

enum class ErrorKind : uint8_t {
  kInvalidArgument,   // The request is not valid.
  kNotFound,          // There is no such path, tensor or object.
  kAlreadyExists,     // The target is taken.
  kPermissionDenied,  // Access was refused, or the file system is read-only.
  kCorrupt,           // Stored data is damaged or incomplete.
  kUnsupported,       // The request is valid, but beyond this version or this file system.
  kReplaced,          // Another process replaced what was being read or written.
  kNoSpace,           // The disk or the quota is full.
  kIo,                // The operating system has failed in any other way.
  kTimeout,           // Another rank did not show up in time.
  kCancelled,         // The caller stopped the operation, as a progress callback can.
  kDevice,            // A GPU, its driver or one of its libraries has failed.
};

// An option that advice can refer to. Most are fields of ConvertOptions, LoadOptions, SaveOptions
// or Context.
enum class Option : uint8_t {
  kAllowIncomplete,
  kBest,
  kCast,
  kConfig,
  kDType,
  kExclude,
  kFormat,
  kInclude,
  kKeepDType,
  kLayout,
  kMasterWeights,
  kMaxMemory,
  kNaming,
  kOverwrite,
  kRename,
  kResumeStep,
  kRules,
  kStrict,
  kTakeFirst,
  kTimeout,
  kTokenizer,
};

// Returns the name of the field that holds `option`, such as "take_first".
std::string_view OptionName(Option option);

// One change to the options of a call.
struct OptionChange {
  Option option = Option::kOverwrite;
  bool is_set = true;  // If false, the option is to be left out or turned off.
  // The values to give, as the command would take them: a pattern, "old=new" or a format's name. It
  // is empty for a switch, and where only the user knows the value.
  std::vector<std::string> values;
};

// One way to get past an error. It reads as "<purpose>, <changes>.", for example "To replace it,
// add --overwrite." A front end that lacks one of the options leaves the whole sentence out.
struct Remedy {
  std::string purpose;  // A sentence's opening clause, which says what the changes achieve or cost.
  std::vector<OptionChange> changes;
  // If true, the changes are for a conversion that comes first, and not for the call that failed.
  bool needs_conversion = false;
};

// The library's exception for all failures but a lack of memory and internal errors. Code branches
// on `kind()` and `remedies()`, and people read `what()`.
class Error : public std::runtime_error {
 public:
  Error(ErrorKind kind, const std::string& message, std::vector<Remedy> remedies = {});

  ErrorKind kind() const { return kind_; }

  // Returns what went wrong, without the remedies. `what()` adds them, worded for a C++ caller.
  std::string_view message() const { return {what(), message_size_}; }

  const std::vector<Remedy>& remedies() const { return *remedies_; }

 private:
  ErrorKind kind_;
  size_t message_size_;
  std::shared_ptr<const std::vector<Remedy>> remedies_;  // Copying an exception must not throw.
};

enum class NoteLevel : uint8_t {
  kInfo,     // The operation did something that the user may not expect.
  kWarning,  // The result may not be what the user wants.
};

// Something that the user should know, although nothing has failed.
struct Note {
  NoteLevel level = NoteLevel::kInfo;
  std::string message;
  std::vector<Remedy> remedies;

  // Returns the whole note, worded for a C++ caller. So a callback may simply take a string.
  operator std::string() const;
};

}  // namespace shardkeep
