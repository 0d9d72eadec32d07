target_sources(shardkeep_convert PRIVATE
  containers.cc
  copy_advice.cc
  model_view.cc
  optimizer_state.cc
  parameter_numbers.cc
  parameter_order.cc
  quantization.cc
  slots.cc
  small_reads.cc
  state_entries.cc
  wrappers.cc
)
