target_sources(shardkeep_convert PRIVATE
  ../torch/apex.cc
  deepspeed.cc
  master_check.cc
  model_states.cc
  partitions.cc
  small_state.cc
  tag.cc
  training_state.cc
  universal_dicts.cc
  universal_reader.cc
  universal_writer.cc
  unpartitioned_reader.cc
  zero_reader.cc
)
