# Most of a file's time goes into the templates that its neighbours instantiate too, so a target's
# files are compiled a directory at a time. Unlike CMake's own unity files, these hold no absolute
# paths, which lets clones share ccache's results.
set(unity_targets shardkeep_ckpt shardkeep_convert shardkeep shardkeep_test_support shardkeep_tests
  shardkeep_train shardkeep_train_cpu shardkeep_train_data shardkeep_train_hosts shardkeep_train_state
  shardkeep_train_tests shardkeep_fuzz_targets shardkeep_cuda shardkeep_cuda_emulated _core)

# Their private names clash with a neighbour's.
set(compiled_alone
  apps/train.cc
  ckpt/ops/open.cc
  ckpt/run/prune.cc
  convert/formats/hdf5/confinement.cc
  convert/formats/megatron/legacy_optimizer.cc
  convert/containers/pickle/pickle_writer.cc
  convert/containers/pickle/python.cc
  convert/formats/torch/flatten.cc
  convert/containers/torch/nesting.cc
  convert/translate/to_megatron.cc
  tests/ckpt/crash_test.cc
  tests/ckpt/plan_test.cc
)

# Whether a file is C++ of the checkout and has no options of its own.
function(can_join result target source)
  set(${result} OFF PARENT_SCOPE)
  cmake_path(IS_PREFIX PROJECT_BINARY_DIR ${source} generated)
  file(RELATIVE_PATH name ${PROJECT_SOURCE_DIR} ${source})
  if(generated OR NOT name MATCHES "\\.cc$" OR name IN_LIST compiled_alone)
    return()
  endif()
  foreach(property COMPILE_DEFINITIONS COMPILE_FLAGS COMPILE_OPTIONS INCLUDE_DIRECTORIES)
    get_source_file_property(value ${source} TARGET_DIRECTORY ${target} ${property})
    if(value)
      return()
    endif()
  endforeach()
  set(${result} ON PARENT_SCOPE)
endfunction()

function(compile_by_directory target)
  get_target_property(sources ${target} SOURCES)
  get_target_property(base ${target} SOURCE_DIR)
  set(groups "")
  foreach(source IN LISTS sources)
    cmake_path(ABSOLUTE_PATH source BASE_DIRECTORY ${base} NORMALIZE)
    can_join(joins ${target} ${source})
    if(joins)
      file(RELATIVE_PATH name ${PROJECT_SOURCE_DIR} ${source})
      cmake_path(GET name PARENT_PATH group)
      list(APPEND groups ${group})
      string(APPEND includes_${group} "#include \"${name}\"  // NOLINT\n")
      set_source_files_properties(${source}
        TARGET_DIRECTORY ${target} PROPERTIES HEADER_FILE_ONLY ON)
    endif()
  endforeach()
  list(REMOVE_DUPLICATES groups)
  foreach(group IN LISTS groups)
    # clang's analyzer looks into included files only where the path has this word.
    set(unit ${PROJECT_BINARY_DIR}/UnifiedSource/${target}/${group}.cc)
    file(CONFIGURE OUTPUT ${unit} CONTENT "${includes_${group}}")
    target_sources(${target} PRIVATE ${unit})
    # clang-tidy looks for its settings beside the unit.
    if(group MATCHES "^tests/")
      configure_file(tests/.clang-tidy UnifiedSource/${target}/tests/.clang-tidy COPYONLY)
    endif()
  endforeach()
  # g++ takes an included file for a header, whose types may not have members of private types.
  target_compile_options(${target} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)
endfunction()

foreach(target IN LISTS unity_targets)
  if(TARGET ${target})
    compile_by_directory(${target})
  endif()
endforeach()
