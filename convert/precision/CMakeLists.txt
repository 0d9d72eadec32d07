target_sources(shardkeep_convert PRIVATE
  weight_cast.cc
)
