add_library(shardkeep_train_cpu
  adam.cc
  attention.cc
  cpu_device.cc
  elementwise.cc
  matmul.cc
  memory.cc
  normalize.cc
  onednn.cc
  rows.cc
  thread_pool.cc
  tiling.cc
  vocabulary.cc
)
target_include_directories(shardkeep_train_cpu SYSTEM PRIVATE ${DNNL_INCLUDE_DIR})
target_link_libraries(shardkeep_train_cpu
  PUBLIC shardkeep::ckpt PRIVATE shardkeep_train_hosts fmt::fmt ${CMAKE_DL_LIBS})
file(REAL_PATH ${DNNL_LIBRARY} dnnl_library)
set_source_files_properties(onednn.cc
  PROPERTIES COMPILE_DEFINITIONS SHARDKEEP_DNNL_LIBRARY="${dnnl_library}")

# The inner loops for one instruction set. Unoptimised, their vectors would live in memory, where a
# sanitizer checks every use.
function(add_cpu_kernels isa name)
  set(target shardkeep_kernels_${isa})
  add_library(${target} OBJECT simd/kernels.cc)
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR})
  target_compile_definitions(${target} PRIVATE SHARDKEEP_ISA=${isa} SHARDKEEP_ISA_NAME="${name}")
  target_compile_options(${target} PRIVATE -O2 -ffp-contract=off -fno-math-errno ${ARGN})
  target_sources(shardkeep_train_cpu PRIVATE $<TARGET_OBJECTS:${target}>)
endfunction()

add_cpu_kernels(portable portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_cpu_kernels(avx2 AVX2 -mavx2 -mfma)
endif()
