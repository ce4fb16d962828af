"""Finds a checkpoint, and streams its tensors into the shards of an abstract model."""
