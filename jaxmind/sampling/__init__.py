"""Pure functions from logits to tokens. Every setting is an array, so none recompiles."""
