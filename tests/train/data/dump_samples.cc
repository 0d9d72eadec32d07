// Shows the Python tests what the trainer reads.
//
//   dump_samples ids TEXT TOKENIZER                    all ids, on one line
//   dump_samples samples PATH SEQ_LEN [TOKENIZER]      each sample's ids, then its labels

#include <cstdio>
#include <exception>
#include <string>
#include <vector>

#include <fmt/format.h>

#include "ckpt/io/file_util.h"
#include "train/data/dataset.h"

namespace shardkeep::train {
namespace {

TokenizerFile ReadTokenizer(const std::string& path) {
  return {ReadFile(LocalFileSystem(), path, kGiB), path};
}

void Print(const std::vector<int32_t>& ids) { fmt::print("{}\n", fmt::join(ids, " ")); }

void Dump(const std::vector<std::string>& args) {
  if (args.at(0) == "ids") return Print(TokenizeFile(args.at(1), ReadTokenizer(args.at(2)), {}));
  DatasetOptions options{.path = args.at(1),
                         .seq_len = std::stoll(args.at(2)),
                         .vocab_size = INT32_MAX,
                         .cache_directory = "cache"};
  if (args.size() > 3) options.tokenizer = ReadTokenizer(args[3]);
  const std::shared_ptr<const Dataset> dataset = OpenDataset(options, {});
  for (int64_t i = 0; i < dataset->size(); ++i) {
    const Sample sample = dataset->Get(i, 0);
    Print(sample.ids);
    Print(sample.labels);
  }
}

}  // namespace
}  // namespace shardkeep::train

int main(int argc, char** argv) {
  try {
    shardkeep::train::Dump({argv + 1, argv + argc});
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 2;
  }
}
