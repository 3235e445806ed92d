"""Fast, calibrated tests of the Platonic Representation Hypothesis."""
