"""Flax modules. Each returns its output and its activations by probe point."""
