"""JSON Schemas: what of one can guide decoding, and the check of the rest."""
