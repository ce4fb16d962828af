"""GPU kernels, one folder per operation, each with a plain XLA twin of the same signature.

Kernels see one device's shard; the caller owns `shard_map`. Nothing here imports jaxmind.
"""
