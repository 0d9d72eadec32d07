"""Moves tensors between GPUs and the engine. All of it goes through `torch.cuda`, as ROCm does."""
