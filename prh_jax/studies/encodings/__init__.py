"""The `encodings` study: which encodings of the same games lead networks to converge."""
