"""Converts between text and tokens: the tokenizer, chat templates, detokenizing and stops."""
