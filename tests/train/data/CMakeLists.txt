add_executable(shardkeep_train_data_tests
  dataset_test.cc
  shuffle_test.cc
  small_tokenizer.cc
  text_test.cc
  tokenizer_test.cc
)
target_link_libraries(shardkeep_train_data_tests
  PRIVATE shardkeep_train_data shardkeep_test_support GTest::gmock_main)
gtest_discover_tests(shardkeep_train_data_tests DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60)

# Sanitizers never run the tests against peers.
if(NOT SHARDKEEP_SANITIZE)
  add_executable(dump_samples dump_samples.cc)
  target_link_libraries(dump_samples PRIVATE shardkeep_train_data fmt::fmt)
endif()
