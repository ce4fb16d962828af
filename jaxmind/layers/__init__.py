"""Flax NNX layers. Each is born abstract, with shapes and shardings; a checkpoint fills it."""
