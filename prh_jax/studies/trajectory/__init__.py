"""One reference against the steps of a training run."""
