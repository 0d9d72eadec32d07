#include "ckpt/base/error.h"

#include <utility>

#include "ckpt/base/advice.h"

namespace shardkeep {

std::string_view OptionName(Option option) {
  switch (option) {
    case Option::kAllowIncomplete:
      return "allow_incomplete";
    case Option::kBest:
      return "best";
    case Option::kCast:
      return "cast";
    case Option::kConfig:
      return "config_path";
    case Option::kDType:
      return "dtype";
    case Option::kExclude:
      return "exclude";
    case Option::kFormat:
      return "format";
    case Option::kInclude:
      return "include";
    case Option::kKeepDType:
      return "keep_dtype";
    case Option::kLayout:
      return "layout";
    case Option::kMasterWeights:
      return "master_weights";
    case Option::kMaxMemory:
      return "max_memory_bytes";
    case Option::kNaming:
      return "naming";
    case Option::kOverwrite:
      return "overwrite";
    case Option::kRename:
      return "rename";
    case Option::kResumeStep:
      return "step";
    case Option::kRules:
      return "rules_path";
    case Option::kStrict:
      return "strict";
    case Option::kTakeFirst:
      return "take_first";
    case Option::kTimeout:
      return "timeout";
    case Option::kTokenizer:
      return "tokenizer";
  }
  return "unknown";
}

Error::Error(ErrorKind kind, const std::string& message, std::vector<Remedy> remedies)
    : std::runtime_error(WithAdvice(message, remedies, LibraryWording)),
      kind_(kind),
      message_size_(std::min(message.size(), message.find('\0'))),
      remedies_(std::make_shared<const std::vector<Remedy>>(std::move(remedies))) {}

Note::operator std::string() const { return NoteText(*this, LibraryWording); }

}  // namespace shardkeep
