"""Flax modules. Each model returns its output, and a dictionary of its named activations."""
