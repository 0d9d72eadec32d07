add_library(shardkeep_train_data
  dataset.cc
  megatron_index.cc
  npy.cc
  shuffle.cc
  text_file.cc
  token_cache.cc
  token_dataset.cc
  token_file.cc
  tokenizer/added_tokens.cc
  tokenizer/bpe.cc
  tokenizer/nfc.cc
  tokenizer/pattern.cc
  tokenizer/pattern_syntax.cc
  tokenizer/pre_tokenizer.cc
  tokenizer/spec.cc
  tokenizer/stage.cc
  tokenizer/tokenizer.cc
)
target_compile_definitions(shardkeep_train_data PRIVATE PCRE2_CODE_UNIT_WIDTH=8)
target_link_libraries(shardkeep_train_data
  PUBLIC shardkeep::ckpt
  PRIVATE shardkeep::convert fmt::fmt nlohmann_json::nlohmann_json PkgConfig::PCRE2
    PkgConfig::UTF8PROC)
