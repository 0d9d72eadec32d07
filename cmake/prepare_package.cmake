# cpack runs this on the files that it is about to pack. No package keeps a search path of the
# machine that built it, and the archive gets the libraries that the command needs.
find_program(PATCHELF patchelf REQUIRED)

function(run)
  execute_process(COMMAND ${ARGN} OUTPUT_VARIABLE output COMMAND_ERROR_IS_FATAL ANY)
  set(output "${output}" PARENT_SCOPE)
endfunction()

set(root ${CPACK_TEMPORARY_DIRECTORY}${CPACK_PACKAGING_INSTALL_PREFIX})
set(command ${root}/bin/shardkeep)
set(private ${root}/lib/shardkeep)
if(EXISTS ${private}/libshardkeep_cuda.so)
  run(${PATCHELF} --remove-rpath ${private}/libshardkeep_cuda.so)
endif()
if(CPACK_GENERATOR STREQUAL "DEB")
  run(${PATCHELF} --remove-rpath ${command})
  # Debian's zsh does not look in site-functions under /usr.
  file(RENAME ${root}/share/zsh/site-functions ${root}/share/zsh/vendor-completions)
  return()
endif()

set(libraries "")
foreach(library IN LISTS CPACK_SHARDKEEP_LOADED)
  file(REAL_PATH ${library} library)  # The name that the command asks for.
  list(APPEND libraries ${library})
endforeach()
run(ldd ${command} ${libraries})
if(output MATCHES "([^\t\n ]+) => not found")
  message(FATAL_ERROR "${CMAKE_MATCH_1} was not found. Run cpack through scripts/env.")
endif()
string(REGEX MATCHALL "=> [^\n]+ \\(" found "${output}")
list(TRANSFORM found REPLACE "^=> (.*) \\($" "\\1")
list(APPEND libraries ${found})
list(REMOVE_DUPLICATES libraries)
# These belong to the system: its other libraries, such as a GPU's driver, must share them.
list(FILTER libraries EXCLUDE REGEX "/lib(c|dl|gcc_s|m|pthread|resolv|rt|stdc\\+\\+)\\.so")

file(MAKE_DIRECTORY ${private})
foreach(library IN LISTS libraries)
  cmake_path(GET library FILENAME name)
  file(COPY_FILE ${library} ${private}/${name})
  run(${PATCHELF} --set-rpath $ORIGIN ${private}/${name})
  # Its licence, where Debian knows it.
  execute_process(COMMAND dpkg-query --search */${name} OUTPUT_VARIABLE owner ERROR_QUIET)
  string(REGEX MATCH "^[^:]+" owner "${owner}")
  if(EXISTS /usr/share/doc/${owner}/copyright)
    configure_file(/usr/share/doc/${owner}/copyright
      ${root}/share/doc/shardkeep/bundled/${owner} COPYONLY)
  endif()
endforeach()
run(${PATCHELF} --set-rpath $ORIGIN/../lib/shardkeep ${command})
