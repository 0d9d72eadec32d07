include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

# As plain files, these keep the build's search path for libraries. install(TARGETS) would pad that
# with an empty entry, and the built command would load libraries from its working directory.
install(PROGRAMS $<TARGET_FILE:shardkeep> DESTINATION bin)
if(TARGET shardkeep_cuda)
  # The command looks here, relative to itself, whatever the system's libdir is.
  install(FILES $<TARGET_FILE:shardkeep_cuda> DESTINATION lib/shardkeep)
endif()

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
  add_custom_command(OUTPUT ${script} DEPENDS shardkeep VERBATIM
    COMMAND shardkeep completion ${shell} > ${script})
  add_custom_target(shardkeep_${shell}_completion ALL DEPENDS ${script})
  install(FILES ${script} DESTINATION ${CMAKE_INSTALL_DATADIR}/${directory})
endfunction()
install_completion(bash shardkeep bash-completion/completions)
install_completion(zsh _shardkeep zsh/site-functions)

install(FILES LICENSE README.md TYPE DOC)
install(DIRECTORY docs examples TYPE DOC USE_SOURCE_PERMISSIONS
  PATTERN runs EXCLUDE PATTERN __pycache__ EXCLUDE PATTERN CMakeLists.txt EXCLUDE)
