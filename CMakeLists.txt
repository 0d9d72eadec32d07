cmake_minimum_required(VERSION 3.25)
# FindHDF5 needs C.
project(shardkeep VERSION 0.1.0 LANGUAGES C CXX)

option(SHARDKEEP_MPI "Build with MPI, if it is found" ON)
option(SHARDKEEP_GLOO "Build with Gloo, if it is found" ON)
option(SHARDKEEP_TESTS "Build the tests, examples and benchmarks" ${PROJECT_IS_TOP_LEVEL})
option(SHARDKEEP_PCH "Precompile the standard headers" OFF)
option(SHARDKEEP_WERROR "Treat warnings as errors" OFF)
set(SHARDKEEP_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

include(cmake/dependencies.cmake)
include(cmake/compiler_options.cmake)

add_subdirectory(ckpt)
add_subdirectory(convert)
add_subdirectory(apps)
add_subdirectory(examples)
if(SHARDKEEP_TESTS)
  enable_testing()
  if(SHARDKEEP_SANITIZE)
    add_subdirectory(bench EXCLUDE_FROM_ALL)  # Only the part that the tests link.
  else()
    add_subdirectory(bench)
  endif()
  add_subdirectory(tests)
endif()

if(SHARDKEEP_PCH)
  include(cmake/precompiled_headers.cmake)
endif()
