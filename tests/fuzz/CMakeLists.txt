add_library(shardkeep_fuzz_targets
  checkpoint_targets.cc
  data_targets.cc
  option_targets.cc
  sandbox.cc
  targets.cc
)
target_link_libraries(shardkeep_fuzz_targets PUBLIC shardkeep_test_support shardkeep_train_data)

# Every build compiles the entry points, so that the linters see them. Only clang has libFuzzer.
add_library(shardkeep_fuzz_main OBJECT fuzz_main.cc)
target_link_libraries(shardkeep_fuzz_main PUBLIC shardkeep_fuzz_targets)
if(SHARDKEEP_SANITIZE MATCHES "fuzzer")
  add_executable(shardkeep_fuzz $<TARGET_OBJECTS:shardkeep_fuzz_main>)
  target_link_libraries(shardkeep_fuzz PRIVATE shardkeep_fuzz_targets)
  target_link_options(shardkeep_fuzz PRIVATE -fsanitize=fuzzer)
endif()
