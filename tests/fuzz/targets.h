// What the fuzzer and the replay of its findings do with an input: one target for each parser.
#pragma once

#include <map>
#include <string_view>

namespace shardkeep::fuzz {

// Returns if the input is accepted, and throws Error if it is refused. Anything else is a finding.
using Target = void (*)(std::string_view input);

const std::map<std::string_view, Target>& Targets();

// False if the target refuses the input.
bool Accepts(Target target, std::string_view input);

// Stands between the parts of an input that has two. seeds.py writes it too.
inline constexpr std::string_view kSeparator = "\n--part--\n";

// A fuzzer cannot guess a checksum, so these two take the bytes that one covers, and add it.
void Manifest(std::string_view body);
void ShardIndex(std::string_view body);  // Of the second shard of tests/data/format-v1.

void Safetensors(std::string_view file);
void Zip(std::string_view file);
void Pickle(std::string_view file);  // Also as a legacy torch file, and as DCP's metadata.
void RuleFile(std::string_view text);
void Layout(std::string_view text);
void Npy(std::string_view file);
void MegatronIndex(std::string_view index_and_tokens);
void Fasta(std::string_view file);
void Tokenizer(std::string_view json_and_text);

}  // namespace shardkeep::fuzz
