"""The runner of the pack that scripts/gpu-check makes. It needs only the standard library."""
