set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS transformers_names.json)
file(READ transformers_names.json TRANSFORMERS_NAMES)
configure_file(transformers_names.cc.in transformers_names.cc @ONLY)

target_sources(shardkeep_convert PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/transformers_names.cc)
