"""Whole jobs built on the public API."""
