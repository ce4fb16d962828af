"""One decoder, read from a ModelSpec. A model family is a few lines of differences."""
