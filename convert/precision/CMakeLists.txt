target_sources(shardkeep_convert PRIVATE
  quantization.cc
  weight_cast.cc
)
