add_executable(shardkeep_train_tests
  ../cuda/checkpoint_test.cc
  ../cuda/device_test.cc
  ../cuda/gpus.cc
  ../cuda/nccl_settings_test.cc
  ../cuda/network_test.cc
  ../cuda/pipe_ranks.cc
  ../cuda/state_on_device.cc
  ../cuda/training_test.cc
  ../cuda/two_process_test.cc
  ../cuda/two_processes.cc
  ../cuda/waits_test.cc
  ../cuda/weight_gathers_test.cc
  ../fuzz/replay_test.cc
  cpu/cpu_device_test.cc
  data/dataset_test.cc
  data/packing_test.cc
  data/shuffle_test.cc
  data/small_tokenizer.cc
  data/text_test.cc
  data/tokenizer_test.cc
  dist/host_collectives_test.cc
  dist/peer_channel_test.cc
  loop/divergence_test.cc
  loop/packed_test.cc
  loop/planning_test.cc
  loop/strategy_test.cc
  loop/tiny_run.cc
  loop/trainer_test.cc
  ops/adam_test.cc
  ops/attention_test.cc
  ops/comparison.cc
  ops/elementwise_test.cc
  ops/matmul_test.cc
  ops/normalize_test.cc
  ops/vocabulary_test.cc
  state/conversion_advice_test.cc
  state/fresh_weights_test.cc
  state/precision_test.cc
  state/training_state_test.cc
)
target_link_libraries(shardkeep_train_tests
  PRIVATE shardkeep::train shardkeep_fuzz_targets GTest::gmock_main)
# Relative, so that clones share ccache's results. The tests start from where their program lies.
file(RELATIVE_PATH fixtures ${CMAKE_RUNTIME_OUTPUT_DIRECTORY} ${PROJECT_SOURCE_DIR}/../shared/fixtures)
target_compile_definitions(shardkeep_train_tests PRIVATE SHARDKEEP_FIXTURES="${fixtures}")
gtest_discover_tests(shardkeep_train_tests DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60
  TEST_FILTER "-Large*:Cuda*:Emulator*:TwoProcessNccl*")

# The tests of the operations run on CUDA too. scripts/gpu-check reads this list.
set(cuda_tests
  AdamTest.*:AttentionTest.*:ElementwiseTest.*:MatMulTest.*:NormalizeTest.*:RemainderTest.*:VocabularyTest.*:Cuda*)
function(discover_cuda_tests device filter)
  gtest_discover_tests(shardkeep_train_tests DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60
    TEST_PREFIX ${device}. TEST_FILTER ${filter}
    PROPERTIES LABELS ${device} ENVIRONMENT SHARDKEEP_TEST_DEVICE=${device})
endfunction()
if(SHARDKEEP_HAS_CUDA)
  add_dependencies(shardkeep_train_tests shardkeep_cuda_emulated)
  discover_cuda_tests(emulated ${cuda_tests}:Emulator*)
endif()
if(NOT SHARDKEEP_SANITIZE)
  discover_cuda_tests(gpu ${cuda_tests}:TwoProcessNccl*)
  file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/gpu-tests.txt CONTENT "${cuda_tests}\n")
endif()

# Sanitizers run neither the large tests nor those against peers.
if(NOT SHARDKEEP_SANITIZE)
  gtest_discover_tests(shardkeep_train_tests DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60
    TEST_FILTER "Large*" PROPERTIES LABELS large)

  add_executable(dump_samples data/dump_samples.cc)
  target_link_libraries(dump_samples PRIVATE shardkeep_train_data fmt::fmt)
endif()
