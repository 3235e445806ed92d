"""Alignment as every study reports it: grids, calibrated headlines and their intervals."""

import dataclasses
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Int

from prh_jax import metrics
from prh_jax.backend import threads
from prh_jax.errors import UserError
from prh_jax.metrics import calibration, neighbours, pairs, permutations, registry, repeats
from prh_jax.metrics.core import LARGE_LAYER
from prh_jax.metrics.numerics.subspaces import numerical_rank
from prh_jax.settings.common import Analysis, Config

Rows = Int[np.ndarray, " n"]

# The columns that `calibration.csv` has beyond those of `alignment.csv`.
STATISTICS = (
    *("chance", "p_value", "calibrated", "low", "high", "unbiased"),
    *("gain", "gain_low", "gain_high"),
)
# Enough permutations to estimate a chance level, where no p-value is wanted.
CHANCE_PERMUTATIONS = 9
# The fields of a config that give a `Null` its labels.
NULL_FIELDS = ("groups", "blocks", "exclude")


@dataclasses.dataclass(frozen=True)
class Side:
    """One network of a compared pair. `layers` has [n, d] features for each point (layer) read."""

    model: str
    state: str
    seed: int
    layers: dict[str, np.ndarray]

    def take(self, rows: Rows) -> "Side":
        return dataclasses.replace(self, layers={name: x[rows] for name, x in self.layers.items()})

    def only(self, *points: str) -> "Side":
        return dataclasses.replace(self, layers={point: self.layers[point] for point in points})


@dataclasses.dataclass(frozen=True)
class Null:
    """How rows may be permuted, and which rows may be neighbours; each is a label for every row."""

    name: str = "rows"
    groups: Rows | None = None
    blocks: Rows | None = None
    exclude: Rows | None = None

    @classmethod
    def checked(
        cls, n: int, given: dict[str, Any], sources: Iterable[str], analysis: Analysis
    ) -> "Null":
        """The null for a user's labels. An error names `sources`, the flags that gave them."""
        null = cls("+".join(given) or "rows", **given)
        try:
            permutations.check_nesting(null.blocks, null.groups, null.exclude)
            if null.exclude is not None:
                null = null._moving_excluded_rows_together(analysis.k)
            null._require_freedom(n)
        except ValueError as error:
            raise UserError(f"{' and '.join(sources)}: {error}") from None
        return null

    def _moving_excluded_rows_together(self, k: int) -> "Null":
        """Makes rows that share an `exclude` label a block of the permutation test too.

        Such rows (frames of a clip) are dependent for every metric, not only for the kNN ones.
        """
        assert self.exclude is not None
        if (others := len(self.exclude) - np.bincount(self.exclude).max()) < k:
            raise ValueError(
                f"the commonest `exclude` label leaves {others} other rows, too few for "
                f"analysis.k={k}."
            )
        in_place = self.groups is not None and permutations.lies_within(self.groups, self.exclude)
        if in_place or self.blocks is not None:
            return self
        return dataclasses.replace(self, blocks=self.exclude)

    def _require_freedom(self, n: int) -> None:
        """Raises `ValueError` if the labels leave no permutation but the identity."""
        rows = permutations.swappable_rows(n, self.groups, self.blocks, self.exclude)
        rows = np.arange(n) if rows is None else rows
        part = self.take(rows)
        with warnings.catch_warnings(action="ignore"):
            permutations.draw(len(rows), 1, part.groups, part.blocks, 0, part.exclude)

    def with_repeats(self, found: dict[str, Rows | None]) -> tuple["Null", list[str]]:
        """The null that keeps repeated samples together, and a note if there are any.

        `found` has what `repeats.find` gives for each model.
        """
        blocks = repeats.as_blocks(found.values(), self.groups, self.blocks, self.exclude)
        if blocks is None or blocks is self.blocks:
            return self, []
        name = "repeats" if self.name == "rows" else f"{self.name}+repeats"
        null = dataclasses.replace(self, name=name, blocks=blocks)
        counts = [f"{k} has {x.max() + 1:,}" for k, x in found.items() if x is not None]
        summary = f"Some of the {len(blocks):,} rows repeat others (distinct rows: "
        summary += f"{', '.join(counts[:3])}{', and more' * (len(counts) > 3)})"
        try:
            null._require_freedom(len(blocks))
        except ValueError:
            raise UserError(
                f"{summary}, and too few are left to test against chance; give more samples."
            ) from None
        return null, [
            f"{summary}. Repeats are not independent samples, so they are shuffled together and "
            f"count once in the intervals, as {blocks.max() + 1:,} blocks. If they are class "
            "labels, give each row its own block.",
            *filter(None, [repeats.caution(blocks)]),
        ]

    def units(self, n: int) -> Rows:
        """A label for each row. Rows with different labels are independent draws."""
        return permutations.units_of(n, self.blocks, self.exclude)

    def take(self, rows: Rows) -> "Null":
        """The labels of some rows, numbered from 0 again."""
        labels = self.groups, self.blocks, self.exclude
        kept = (None if x is None else np.unique(x[rows], return_inverse=True)[1] for x in labels)
        return Null(self.name, *kept)


class Headline(NamedTuple):
    """A pair's row of `calibration.csv`, and the scores and variances that it came from."""

    row: dict[str, Any]
    scored: pairs.Scored


def options(metric: str, analysis: Analysis, exclude: Rows | None = None) -> dict[str, Any]:
    """The options that a study's settings give a metric."""
    definition = registry.find(metric)
    chosen = {option: getattr(analysis, field) for option, field in definition.settings.items()}
    return chosen | ({"exclude": exclude} if definition.neighbours else {})


def preprocessed(layers: dict[str, np.ndarray], kind: str, source: str) -> dict[str, np.ndarray]:
    """`metrics.preprocess`, with messages that name the file or the model that is the `source`."""
    if kind == "none":
        return layers
    try:
        with warnings.catch_warnings(record=True, action="always") as caught:
            changed = metrics.preprocess(layers, kind)
    except ValueError as error:
        raise UserError(f"{source}: {error}") from None
    if caught:
        message = f"{source}, in {len(caught)} of {len(layers)} layers: {caught[0].message}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return changed


def _finds_neighbours(metric: str) -> bool:
    return registry.find(metric).neighbours


def _size(side: Side) -> int:
    return len(next(iter(side.layers.values())))


def pair_keys(a: Side, b: Side) -> dict[str, Any]:
    """The columns that name a pair's networks in a table."""
    return {
        f"{field}_{name}": getattr(side, field)
        for name, side in (("a", a), ("b", b))
        for field in ("model", "state", "seed")
    }


def keys(a: Side, b: Side, metric: str, analysis: Analysis) -> dict[str, Any]:
    k = analysis.k if _finds_neighbours(metric) else 0
    return pair_keys(a, b) | {"metric": metric, "k": k, "n": _size(a)}


def tidy(a: Side, b: Side, metric: str, analysis: Analysis, **grids: np.ndarray) -> pd.DataFrame:
    """Grids of [layers of a, layers of b] as rows of `alignment.csv`, a column for each grid."""
    points = pd.MultiIndex.from_product(
        [list(a.layers), list(b.layers)], names=["point_a", "point_b"]
    )
    columns = {name: np.ravel(grid) for name, grid in grids.items()}
    return points.to_frame(index=False).assign(**keys(a, b, metric, analysis), **columns)


def grid(
    a: Side, b: Side, metric: str, config: Config, exclude: Rows | None = None
) -> pd.DataFrame:
    chosen = options(metric, config.analysis, exclude)
    chosen |= {"seed": config.seed} if _finds_neighbours(metric) else {}
    scores = metrics.layer_grid(a.layers, b.layers, metric=metric, **chosen)
    return tidy(a, b, metric, config.analysis, score=np.asarray(scores))


def diagnose(side: Side, config: Config, position: int = 0) -> pd.DataFrame:
    """For each point, the share of rows whose k-th neighbour is tied, and SVCCA's rank.

    `position` is 0 or 1 as the side was a or b of its pair. It seeds the breaking of ties, so the
    right one reuses the neighbours that the comparison found.
    """
    search = neighbours.Search(seed=config.seed, **options("mutual_knn", config.analysis))
    find, dim = search.checked(_size(side)).find, config.analysis.svcca_dim
    truncates = any("dim" in registry.find(metric).settings for metric in config.metrics)

    def row(point: str) -> dict[str, Any]:
        x = side.layers[point]
        return {
            "point": point,
            "tied_share": np.asarray(find(x, position).tied).mean(),
            "rank": int(numerical_rank(x, dim=dim)) if truncates else np.nan,
        }

    # As in a grid, large layers fill the cores alone.
    large = any(x.size > LARGE_LAYER for x in side.layers.values())
    rows = list(map(row, side.layers)) if large else threads.concurrently(row, side.layers)
    return pd.DataFrame(rows).assign(model=side.model, state=side.state, seed=side.seed)


def raw_scores(calibration: pd.DataFrame) -> pd.DataFrame:
    """The rows of `calibration.csv` as those of `alignment.csv`, which has nothing of the null."""
    return calibration.drop(columns=["null", *STATISTICS], errors="ignore")


def by_metric(function: Callable[[str], Any], config: Config) -> list[Any]:
    """`function(metric)` for each metric, in threads. The kNN ones share one, and one search."""
    shared = [metric for metric in config.metrics if _finds_neighbours(metric)]
    batches = [shared, *([metric] for metric in config.metrics if metric not in shared)]
    done = threads.concurrently(lambda batch: {m: function(m) for m in batch}, batches)
    return [next(each[metric] for each in done if metric in each) for metric in config.metrics]


def against_chance(
    a: Side, b: Side, metric: str, null: Null, config: Config
) -> metrics.Calibration:
    """Every pair's score and chance level, from too few permutations to give a p-value."""
    chosen = options(metric, config.analysis, null.exclude)
    arguments = CHANCE_PERMUTATIONS, null.groups, null.blocks, config.seed
    scores = calibration.permuted_scores(a.layers, b.layers, metric, *arguments, **chosen)
    return calibration.summarise(scores, config.analysis.alpha, metric)


def averaged(
    replicates: Sequence[tuple[Side, Side]],
    metric: str,
    null: Null,
    config: Config,
    *,
    interval: bool = True,
    gain: bool = True,
) -> Headline:
    """The row of `calibration.csv` for the mean of some pairs that differ only in their seeds.

    `gain` prepares for a paired comparison with another row.
    """
    analysis, (a, b) = config.analysis, replicates[0]
    protocol = pairs.Protocol(
        metric,
        options(metric, analysis, null.exclude),
        groups=null.groups,
        blocks=null.blocks,
        seed=config.seed,
        permutations=analysis.permutations,
        alpha=analysis.alpha,
        subsamples=analysis.subsamples,
    )
    layers = [(x.layers, y.layers) for x, y in replicates]
    scored = pairs.score(layers, protocol, interval=interval, excess=gain)
    found = _described(a, b, scored, metric, null, analysis)
    if interval and (names := scored.calibration.best_names):
        # For the forms of CKA that rise as the rows get fewer, the score by unbiased HSIC.
        values = [registry.find(metric).unbiased_score(x[names[0]], y[names[1]]) for x, y in layers]
        found.row["unbiased"] = np.mean(values)
    return found


def undefined(a: Side, b: Side, metric: str, null: Null, config: Config) -> Headline:
    """The row of a pair that the metric cannot score."""
    scores = np.full((config.analysis.permutations + 1, len(a.layers), len(b.layers)), np.nan)
    scored = pairs.without_interval(calibration.summarise(scores, config.analysis.alpha, metric))
    return _described(a, b, scored, metric, null, config.analysis)


def _described(
    a: Side, b: Side, scored: pairs.Scored, metric: str, null: Null, analysis: Analysis
) -> Headline:
    result = scored.calibration
    point_a, point_b = result.best_names or (next(iter(a.layers)), next(iter(b.layers)))
    row = keys(a, b, metric, analysis) | {"point_a": point_a, "point_b": point_b, "null": null.name}
    row |= {name: getattr(result, name) for name in ("score", "chance", "p_value", "calibrated")}
    row |= {"low": scored.low, "high": scored.high, "unbiased": np.nan}
    return Headline(row, scored)


def calibrated(
    a: Side,
    b: Side,
    metric: str,
    null: Null,
    config: Config,
    *,
    interval: bool = True,
    gain: bool = True,
) -> Headline:
    return averaged([(a, b)], metric, null, config, interval=interval, gain=gain)


def as_tables(a: Side, b: Side, found: Headline, config: Config) -> dict[str, pd.DataFrame]:
    """A pair's rows of `alignment.csv` and `calibration.csv`, and the scores of its null."""
    result, metric = found.scored.calibration, found.row["metric"]
    grids = {"score": result.grid, "chance": result.grid_chance}
    null = {"metric": metric, "permutation": range(len(result.null)), "score": result.null}
    return {
        "alignment": tidy(a, b, metric, config.analysis, **grids),
        "calibration": pd.DataFrame([found.row]).assign(threshold=result.threshold),
        "null": pd.DataFrame(null),
    }


def headline(
    a: Side,
    b: Side,
    metric: str,
    null: Null,
    config: Config,
    *,
    interval: bool = True,
    choose_on: Bool[np.ndarray, " n"] | None = None,
) -> Headline:
    """Chooses the pair of points on some rows, and calibrates it on the others.

    The choice goes by each pair's excess over its own chance level. By default it is made on the
    first half of the rows.
    """
    if choose_on is None:
        first, second = np.array_split(np.arange(_size(a) // 2 * 2), 2)
    else:
        first, second = np.flatnonzero(choose_on), np.flatnonzero(~choose_on)
    i = j = 0
    if len(a.layers) * len(b.layers) > 1:
        trial = against_chance(a.take(first), b.take(first), metric, null.take(first), config)
        excess = np.nan_to_num(trial.grid - trial.grid_chance, nan=-np.inf)
        i, j = map(int, np.unravel_index(excess.argmax(), excess.shape))
    a, b = a.only(list(a.layers)[i]).take(second), b.only(list(b.layers)[j]).take(second)
    return calibrated(a, b, metric, null.take(second), config, interval=interval)


def with_gain(trained: Headline, untrained: Headline) -> dict[str, Any]:
    """The trained row, with its excess over chance less the untrained one's: a paired gain."""
    gain = trained.row["score"] - trained.row["chance"]
    gain -= untrained.row["score"] - untrained.row["chance"]
    first, second = (each.scored.of_excess.spreads for each in (trained, untrained))
    low, high = (first[0] - second[0]).interval(gain) if first and second else (np.nan, np.nan)
    return trained.row | {"gain": gain, "gain_low": low, "gain_high": high}
