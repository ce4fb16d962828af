"""Decides, on the host, which tokens each step computes and where their KV lives."""
