# Every rule file is embedded, so that a new architecture needs no C++.
file(GLOB rule_files CONFIGURE_DEPENDS rules/*.toml)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${rule_files})
set(BUILTIN_RULES "")
foreach(rule_file IN LISTS rule_files)
  file(READ ${rule_file} text)
  cmake_path(GET rule_file FILENAME name)
  string(APPEND BUILTIN_RULES "      {\"${name}\", R\"toml(${text})toml\"},\n")
endforeach()
configure_file(rules/builtin.cc.in builtin_rules.cc @ONLY)

# Every source file below this folder is compiled, so that a new format needs no entry here.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cc)
add_library(shardkeep_convert ${sources} ${CMAKE_CURRENT_BINARY_DIR}/builtin_rules.cc)
add_library(shardkeep::convert ALIAS shardkeep_convert)
target_link_libraries(shardkeep_convert
  PUBLIC shardkeep::ckpt
  PRIVATE $<BUILD_INTERFACE:cereal::cereal> fmt::fmt
    $<BUILD_INTERFACE:nlohmann_json::nlohmann_json> PkgConfig::ISAL PkgConfig::PCRE2
    PkgConfig::YAML_CPP tomlplusplus::tomlplusplus ZLIB::ZLIB)

# A folder has a CMakeLists.txt only if it generates a file or needs a library of its own.
file(GLOB lists CONFIGURE_DEPENDS */CMakeLists.txt formats/*/CMakeLists.txt)
foreach(list IN LISTS lists)
  cmake_path(GET list PARENT_PATH folder)
  add_subdirectory(${folder})
endforeach()
