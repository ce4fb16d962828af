"""One engine over several processes. An engine within one process runs none of this."""
