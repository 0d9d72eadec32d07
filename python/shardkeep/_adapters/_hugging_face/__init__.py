"""What the adapters for Accelerate and for transformers' Trainer share."""
