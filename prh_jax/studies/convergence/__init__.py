"""The `convergence` study: alignment against width and training."""
