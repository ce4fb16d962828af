"""The loop that joins scheduler, runtime and text, and the requests that pass through it."""
