"""Linear probes: one-vs-rest SVMs for many targets at once, and their cross-validation."""

from prh_jax.probes.svm import LinearSVM, fit_linear_svm
from prh_jax.probes.validation import CrossValidation, cross_validate

__all__ = ["CrossValidation", "LinearSVM", "cross_validate", "fit_linear_svm"]
