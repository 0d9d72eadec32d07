#include "convert/side_files/tokenizer_files.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "convert/side_files/names.h"

namespace shardkeep {
namespace {

bool HasRole(std::span<const std::string> names, FileRole role) {
  return std::ranges::find(names, role, RoleOfFile) != names.end();
}

void RequireSameTokenizer(const OldAndNewFiles& files) {
  for (const std::string& name : files.new_names) {
    if (!IsTokenizerFile(name) || RoleOfFile(name) == FileRole::kChatTemplate) continue;
    if (std::ranges::count(files.old_names, name) > 0 && files.is_unchanged(name)) continue;
    std::vector<Remedy> remedies = {
        {"To take the right tokenizer from a directory that has all its files and config.json",
         {Set(Option::kConfig)}}};
    if (files.is_old_in_source) {
      remedies.push_back(
          {"To give up the source's side files, if the right tokenizer has no vocabulary",
           {Set(Option::kExclude, {"files/*"})}});
    }
    Fail(ErrorKind::kInvalidArgument, std::move(remedies),
         "{}: its {} comes without a vocabulary, and would be mixed with the tokenizer of {}. All "
         "files of a tokenizer must come from one place.{}",
         files.new_place, Quoted(name), files.old_place,
         files.is_old_in_source ? "" : " If the new one has no vocabulary, write to a new path.");
  }
}

}  // namespace

bool HasTokenizer(std::span<const std::string> names) {
  return HasRole(names, FileRole::kVocabulary) ||
         std::ranges::count(names, "tokenizer_config.json") > 0;
}

std::set<std::string> ReplacedTokenizerFiles(const OldAndNewFiles& files) {
  const bool keeps_vocabulary = HasRole(files.old_names, FileRole::kVocabulary) &&
                                !HasRole(files.new_names, FileRole::kVocabulary);
  if (keeps_vocabulary) RequireSameTokenizer(files);
  const bool replaces_all = !keeps_vocabulary && HasTokenizer(files.new_names);
  const bool replaces_templates = HasRole(files.new_names, FileRole::kChatTemplate);
  std::set<std::string> replaced;
  for (const std::string& name : files.old_names) {
    if ((replaces_all && IsTokenizerFile(name)) ||
        (replaces_templates && RoleOfFile(name) == FileRole::kChatTemplate)) {
      replaced.insert(name);
    }
  }
  return replaced;
}

}  // namespace shardkeep
