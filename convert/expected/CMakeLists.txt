set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS transformers_names.json)
file(READ transformers_names.json TRANSFORMERS_NAMES)
configure_file(transformers_names.cc.in transformers_names.cc @ONLY)

target_sources(shardkeep_convert PRIVATE
  common_checks.cc
  common_weights.cc
  expectations.cc
  hf_model.cc
  library_names.cc
  module_names.cc
  name_pattern.cc
  reference.cc
  rule_weights.cc
  vocabulary_rows.cc
  weight_check.cc
  ${CMAKE_CURRENT_BINARY_DIR}/transformers_names.cc
)
