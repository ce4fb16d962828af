"""Weights in FP8 (e4m3), with a scale for each output, or for each output and block of inputs."""
