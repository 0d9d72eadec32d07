include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

# The command looks for the plug-in here, relative to itself, whatever the system's libdir is.
set(private_directory lib/shardkeep)
set(programs shardkeep)
install(TARGETS shardkeep DESTINATION bin)
if(TARGET shardkeep_cuda)
  list(APPEND programs shardkeep_cuda)
  install(TARGETS shardkeep_cuda DESTINATION ${private_directory})
endif()
# For libraries outside the system's directories. A package replaces these paths.
set_target_properties(${programs} PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)

# These and what they include are all the headers that are installed.
set(pending
  ckpt/dist/peer_channel.h ckpt/hash.h ckpt/shardkeep.h ckpt/view.h
  convert/check.h convert/compare.h convert/convert.h convert/open_source.h convert/option_text.h
  convert/transform/cast.h convert/transform/geometry.h convert/transform/select.h)
if(SHARDKEEP_HAS_MPI)
  list(APPEND pending ckpt/dist/mpi_communicator.h)
endif()
set(headers "")
while(pending)
  list(POP_FRONT pending header)
  if(NOT header IN_LIST headers)
    list(APPEND headers ${header})
    file(STRINGS ${header} includes REGEX "^#include \"")
    list(TRANSFORM includes REPLACE "^#include \"([^\"]+)\".*" "\\1")
    list(APPEND pending ${includes})
    cmake_path(GET header PARENT_PATH folder)
    install(FILES ${header} DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/shardkeep/${folder})
  endif()
endwhile()
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${headers})

set(config_directory ${CMAKE_INSTALL_LIBDIR}/cmake/shardkeep)
set_target_properties(shardkeep_ckpt PROPERTIES EXPORT_NAME ckpt)
set_target_properties(shardkeep_convert PROPERTIES EXPORT_NAME convert)
install(TARGETS shardkeep_ckpt shardkeep_convert EXPORT shardkeep-targets
  INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/shardkeep)
install(EXPORT shardkeep-targets NAMESPACE shardkeep:: DESTINATION ${config_directory})
configure_file(cmake/shardkeep-config.cmake.in package/shardkeep-config.cmake @ONLY)
write_basic_package_version_file(package/shardkeep-config-version.cmake
  COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/package/shardkeep-config.cmake
  ${PROJECT_BINARY_DIR}/package/shardkeep-config-version.cmake DESTINATION ${config_directory})

function(install_completion shell name directory)
  set(script ${PROJECT_BINARY_DIR}/package/${name})
  install(CODE "execute_process(COMMAND [[$<TARGET_FILE:shardkeep>]] completion ${shell}
    OUTPUT_FILE [[${script}]] COMMAND_ERROR_IS_FATAL ANY)")
  install(FILES ${script} DESTINATION ${CMAKE_INSTALL_DATADIR}/${directory})
endfunction()
install_completion(bash shardkeep bash-completion/completions)
install_completion(zsh _shardkeep zsh/site-functions)

install(FILES LICENSE README.md TYPE DOC)
install(DIRECTORY docs examples TYPE DOC USE_SOURCE_PERMISSIONS
  PATTERN runs EXCLUDE PATTERN __pycache__ EXCLUDE PATTERN CMakeLists.txt EXCLUDE)
