"""Turns the arrays of a file or folder into checked layers. `feature_files` is the entry point."""
