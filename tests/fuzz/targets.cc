#include "tests/fuzz/targets.h"

#include "tests/fuzz/sandbox.h"

namespace shardkeep::fuzz {

const std::map<std::string_view, Target>& Targets() {
  static const std::map<std::string_view, Target> kTargets = {
      {"manifest", Manifest},       {"shard_index", ShardIndex},
      {"safetensors", Safetensors}, {"zip", Zip},
      {"pickle", Pickle},           {"rules", RuleFile},
      {"layout", Layout},           {"npy", Npy},
      {"idx", MegatronIndex},       {"fasta", Fasta},
      {"tokenizer", Tokenizer}};
  return kTargets;
}

bool Accepts(Target target, std::string_view input) {
  return Try([&] { target(input); });
}

}  // namespace shardkeep::fuzz
