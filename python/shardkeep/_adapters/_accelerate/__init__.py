"""The parts of `shardkeep.accelerate`."""
