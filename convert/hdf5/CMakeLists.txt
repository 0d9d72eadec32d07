target_sources(shardkeep_convert PRIVATE
  hdf5.cc
)
