add_library(bench_limits limits.cc)
target_link_libraries(bench_limits PUBLIC shardkeep::ckpt fmt::fmt)

add_executable(plan_bench plan_bench.cc simulated_job.cc)
target_link_libraries(plan_bench PRIVATE bench_limits)

if(SHARDKEEP_HAS_MPI)
  add_executable(engine_bench engine_bench.cc gpt2_state.cc)
  target_link_libraries(engine_bench PRIVATE bench_limits)
  add_dependencies(engine_bench shardkeep)
endif()
