add_executable(shardkeep_train_state_tests
  fresh_weights_test.cc
  precision_test.cc
  training_state_test.cc
)
target_link_libraries(shardkeep_train_state_tests
  PRIVATE shardkeep_train_state shardkeep_test_support GTest::gmock_main)
gtest_discover_tests(shardkeep_train_state_tests DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60)
