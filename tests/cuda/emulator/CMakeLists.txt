find_package(Boost 1.74 REQUIRED COMPONENTS context)

add_library(shardkeep_cuda_emulated MODULE
  ${SHARDKEEP_CUDA_HOST_SOURCES}
  blocks.cc
  cublas_lt.cc
  kernels.cc
  machine.cc
  nccl.cc
  nccl_environment.cc
  runtime.cc
  tensor_cores.cc
)
make_plugin(shardkeep_cuda_emulated)
target_link_libraries(shardkeep_cuda_emulated PRIVATE Boost::context)
target_include_directories(shardkeep_cuda_emulated BEFORE PRIVATE shadow)
target_compile_options(shardkeep_cuda_emulated PRIVATE "SHELL:-include tests/cuda/emulator/waits.h")
# Unoptimised, the inner loops would take minutes.
set_source_files_properties(kernels.cc PROPERTIES
  COMPILE_OPTIONS "-O1;-ffp-contract=off;-fno-strict-aliasing;-Wno-unknown-pragmas")
set_source_files_properties(blocks.cc tensor_cores.cc PROPERTIES COMPILE_OPTIONS -O2)
