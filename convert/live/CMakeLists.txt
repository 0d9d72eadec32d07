target_sources(shardkeep_convert PRIVATE
  block_plan.cc
  block_writer.cc
  live_export.cc
  live_source.cc
)
