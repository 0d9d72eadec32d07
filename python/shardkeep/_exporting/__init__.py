"""The parts of `shardkeep.export`."""
