"""The parts of `shardkeep.lightning`."""
