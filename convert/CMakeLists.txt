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

add_library(shardkeep_convert
  carried_files.cc
  check.cc
  check_one.cc
  companion_search.cc
  companions.cc
  compare.cc
  compare_paths.cc
  compare_weights.cc
  convert.cc
  dcp/dcp_export.cc
  dcp/dcp_metadata.cc
  dcp/dcp_source.cc
  dcp/lost_files.cc
  dcp/sharded_safetensors.cc
  directory_formats.cc
  export.cc
  export_plan.cc
  find_rules.cc
  format.cc
  given_files.cc
  hf/config.cc
  hf/file_names.cc
  hf/hf_directory.cc
  hf/hf_export.cc
  hf/vocabulary_size.cc
  hf/weight_copies.cc
  json_file.cc
  layout/layout.cc
  layout/layout_plan.cc
  layout/placement.cc
  metadata.cc
  names.cc
  numbered_name.cc
  open_source.cc
  option_text.cc
  other_checkpoints.cc
  padding.cc
  partiality.cc
  path_hints.cc
  pickle/numpy.cc
  pickle/pickle.cc
  pickle/pickle_writer.cc
  pickle/py_node.cc
  pickle/python.cc
  pickle/text_opcodes.cc
  pickle/unpickle.cc
  prepare.cc
  recognize.cc
  replaced_companions.cc
  replaced_files.cc
  rules/expression.cc
  rules/rule_file.cc
  rules/rules.cc
  run_steps.cc
  safetensors/header.cc
  safetensors/safetensors_source.cc
  safetensors/safetensors_writer.cc
  safetensors/sharding_info.cc
  step_records.cc
  stored/array_reader.cc
  stored/assembled_source.cc
  stored/assembly.cc
  stored/chunk_list.cc
  stored/crc32.cc
  stored/elements.cc
  stored/file_set.cc
  stored/inflated_file.cc
  stored/record.cc
  stored/stored_array.cc
  stored_tokenizer.cc
  target.cc
  tokenizer_files.cc
  torch/flatten.cc
  torch/module_versions.cc
  torch/nesting.cc
  torch/rebuild.cc
  torch/scalars.cc
  torch/torch_archive.cc
  torch/torch_export.cc
  torch/torch_file.cc
  torch/torch_source.cc
  training_guards.cc
  transform/band_cache.cc
  transform/cast.cc
  transform/computed.cc
  transform/derivation.cc
  transform/geometry.cc
  transform/partial.cc
  transform/select.cc
  unreadable_parts.cc
  weight_index.cc
  zip/zip_reader.cc
  zip/zip_writer.cc
  ${CMAKE_CURRENT_BINARY_DIR}/builtin_rules.cc
)
add_subdirectory(deepspeed)
add_subdirectory(expected)
add_subdirectory(hdf5)
add_subdirectory(live)
add_subdirectory(megatron)
add_subdirectory(model)
add_subdirectory(precision)
add_subdirectory(translate)
add_library(shardkeep::convert ALIAS shardkeep_convert)
target_link_libraries(shardkeep_convert
  PUBLIC shardkeep::ckpt
  PRIVATE fmt::fmt $<BUILD_INTERFACE:nlohmann_json::nlohmann_json> PkgConfig::ISAL PkgConfig::PCRE2
    PkgConfig::YAML_CPP tomlplusplus::tomlplusplus ZLIB::ZLIB)
