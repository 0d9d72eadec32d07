add_executable(shardkeep_train_tests
  cpu/adam_test.cc
  cpu/attention_test.cc
  cpu/bench.cc
  cpu/cpu_device_test.cc
  cpu/elementwise_test.cc
  cpu/matmul_test.cc
  cpu/normalize_test.cc
  cpu/vocabulary_test.cc
  data/dataset_test.cc
  data/shuffle_test.cc
  data/small_tokenizer.cc
  data/text_test.cc
  data/tokenizer_test.cc
  dist/host_collectives_test.cc
  dist/peer_channel_test.cc
  loop/planning_test.cc
  loop/strategy_test.cc
  loop/tiny_run.cc
  loop/trainer_test.cc
  state/fresh_weights_test.cc
  state/precision_test.cc
  state/training_state_test.cc
)
target_link_libraries(shardkeep_train_tests
  PRIVATE shardkeep::train shardkeep_test_support GTest::gmock_main)
gtest_discover_tests(shardkeep_train_tests DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60
  TEST_FILTER "-Large*")

# Sanitizers run neither the large tests nor those against peers.
if(NOT SHARDKEEP_SANITIZE)
  gtest_discover_tests(shardkeep_train_tests DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60
    TEST_FILTER "Large*" PROPERTIES LABELS large)

  add_executable(dump_samples data/dump_samples.cc)
  target_link_libraries(dump_samples PRIVATE shardkeep_train_data fmt::fmt)
endif()
