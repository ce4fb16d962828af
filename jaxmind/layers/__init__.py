"""Flax NNX layers. Each starts abstract, with shapes and shardings, until a checkpoint fills it."""
