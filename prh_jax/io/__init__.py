"""Reads users' files: features, tables, labels and media. Loads no JAX."""
