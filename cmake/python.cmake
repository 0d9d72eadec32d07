# Finds the Python that the bindings are for.
set(venv "$ENV{SHARDKEEP_VENV}")
if(NOT venv)
  set(venv ${PROJECT_SOURCE_DIR}/.deps/venv)
endif()
if(NOT SKBUILD AND EXISTS ${venv}/bin/python)
  set(Python_EXECUTABLE ${venv}/bin/python)
endif()
# Headers that were unpacked without root are not where the interpreter expects them.
find_package(Python 3.10 QUIET COMPONENTS Interpreter)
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
find_package(Python 3.10 QUIET COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
