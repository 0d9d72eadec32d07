add_executable(shardkeep_ops_tests
  adam_test.cc
  attention_test.cc
  bench.cc
  cpu_device_test.cc
  elementwise_test.cc
  matmul_test.cc
  normalize_test.cc
  vocabulary_test.cc
)
target_link_libraries(shardkeep_ops_tests PRIVATE shardkeep_train_cpu GTest::gtest_main)

gtest_discover_tests(shardkeep_ops_tests DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60
  TEST_FILTER "-Large*")
if(NOT SHARDKEEP_SANITIZE)
  gtest_discover_tests(shardkeep_ops_tests DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60
    TEST_FILTER "Large*" PROPERTIES LABELS large)
endif()
