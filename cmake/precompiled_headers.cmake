# Parsing the standard library takes a quarter of the time of a typical file.
set(common_headers
  <algorithm> <array> <atomic> <bit> <chrono> <cmath> <condition_variable> <cstdint> <cstring>
  <functional> <list> <map> <memory> <mutex> <numeric> <optional> <set> <span> <stdexcept> <string>
  <string_view> <thread> <utility> <vector> <fmt/core.h>)

foreach(target shardkeep_ckpt shardkeep_convert shardkeep)
  target_precompile_headers(${target} PRIVATE ${common_headers})
endforeach()

if(SHARDKEEP_TESTS)
  foreach(target shardkeep_test_support shardkeep_tests)
    target_precompile_headers(${target} PRIVATE ${common_headers} <filesystem> <random>)
  endforeach()
  target_precompile_headers(shardkeep_tests PRIVATE <gmock/gmock.h>)
endif()

# It has options of its own, which the precompiled header would have to share.
set_source_files_properties(ckpt/dist/gloo_link.cc
  TARGET_DIRECTORY shardkeep_ckpt PROPERTIES SKIP_PRECOMPILE_HEADERS ON)
