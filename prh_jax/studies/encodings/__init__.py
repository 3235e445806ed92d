"""The `encodings` study: where, on a ladder of encodings, networks converge."""
