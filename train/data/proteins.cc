#include "train/data/proteins.h"

#include <string>
#include <utility>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "train/data/text_file.h"
#include "train/device/ops.h"
#include "train/device/philox.h"

namespace shardkeep::train {
namespace {

class FastaParser {
 public:
  FastaParser(const std::string& path, TokenSink& sink) : path_(path), sink_(sink) {}

  void Take(int64_t number, std::string_view line) {
    line = Trimmed(line);
    // A file that was joined from several may have their byte-order marks in the middle.
    if (line.starts_with("\xEF\xBB\xBF")) line.remove_prefix(3);
    if (line.empty() || line.starts_with(';') || line.starts_with('#')) return;
    if (line.starts_with('>')) {
      if (header_line_ > 0) EndRecord();
      header_line_ = number;
      name_ = line.substr(0, line.find_first_of(" \t"));
      return;
    }
    if (header_line_ == 0) {
      Refuse(number,
             "this is not FASTA, whose records each start with a line like '>name'. Give proteins "
             "in that format");
    }
    for (const char c : line) {
      if (c == ' ' || c == '\t') continue;
      if (c == '>') {
        Refuse(number, "a '>' stands in the middle of a sequence. Start a new line before it");
      }
      if (c < '!' || c > '~') {
        Refuse(number,
               fmt::format("the byte 0x{:02X} is no residue. Remove it", static_cast<uint8_t>(c)));
      }
      letters_ += c >= 'a' && c <= 'z' ? static_cast<char>(c - 'a' + 'A') : c;
    }
  }

  void Finish(const Context& context) {
    if (header_line_ == 0) {
      Refuse(1, "the file is empty. Give one with a line like '>name', and then a sequence");
    }
    EndRecord();
    if (unknown_ == 0) return;
    context.Warn(
        fmt::format("{}: ESM-2's alphabet lacks {}, the first in the record at line {}. "
                    "Each counts as <unk>.",
                    path_, Counted(unknown_, "character"), first_unknown_line_));
  }

 private:
  [[noreturn]] void Refuse(int64_t line, std::string_view problem) const {
    Fail(ErrorKind::kInvalidArgument, "{}: line {}: {}.", path_, line, problem);
  }

  void EndRecord() {
    while (letters_.ends_with('*')) letters_.pop_back();  // A '*' marks the stop codon.
    if (letters_.empty()) {
      Refuse(header_line_, fmt::format("the record {} has no sequence. Add one, or remove the line",
                                       Quoted(name_)));
    }
    ids_.clear();
    for (const char letter : letters_) {
      const size_t index = kResidueLetters.find(letter);
      const bool is_known = index != std::string_view::npos;
      if (!is_known && unknown_++ == 0) first_unknown_line_ = header_line_;
      ids_.push_back(is_known ? kFirstResidue + static_cast<int32_t>(index) : kUnknownResidue);
    }
    sink_.Add(ids_);
    sink_.EndRecord();
    letters_.clear();
  }

  const std::string& path_;
  TokenSink& sink_;
  int64_t header_line_ = 0;
  std::string name_;
  std::string letters_;
  std::vector<int32_t> ids_;
  int64_t unknown_ = 0;
  int64_t first_unknown_line_ = 0;
};

}  // namespace

std::string ProteinVocabularyFile() {
  std::string text = "<cls>\n<pad>\n<eos>\n<unk>\n";
  for (const char letter : kResidueLetters) text += {letter, '\n'};
  return text + "<null_1>\n<mask>\n";
}

uint64_t ParseFasta(const ReadableFile& file, TokenSink& sink, const Context& context) {
  sink.ExpectUpTo(kProteinTokens - 1);
  FastaParser parser(file.path(), sink);
  const uint64_t crc =
      ReadLines(file, context.progress,
                [&](int64_t number, std::string_view line) { parser.Take(number, line); });
  parser.Finish(context);
  return crc;
}

Sample MaskResidues(std::vector<int32_t> ids, double rate, uint64_t key) {
  std::vector<int32_t> labels(ids.size(), kNoLabel);
  for (uint32_t i = 0; i < ids.size(); ++i) {
    const PhiloxWords draws = Philox(key, {i});
    if (ids[i] < kFirstResidue || ids[i] == kMaskedResidue || draws[0] * 0x1p-32 >= rate) continue;
    labels[i] = ids[i];
    const double fate = draws[1] * 0x1p-32;
    if (fate < 0.8) {
      ids[i] = kMaskedResidue;
    } else if (fate < 0.9) {
      ids[i] = static_cast<int32_t>(uint64_t{draws[2]} * kProteinTokens >> 32);
    }
  }
  return {std::move(ids), std::move(labels)};
}

}  // namespace shardkeep::train
