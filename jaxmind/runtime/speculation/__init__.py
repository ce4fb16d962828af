"""Speculative decoding on the device: drafters, and the rounds that verify their drafts."""
