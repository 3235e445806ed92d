"""Where two representations agree, and what each has that the other lacks. See docs/explain.md."""

import dataclasses
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from prh_jax import arrays, notebook
from prh_jax.analysis.explanation import by_label, carriers, directions, groups
from prh_jax.analysis.explanation.halves import Halves
from prh_jax.metrics import inputs, permutations, repeats, reuse
from prh_jax.metrics.inputs import Indices
from prh_jax.metrics.intervals import neighbour_terms
from prh_jax.metrics.intervals.spread import Sample
from prh_jax.metrics.neighbours import Search

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_FEWEST_ROWS, _FEWEST_UNITS = 64, 20
_GROUP_COLUMNS = ["kind", "group", "n", "cohesion_a", "cohesion_b", "chance", "p_value"]


@dataclasses.dataclass(frozen=True)
class Explanation:
    """What `explain` returns. Groups and directions are listed only if held-out rows confirm them.

    Attributes:
        rows: Each sample's `agreement`: the share of its k neighbours that both models choose.
        by_label: For each `column` and `label`: its `n` rows, their mean agreement as `score`, its
            `chance` level, and a 95% interval from `low` to `high`. `p_value` tests whether the
            score differs from that of all rows, with Holm's correction.
        only_a: Groups of rows that are close in `a` alone, the strongest first. Each is an array
            of row numbers, the most central first.
        only_b: The same for `b`.
        groups: For each of those, its `kind` ("only_a" or "only_b"), its place in that list as
            `group`, `n` and `p_value`. `cohesion_a` and `cohesion_b` are the share of its rows'
            neighbours that are in it too, and `chance` is that share for a random group.
        directions: A row for each direction, whose `kind` is "shared", "only_a" or "only_b". It has
            a unit vector in each model that holds it (`vector_a`, `vector_b`), with that model's
            share of variance (`share_a`, `share_b`); the ten samples at each end (`low_rows`,
            `high_rows`); the held-out `correlation` with the other model; and `p_value`.
        carriers: The `share` of the alignment above chance that each simple `cause` accounts for.
            Its `kind` is "unit", "norm" (of the rows of "a" or "b") or "column".
    """

    rows: pd.DataFrame
    by_label: pd.DataFrame
    only_a: list[Indices]
    only_b: list[Indices]
    groups: pd.DataFrame
    directions: pd.DataFrame
    carriers: pd.DataFrame

    def to_frame(self) -> pd.DataFrame:
        """`rows`, with each sample's group in `only_a` and in `only_b`, or -1."""
        places = {kind: np.full(len(self.rows), -1) for kind in ("only_a", "only_b")}
        for kind, column in places.items():
            for place, rows in reversed(list(enumerate(getattr(self, kind)))):
                column[rows] = place
        return self.rows.assign(**places)

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draws each label's agreement with its interval, or else how many rows agree how much."""
        labelled = self.by_label.dropna(subset="low")
        if labelled.empty:
            return notebook.counts(ax, self.rows["agreement"].value_counts().sort_index())
        for _, row in labelled.iterrows():
            name = f"{row['column']}: {row['label']}"
            ax = notebook.interval(ax, name, row["score"], row["low"], row["high"], "agreement")
        assert ax is not None
        return ax


def shortage(units: permutations.Codes, k: int) -> str:
    """Why rows of these units are too few to explain, or "" if they are enough."""
    sizes, needed = np.bincount(units), max(_FEWEST_ROWS, 4 * k)
    if len(units) < needed:
        return f"{len(units):,} rows are too few to explain with k={k}; give at least {needed:,}."
    if len(sizes) < _FEWEST_UNITS or 4 * sizes.max() > len(units):
        return (
            f"{len(sizes):,} blocks or distinct rows, the largest of {sizes.max():,} rows, are too "
            f"few to explain; give at least {_FEWEST_UNITS}, none with over a quarter of the rows."
        )
    return ""


def _groups(
    sample: Sample, search: Search, halves: Halves, alpha: float, rng: np.random.Generator
) -> tuple[dict[str, list[Indices]], pd.DataFrame]:
    # A block's own rows would fill each other's lists, and hide which other rows are near.
    if sample.unit_count < len(sample.a):
        search = dataclasses.replace(search, exclude=sample.units).checked(len(sample.a))
    of_a, of_b = (np.asarray(search.find(x, i).indices) for i, x in enumerate((sample.a, sample.b)))
    found = {
        "only_a": groups.close_in_one(sample.a, (of_a, of_b), search, halves, alpha, rng),
        "only_b": groups.close_in_one(sample.b, (of_b, of_a), search, halves, alpha, rng),
    }
    table = []
    for kind, listed in found.items():
        for place, (rows, here, there, p_value) in enumerate(listed):
            cohesion = (here, there) if kind == "only_a" else (there, here)
            chance = (len(rows) - 1) / (len(sample.a) - 1)
            table.append((kind, place, len(rows), *cohesion, chance, p_value))
    members = {kind: [group.rows for group in listed] for kind, listed in found.items()}
    return members, pd.DataFrame(table, columns=_GROUP_COLUMNS)


def of_sample(
    sample: Sample, labels: Any, search: Search, alpha: float, metric: str, options: dict[str, Any]
) -> Explanation:
    """`explain`, for checked inputs. `carriers` go by `metric`, with its `options`."""
    columns, rng = by_label.as_columns(labels, len(sample.a)), np.random.default_rng(sample.seed)
    halves = Halves.of(sample.units, rng)
    with reuse.neighbours_remembered():
        overlaps = neighbour_terms.overlaps(sample, search)
        members, described = _groups(sample, search, halves, alpha, rng)
        causes = carriers.table(sample, columns, metric, options)
    return Explanation(
        rows=pd.DataFrame({"agreement": overlaps.own.round(12)}),
        by_label=by_label.table(columns, sample, overlaps, search.k),
        only_a=members["only_a"],
        only_b=members["only_b"],
        groups=described,
        directions=directions.table(sample.a, sample.b, halves, alpha, rng),
        carriers=causes,
    )


@arrays.with_checked_options
def explain(
    a: Float[Any, "n da"],
    b: Float[Any, "n db"],
    labels: Any = None,
    k: int = 10,
    *,
    similarity: str = "cosine",
    center: bool = False,
    blocks: Any = None,
    exclude: Any = None,
    alpha: float = 0.05,
    seed: int = 0,
) -> Explanation:
    """Says what two layers agree about, and what one of them sees that the other does not.

    Groups and directions are found on half of the rows, and kept only if the other half confirms
    them. No n x n matrix is held.

    Args:
        a: One layer, with a row for each sample.
        b: The same samples in another layer.
        labels: A label for each row, or a dict or a DataFrame of several such columns. Floats with
            over 20 values are a quantity, such as a length, and are cut into five ranges.
        k: How many neighbours each row has.
        similarity: What makes rows near: "cosine", "dot" or "euclidean".
        center: Whether to subtract the mean row before finding neighbours.
        blocks: A label for each row. Rows that share one count as one draw, and stay in one half.
            Repeated rows are made a block without it.
        exclude: A label for each row. A row's neighbours never share its label.
        alpha: The level of the tests.
        seed: Fixes the halves, the clusters and the order of ties.

    Returns:
        An `Explanation`.

    Raises:
        ValueError: For under 64 rows, 4 k rows or 20 blocks, and for features that are not finite.

    Example:
        >>> rng = np.random.default_rng(0)
        >>> a, b = rng.normal(size=(600, 4)) @ rng.normal(size=(2, 4, 32))
        >>> a[:60] = 3 + rng.normal(size=(60, 32))  # a sees these rows as one kind of thing
        >>> why = explain(a, b)
        >>> sorted(why.only_a[0].tolist()) == list(range(60)), why.only_b
        (True, [])
    """
    if not 0 < alpha < 1:
        raise ValueError(f"alpha={alpha} is impossible; it must lie between 0 and 1.")
    matrices = {name: np.asarray(x) for name, x in inputs.as_matrices({"a": a, "b": b}).items()}
    inputs.require_finite(matrices)
    a, b = (x.astype(np.promote_types(x.dtype, np.float32), copy=False) for x in matrices.values())
    options: dict[str, Any] = {"k": k, "similarity": similarity, "center": center}
    _, blocks, options["exclude"] = permutations.label_codes(len(a), None, blocks, exclude)
    blocks = repeats.blocks_for({"a": a, "b": b}, "mutual_knn", None, blocks, options)
    sample = Sample(a, b, seed, None, blocks, options["exclude"])
    if reason := shortage(sample.units, k):
        raise ValueError(reason)
    search = Search(seed=seed, **options).checked(len(a))
    return of_sample(sample, labels, search, alpha, "mutual_knn", options)
