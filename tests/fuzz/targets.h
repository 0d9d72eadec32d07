// The fuzz targets, one for each parser. The fuzzer and the test that replays its findings both run
// them.
#pragma once

#include <map>
#include <string_view>

namespace shardkeep::fuzz {

// A target returns if `input` is accepted, and throws Error if it is refused. Any other outcome is
// a finding.
using Target = void (*)(std::string_view input);

const std::map<std::string_view, Target>& Targets();

// Runs `target` on `input`, and returns false if it refuses the input.
bool Accepts(Target target, std::string_view input);

// This text separates the parts of an input that has two. seeds.py writes it too.
inline constexpr std::string_view kSeparator = "\n--part--\n";

// A fuzzer cannot guess a checksum, so these two targets take the bytes that a checksum covers, and
// add the checksum.
void Manifest(std::string_view body);
// It replaces the index of the second shard of tests/data/format-v1.
void ShardIndex(std::string_view body);

void Safetensors(std::string_view file);
void Zip(std::string_view file);
// It also reads `file` as a legacy torch file, and as DCP's metadata.
void Pickle(std::string_view file);
void RuleFile(std::string_view text);
void Layout(std::string_view text);
void Npy(std::string_view file);
void MegatronIndex(std::string_view index_and_tokens);
void Fasta(std::string_view file);
void Tokenizer(std::string_view json_and_text);

}  // namespace shardkeep::fuzz
