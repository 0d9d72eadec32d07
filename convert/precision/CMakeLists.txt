set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS transformers_dtypes.json)
file(READ transformers_dtypes.json TRANSFORMERS_DTYPES)
configure_file(transformers_dtypes.cc.in transformers_dtypes.cc @ONLY)

target_sources(shardkeep_convert PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/transformers_dtypes.cc)
