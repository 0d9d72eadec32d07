# Enables C++, and C for FindHDF5. pip's users learn of a missing compiler together with the missing
# libraries, so under pip that is no error yet.
if(SKBUILD AND NOT CMAKE_CXX_COMPILER)
  include(CheckLanguage)
  check_language(CXX)
  set(has_compiler ${CMAKE_CXX_COMPILER})
  # The result lacks any further words of the variable CXX, as in "ccache g++".
  unset(CMAKE_CXX_COMPILER CACHE)
  unset(CMAKE_CXX_COMPILER)
  if(NOT has_compiler)
    return()
  endif()
endif()
enable_language(C CXX)
