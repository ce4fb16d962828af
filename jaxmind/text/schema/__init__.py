"""Splits a JSON Schema into a part that guides decoding, and a check of the finished value."""
