# Finds Gloo, and sets SHARDKEEP_HAS_GLOO. The system's library is loaded when ranks first need it.
# If SHARDKEEP_GLOO_SOURCE names Gloo's sources, their TCP transport is linked in instead.
set(SHARDKEEP_HAS_GLOO OFF)
if(NOT SHARDKEEP_GLOO)
  return()
endif()

if(NOT SHARDKEEP_GLOO_SOURCE)
  # Not find_package: Debian's description of Gloo has absolute paths, which are wrong once unpacked.
  find_path(GLOO_INCLUDE_DIR gloo/transport/tcp/device.h)
  find_library(GLOO_LIBRARY libgloo.so)
  if(GLOO_INCLUDE_DIR AND GLOO_LIBRARY)
    set(SHARDKEEP_HAS_GLOO ON)
  elseif(NOT SHARDKEEP_BINDINGS)
    message(STATUS "Gloo was not found, so ranks will not connect under torchrun")
  endif()
  return()
endif()

if(NOT EXISTS ${SHARDKEEP_GLOO_SOURCE}/gloo/transport/tcp/device.cc)
  message(FATAL_ERROR "SHARDKEEP_GLOO_SOURCE is '${SHARDKEEP_GLOO_SOURCE}', which does not hold "
    "the sources of Gloo. Set it to what scripts/gloo-source prints.")
endif()
set(SHARDKEEP_HAS_GLOO ON)
set(GLOO_INCLUDE_DIR ${SHARDKEEP_GLOO_SOURCE})
if(CMAKE_CXX_COMPILER_LOADED)
  set(gloo ${SHARDKEEP_GLOO_SOURCE}/gloo)
  file(GLOB gloo_sources ${gloo}/transport/*.cc ${gloo}/transport/tcp/*.cc)
  add_library(shardkeep_gloo OBJECT ${gloo_sources} ${gloo}/common/linux.cc ${gloo}/common/logging.cc)
  target_include_directories(shardkeep_gloo PRIVATE ${GLOO_INCLUDE_DIR})
  # Its sources are not ours to mend, and some count on headers that newer compilers leave out.
  target_compile_options(shardkeep_gloo PRIVATE -w "SHELL:-include array" "SHELL:-include cstdint")
  # torch exports the same names from another version of Gloo, so ours are hidden.
  set_target_properties(shardkeep_gloo PROPERTIES
    CXX_STANDARD 17 CXX_VISIBILITY_PRESET hidden UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
endif()
if(SKBUILD)
  install(FILES ${SHARDKEEP_GLOO_SOURCE}/LICENSE
    DESTINATION ${SKBUILD_METADATA_DIR}/licenses/bundled/gloo)
endif()
