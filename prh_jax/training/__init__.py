"""One loop for every model, the objectives, and checkpoints."""
