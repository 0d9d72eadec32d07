"""The parts of the adapters for other libraries, and what several adapters share."""
