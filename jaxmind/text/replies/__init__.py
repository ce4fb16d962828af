"""Splits a model's reply into its reasoning, its answer and its tool calls."""
