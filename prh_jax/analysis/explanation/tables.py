"""An explanation of a study's closest pair, as the tables `explained_*.csv`."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
import scipy

from prh_jax.analysis import alignment, explanation
from prh_jax.analysis.alignment import Null, Side
from prh_jax.analysis.explanation import Explanation
from prh_jax.analysis.limits import Need
from prh_jax.metrics.inputs import Indices
from prh_jax.metrics.intervals.spread import Sample
from prh_jax.metrics.neighbours import Search
from prh_jax.settings.common import Config
from prh_jax.workdir.tables import Tables

_SHOWN = 10
# A direction's end, when it is described in words, is this share of the samples.
_END_SHARE = 0.1
# A word marks a set of samples if its G statistic passes this, which one in 10,000 does by luck.
_MOST_WORDS, _MARKED = 6, 15.1


def _marking_words(rows: Indices, counts: Any, vocabulary: Sequence[str]) -> str:
    """The words that these samples' texts use far more than the others do."""
    has = counts > 0
    n, inside, overall = has.shape[0], has[rows].sum(axis=0), has.sum(axis=0)
    seen = np.array([inside, overall - inside], float).reshape(2, -1)
    sizes, rates = np.array([[len(rows)], [n - len(rows)]]), seen.sum(axis=0) / n
    cells = (seen, sizes * rates), (sizes - seen, sizes * (1 - rates))
    g = 2 * np.sum([scipy.special.rel_entr(*each) for each in cells], axis=(0, 1))
    g[seen[0] <= len(rows) * rates] = 0
    best = np.argsort(-g, kind="stable")[:_MOST_WORDS]
    return ", ".join(vocabulary[word] for word in best if g[word] > _MARKED)


def _sets(
    why: Explanation, a: np.ndarray, b: np.ndarray, seed: int
) -> Iterator[tuple[dict, Indices]]:
    """Each set of samples that a finding is about, the most typical first, with its keys."""
    count = max(round(_END_SHARE * len(a)), _SHOWN)
    # Many rows tie, as at no agreement. In their own order, a sorted file's first topic would lead.
    draws = np.random.default_rng(seed).random(len(a))

    def ends(keys: dict, places: np.ndarray) -> Iterator[tuple[dict, Indices]]:
        order = np.lexsort([draws, places])
        yield keys | {"end": "high"}, order[::-1][:count]
        yield keys | {"end": "low"}, order[:count]

    yield from ends(
        {"finding": "agreement", "kind": "shared", "place": 0}, why.rows["agreement"].to_numpy()
    )
    for kind, rows in why.directions.groupby("kind", sort=False):
        for place, row in enumerate(rows.itertuples()):
            sides = {"only_a": "a", "only_b": "b"}.get(kind, "ab")
            along = [{"a": a, "b": b}[x] @ getattr(row, f"vector_{x}") for x in sides]
            keys = {"finding": "direction", "kind": kind, "place": place}
            yield from ends(keys, np.sum([x / x.std() for x in along], axis=0))
    for kind in ("only_a", "only_b"):
        for place, rows in enumerate(getattr(why, kind)):
            yield {"finding": "group", "kind": kind, "place": place, "end": "all"}, rows


def of_pair(
    a: Side,
    b: Side,
    null: Null,
    config: Config,
    labels: dict[str, np.ndarray],
    ids: Sequence[Any],
    words: tuple[Any, Sequence[str]] | None = None,
) -> Tables:
    """Explains two sides of one layer each. There are no tables if the rows are too few.

    `words` are the counts of words in each sample's text, and the words themselves.
    """
    ((point_a, x),), ((point_b, y),) = a.layers.items(), b.layers.items()
    x, y, analysis, metric = np.asarray(x), np.asarray(y), config.analysis, config.metrics[0]
    sample = Sample(x, y, config.seed, None, null.blocks, null.exclude)
    if explanation.shortage(sample.units, analysis.k):
        return {}
    search = Search(seed=config.seed, **alignment.options("mutual_knn", analysis, null.exclude))
    options = alignment.options(metric, analysis, null.exclude)
    why = explanation.of_sample(
        sample, labels, search.checked(len(x)), analysis.alpha, metric, options
    )
    names, shown = np.asarray(ids).astype(str), []
    for keys, rows in _sets(why, x, y, config.seed):
        described = {"marked_by": _marking_words(rows, *words) if words else ""}
        shown += [keys | described | {"id": name} for name in names[rows[:_SHOWN]]]
    directions = why.directions[["kind", "correlation", "share_a", "share_b", "p_value"]]
    made = {
        "rows": why.to_frame().assign(id=names)[["id", "agreement", "only_a", "only_b"]],
        "labels": why.by_label,
        "groups": why.groups.rename(columns={"group": "place"}),
        "directions": directions.assign(place=directions.groupby("kind").cumcount()),
        "carriers": why.carriers.assign(metric=metric),
        "samples": pd.DataFrame(shown),
    }
    pair = {"model_a": a.model, "point_a": point_a, "model_b": b.model, "point_b": point_b}
    return {f"explained_{name}": table.assign(**pair) for name, table in made.items()}


def need(n: int, width: int, prefix: str = "") -> Need:
    """Copies of one layer, a float64 one among them, and both sides' principal components."""
    work = f"{prefix}Explaining {n:,} rows"
    return Need(work, "use fewer rows, or explain=false", n * (28 * width + 64 * min(width, 256)))
