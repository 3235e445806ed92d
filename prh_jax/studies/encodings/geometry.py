"""How alike two networks' representations are, and whether training made them converge.

A pair is scored at the token where each network decides the next move, and calibrated against
permutations within game length. The pair of layers is chosen on half of the games and scored on the
others. A seed's gain is the trained pair's score less the untrained pair's, and `analysis.verdict`
judges the gains. The verdicts are trusted only if `controls_pass`.
"""

import dataclasses
import itertools

import numpy as np
import pandas as pd
import scipy

from prh_jax import metrics
from prh_jax.analysis import alignment, verdict
from prh_jax.analysis.alignment import Null, Side
from prh_jax.studies.encodings.config import EncodingsConfig
from prh_jax.studies.game_models.reading import Reader, Reading
from prh_jax.studies.game_rules.world import Games, count_moves, one_hot

_COMPARISON = ["model_a", "model_b", "readout", "metric"]
# Activations, keyed by the confounds that were regressed out and by whether they were whitened.
Views = dict[tuple[str, bool], Side]


def _within_length(games: Games) -> Null:
    return Null("length", groups=count_moves(games))


def best_pair(a: Side, b: Side, games: Games, config: EncodingsConfig) -> pd.DataFrame:
    null = _within_length(games)
    return pd.DataFrame(
        alignment.headline(a, b, metric, null, config, interval=False).row
        for metric in config.metrics
    )


def views(reading: Reading, reader: Reader, games: Games, config: EncodingsConfig) -> Views:
    """The activations at the deciding token, with confounds regressed out, plain and whitened.

    The confounds are the inputs (the tokens so far, their moves and the game's length, one-hot),
    the outputs (the network's logits and probabilities), or both. Two networks could agree on those
    without sharing anything else.
    """
    codes = games[:, : config.move], count_moves(games)
    inputs = np.hstack([reader.tokens_seen(), *(one_hot(x, int(x.max()) + 1) for x in codes)])
    outputs = np.hstack([reading.logits, scipy.special.softmax(reading.logits, axis=1)])
    confounds = {"inputs": inputs, "outputs": outputs, "both": np.hstack([inputs, outputs])}
    side = reading.sides["decision"]
    left = {"nothing": side.layers} | {
        name: metrics.residualize(side.layers, x, seed=config.seed) for name, x in confounds.items()
    }
    found = {}
    for removed, whitened in itertools.product(left, (False, True)):
        layers = alignment.preprocessed(left[removed], "whiten" if whitened else "none", side.model)
        found[removed, whitened] = dataclasses.replace(side, layers=layers)
    return found


def by_layer(a: Views, b: Views, games: Games, config: EncodingsConfig) -> pd.DataFrame:
    """Each point's score and chance level with the other network's at equal depth, by view."""
    null, parts = _within_length(games), []
    for view, metric in itertools.product(a, config.metrics):
        found = alignment.against_chance(a[view], b[view], metric, null, config)
        grids = {"score": found.grid, "chance": found.grid_chance}
        table = alignment.tidy(a[view], b[view], metric, config.analysis, **grids)
        parts.append(table.query("point_a == point_b").assign(removed=view[0], whitened=view[1]))
    return pd.concat(parts)


def gains(calibration: pd.DataFrame, *keys: str) -> pd.DataFrame:
    """Each seed's calibrated score at the end of training, less that before it."""
    values = calibration.set_index(["step", *_COMPARISON, *keys, "seed_a"])["calibrated"]
    return (values.xs(calibration["step"].max()) - values.xs(0)).rename("gain").reset_index()


def judge(calibration: pd.DataFrame, *keys: str) -> pd.DataFrame:
    """The gain and the verdict for each pair of encodings, readout, metric and further `keys`."""
    return verdict.judge(gains(calibration, *keys), [*_COMPARISON, *keys], ["gain"])


def controls_pass(positive: str, negative: str) -> bool:
    """Whether two networks on the same tokens converged, and two on different games did not."""
    return positive == "converges" and negative != "converges"
