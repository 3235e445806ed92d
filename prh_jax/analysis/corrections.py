"""P-values that bound the chance of any false finding among many tests."""

import numpy as np
from jaxtyping import Float


def holm(p_values: Float[np.ndarray, " tests"]) -> Float[np.ndarray, " tests"]:
    """Holm's correction. A test whose p-value is NaN does not count."""
    order = np.argsort(p_values)[: np.isfinite(p_values).sum()]
    corrected = np.full(len(p_values), np.nan)
    corrected[order] = np.maximum.accumulate(p_values[order] * np.arange(len(order), 0, -1))
    return np.minimum(corrected, 1)


def westfall_young(scores: Float[np.ndarray, "tests K+1"]) -> Float[np.ndarray, " tests"]:
    """Westfall and Young's step-down p-values, from each test's score and then its K permuted ones.

    K permutations give no p-value under 1 / (K + 1), so Holm's correction could find nothing among
    many tests. Here each standardised score is set against the largest of all the tests' under each
    permutation, and a clear finding keeps that least p-value however many tests there are.
    """
    corrected, defined = np.full(len(scores), np.nan), np.isfinite(scores).all(axis=1)
    scores = scores[defined]
    # The observed score is standardised along with the others, which keeps them exchangeable.
    spread = scores.std(axis=1, keepdims=True)
    moves = spread > 1e-5 * np.abs(scores[:, :1]) + 1e-9
    z = (scores - scores.mean(axis=1, keepdims=True)) / np.where(moves, spread, np.inf)
    order = np.argsort(z[:, 0])
    largest = np.maximum.accumulate(z[order], axis=0)
    p_values = (largest >= z[order, :1] - 1e-6).mean(axis=1)
    corrected[np.flatnonzero(defined)[order]] = np.maximum.accumulate(p_values[::-1])[::-1]
    return corrected
