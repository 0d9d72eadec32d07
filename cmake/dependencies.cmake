if(SHARDKEEP_BINDINGS)
  include(cmake/python.cmake)
endif()
if(SHARDKEEP_MANYLINUX)
  include(cmake/manylinux.cmake)
  set(SHARDKEEP_TRAINER OFF)  # conda-forge has no static SentencePiece.
else()
  include(cmake/required_packages.cmake)
endif()

set(SHARDKEEP_HAS_MPI OFF)
if(SHARDKEEP_MPI)
  set(MPI_CXX_SKIP_MPICXX ON)
  find_package(MPI COMPONENTS CXX)
  set(SHARDKEEP_HAS_MPI ${MPI_CXX_FOUND})
endif()

# Not find_package: Debian's description of Gloo has absolute paths, which are wrong once unpacked.
set(SHARDKEEP_HAS_GLOO OFF)
if(SHARDKEEP_GLOO)
  find_path(GLOO_INCLUDE_DIR gloo/transport/tcp/device.h)
  find_library(GLOO_LIBRARY libgloo.so)
  if(GLOO_INCLUDE_DIR AND GLOO_LIBRARY)
    set(SHARDKEEP_HAS_GLOO ON)
  else()
    message(STATUS "Gloo was not found, so ranks will not connect under torchrun")
  endif()
endif()

set(SHARDKEEP_HAS_TRAINER OFF)
if(SHARDKEEP_TRAINER)
  # Not find_package: oneDNN's description of itself demands OpenCL's headers.
  find_path(DNNL_INCLUDE_DIR oneapi/dnnl/dnnl.h)
  find_library(DNNL_LIBRARY dnnl)
  pkg_check_modules(UTF8PROC IMPORTED_TARGET libutf8proc)
  # Not pkg-config, which would link SentencePiece's trainer too.
  find_path(SENTENCEPIECE_INCLUDE_DIR sentencepiece_processor.h)
  find_library(SENTENCEPIECE_LIBRARY sentencepiece)
  if(DNNL_INCLUDE_DIR AND DNNL_LIBRARY AND UTF8PROC_FOUND
      AND SENTENCEPIECE_INCLUDE_DIR AND SENTENCEPIECE_LIBRARY)
    set(SHARDKEEP_HAS_TRAINER ON)
  else()
    message(STATUS
      "oneDNN, utf8proc or SentencePiece was not found, so there will be no train or eval")
  endif()
endif()
