target_sources(shardkeep_convert PRIVATE
  architecture.cc
  arguments.cc
  hyperparameters.cc
  links.cc
  master_weights.cc
  refit.cc
  remainders.cc
  small_reads.cc
  steps.cc
  to_hf.cc
  to_megatron.cc
  weight_links.cc
)
