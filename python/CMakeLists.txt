if(NOT SKBUILD AND EXISTS ${PROJECT_SOURCE_DIR}/.deps/venv/bin/python)
  set(Python_EXECUTABLE ${PROJECT_SOURCE_DIR}/.deps/venv/bin/python)
endif()
# Headers that were unpacked without root are not where the interpreter expects them.
find_package(Python 3.11 QUIET COMPONENTS Interpreter)
if(Python_FOUND)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c "import sysconfig; print(sysconfig.get_path('include'))"
    OUTPUT_VARIABLE expected_headers OUTPUT_STRIP_TRAILING_WHITESPACE)
  if(NOT EXISTS ${expected_headers}/Python.h)
    find_path(headers Python.h NO_CACHE
      PATH_SUFFIXES python${Python_VERSION_MAJOR}.${Python_VERSION_MINOR})
    if(headers)
      set(Python_INCLUDE_DIR ${headers})
    endif()
  endif()
endif()
find_package(Python 3.11 COMPONENTS Interpreter Development.Module)
if(Python_FOUND)
  execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
    OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  find_package(nanobind CONFIG QUIET)
endif()
if(NOT nanobind_FOUND AND SKBUILD)
  message(FATAL_ERROR "Python's headers or nanobind are missing. On Debian, install python3-dev.")
elseif(NOT nanobind_FOUND)
  message(STATUS "The Python package is left out; 'scripts/setup wheel' installs what it needs")
  return()
endif()

nanobind_add_module(_core NOMINSIZE NB_SUPPRESS_WARNINGS
  bindings/calls.cc
  bindings/digests.cc
  bindings/exporting.cc
  bindings/loading.cc
  bindings/module.cc
  bindings/saving.cc
  bindings/session.cc
  bindings/state.cc
  bindings/tools.cc
  bindings/values.cc
  bindings/watching.cc
)
target_compile_options(nanobind-static PRIVATE -w)  # Its own sources are not ours to mend.
target_link_libraries(_core PRIVATE shardkeep::convert fmt::fmt)
# It exports only its entry point, so nothing of it meets h5py's or torch's copy of a library.
# And it does not load MPI, which none of it calls.
target_link_options(_core PRIVATE LINKER:--exclude-libs,ALL LINKER:--as-needed)
set_source_files_properties(bindings/module.cc
  PROPERTIES COMPILE_DEFINITIONS SHARDKEEP_VERSION="${PROJECT_VERSION}")

if(SKBUILD)
  install(TARGETS _core DESTINATION shardkeep)
  install(TARGETS shardkeep DESTINATION ${SKBUILD_SCRIPTS_DIR})
  # For libraries outside the system's directories. auditwheel replaces these paths.
  set_target_properties(_core shardkeep PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
  return()
endif()

# With PYTHONPATH=build/release/python, the package runs from its sources.
set(package ${CMAKE_CURRENT_BINARY_DIR}/shardkeep)
set_target_properties(_core PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${package})
file(GLOB stale ${package}/*.py)
file(REMOVE ${stale} ${package}/__init__.py)
file(MAKE_DIRECTORY ${package})
file(GLOB sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/shardkeep shardkeep/*.py)
foreach(source IN LISTS sources)
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/shardkeep/${source} ${package}/${source} SYMBOLIC)
endforeach()
