target_sources(shardkeep_convert PRIVATE
  master_weights.cc
  slots.cc
)
