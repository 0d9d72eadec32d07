add_executable(shardkeep_train_tests planning_test.cc strategy_test.cc tiny_run.cc trainer_test.cc)
target_link_libraries(shardkeep_train_tests
  PRIVATE shardkeep::train shardkeep_test_support GTest::gmock_main)
