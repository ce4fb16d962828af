"""Adapters to other libraries. Each needs its extra."""
