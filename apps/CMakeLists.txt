add_executable(shardkeep
  command_runner.cc
  completion.cc
  conversion.cc
  convert.cc
  diff.cc
  flag_wording.cc
  inspect.cc
  json_output.cc
  list.cc
  main.cc
  output.cc
  progress_bar.cc
  prune.cc
  reshard.cc
  tensor_table.cc
  verify.cc
  view.cc
)
target_link_libraries(shardkeep
  PRIVATE shardkeep::convert CLI11::CLI11 fmt::fmt nlohmann_json::nlohmann_json)
set_source_files_properties(main.cc
  PROPERTIES COMPILE_DEFINITIONS SHARDKEEP_VERSION="${PROJECT_VERSION}")

if(SHARDKEEP_HAS_TRAINER)
  target_sources(shardkeep PRIVATE eval.cc train.cc)
  target_link_libraries(shardkeep PRIVATE shardkeep::train)
  set_property(SOURCE main.cc APPEND PROPERTY COMPILE_DEFINITIONS SHARDKEEP_WITH_TRAINER)
endif()
