add_library(bench_support hardware_limits.cc simulated_job.cc)
target_link_libraries(bench_support PUBLIC shardkeep::ckpt fmt::fmt)

add_executable(plan_bench plan_bench.cc)
target_link_libraries(plan_bench PRIVATE bench_support)

if(SHARDKEEP_HAS_TRAINER)
  add_executable(train_bench train_bench.cc)
  target_link_libraries(train_bench PRIVATE shardkeep::train fmt::fmt)

  add_executable(sequence_bench sequence_bench.cc)
  target_link_libraries(sequence_bench PRIVATE shardkeep::train fmt::fmt)

  add_executable(gpu_bench gpu_bench.cc)
  target_link_libraries(gpu_bench PRIVATE shardkeep::train fmt::fmt)
endif()

if(SHARDKEEP_HAS_MPI)
  add_executable(engine_bench engine_bench.cc gpt2_state.cc)
  target_link_libraries(engine_bench PRIVATE bench_support MPI::MPI_CXX)
  add_dependencies(engine_bench shardkeep)
endif()
