target_sources(shardkeep_convert PRIVATE
)
