"""The parts of a save, and of stopping a run in time for one."""
