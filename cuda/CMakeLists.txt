# The tests compile all of this again, against their emulator.
set(host_sources
  ckpt/cuda_memory.cc
  plugin.cc
  runtime/check.cc
  runtime/handles.cc
  runtime/queue.cc
  train/attention_trial.cc
  train/blas.cc
  train/call_thread.cc
  train/cuda_collectives.cc
  train/cuda_device.cc
  train/cuda_ops.cc
  train/host_ring.cc
  train/nccl_settings.cc
  train/network.cc
)
set(kernel_sources
  kernels/adam.cu
  kernels/attention.cu
  kernels/crc.cu
  kernels/elementwise.cu
  kernels/embedding.cu
  kernels/gather.cu
  kernels/loss.cu
  kernels/normalize.cu
)
list(TRANSFORM host_sources PREPEND ${CMAKE_CURRENT_SOURCE_DIR}/)
set(SHARDKEEP_CUDA_HOST_SOURCES ${host_sources} PARENT_SCOPE)

# All that a plug-in needs of the engine. Linking the library would bring HDF5 and MPI along.
add_library(shardkeep_cuda_base STATIC
  ../ckpt/base/advice.cc
  ../ckpt/base/error.cc
  ../ckpt/base/text.cc
  ../ckpt/model/dtype.cc
)
target_include_directories(shardkeep_cuda_base PUBLIC ${PROJECT_SOURCE_DIR})
target_include_directories(shardkeep_cuda_base
  SYSTEM PUBLIC ${CUDAToolkit_INCLUDE_DIRS} ${NCCL_INCLUDE_DIR})
target_link_libraries(shardkeep_cuda_base PUBLIC fmt::fmt PkgConfig::UTF8PROC Threads::Threads)

function(make_plugin target)
  target_link_libraries(${target} PRIVATE shardkeep_cuda_base)
  target_link_options(${target} PRIVATE LINKER:--exclude-libs,ALL LINKER:-Bsymbolic-functions)
  if(SHARDKEEP_SANITIZE MATCHES "undefined")
    # That check needs the type_info of the engine's interfaces, which the program does not export.
    target_compile_options(${target} PRIVATE -fno-sanitize=vptr)
  endif()
  set_target_properties(${target} PROPERTIES
    LIBRARY_OUTPUT_DIRECTORY ${CMAKE_RUNTIME_OUTPUT_DIRECTORY}
    CXX_VISIBILITY_PRESET hidden CUDA_VISIBILITY_PRESET hidden)
endfunction()

# Sanitizers cannot see into CUDA's libraries, so they get the emulated plug-in alone.
if(SHARDKEEP_SANITIZE)
  return()
endif()

add_library(shardkeep_cuda MODULE ${host_sources} ${kernel_sources})
make_plugin(shardkeep_cuda)
target_link_libraries(shardkeep_cuda PRIVATE CUDA::cudart_static CUDA::cublasLt ${NCCL_LIBRARY})
target_link_options(shardkeep_cuda PRIVATE LINKER:--no-undefined)
# Kernels call the constexpr functions that define Philox, BF16 and the CRC on the host. A register
# that spills to local memory is a warning, and so an error in CI.
set(nvcc_options --expt-relaxed-constexpr -Xptxas=--warn-on-spills,--warn-on-local-memory-usage)
if(SHARDKEEP_WERROR)
  list(APPEND nvcc_options --Werror=all-warnings -Xptxas=--warning-as-error)
endif()
target_compile_options(shardkeep_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${nvcc_options}>")
