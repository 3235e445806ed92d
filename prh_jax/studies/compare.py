"""How alike are two sets of features that someone brings?"""

import warnings
import zlib

import numpy as np
import pandas as pd
from etils import epath

from prh_jax import metrics
from prh_jax.config import CompareConfig
from prh_jax.data import features
from prh_jax.data.features import Features, RowLabels
from prh_jax.errors import UserError, require
from prh_jax.metrics import knn, permutations
from prh_jax.studies import alignment, probing
from prh_jax.studies.alignment import Null, Side
from prh_jax.studies.runs import open_run
from prh_jax.tables import Tables

# k = n / 100 makes the neighbour lists quadratic in the gallery.
_LARGEST_GALLERY = 32_768


def run(config: CompareConfig, workdir: epath.PathLike) -> None:
    with open_run(config, workdir) as run:
        with run.timed("read"):
            pair = features.read_pair(config.a, config.b)
            names = ("labels", "groups", "blocks")
            labels = {
                n: features.read_row_labels(getattr(config, n), pair[0])
                for n in names
                if getattr(config, n)
            }
            null = _null(labels, len(pair[0]), config)
            _check(pair, labels, config)
            a, b = _sides(pair, config)
        run.use_data(_fingerprint([a, b], labels))
        for side in pair:
            if len(side) < side.num_stored:
                run.note(
                    f"Left out {side.num_stored - len(side)} rows of {side.path}: no matching id."
                )

        parts = [run.stage(metric, _align, a, b, metric, null, config) for metric in config.metrics]
        best = parts[0]["calibration"].iloc[0]
        parts.append(
            run.stage(
                "gallery sizes",
                _gallery_sizes,
                a.layers[best.point_a],
                b.layers[best.point_b],
                config,
            )
        )
        parts.append(run.stage("diagnostics", _diagnose, [a, b], config))
        if "labels" in labels:
            parts.append(run.stage("probes", _probe, [a, b], labels["labels"], null, config))
        run.finish(parts)


def _null(labels: dict[str, RowLabels], n: int, config: CompareConfig) -> Null:
    given = {name: labels[name].joint for name in ("groups", "blocks") if name in labels}
    null = Null("+".join(given) or "rows", **given)
    try:
        with warnings.catch_warnings(action="ignore"):
            permutations.draw(n, 1, null.groups, null.blocks, config.seed)
    except ValueError as error:
        raise UserError(
            f"{' and '.join(getattr(config, name) for name in given)}: {error}"
        ) from None
    return null


def _check(
    pair: tuple[Features, Features], labels: dict[str, RowLabels], config: CompareConfig
) -> None:
    where, n = f"{pair[0].path} and {pair[1].path}", len(pair[0])
    require(
        config.analysis.k < n - 1,
        f"{where} have {n} paired rows: too few rows for analysis.k={config.analysis.k}; give "
        "more, or lower it.",
    )
    widths_a, widths_b = ([x.shape[1] for x in side.layers.values()] for side in pair)
    alignment.check_size(config, n, widths_a, widths_b, where)
    units = len(np.unique(labels["blocks"].joint)) if "blocks" in labels else n
    require(
        "labels" not in labels or config.num_folds <= units,
        f"num_folds={config.num_folds} exceeds the {units} rows or blocks of {where}; lower it.",
    )


def _sides(pair: tuple[Features, Features], config: CompareConfig) -> list[Side]:
    names = [epath.Path(side.path).name for side in pair]
    names = names if names[0] != names[1] else [f"a: {names[0]}", f"b: {names[1]}"]
    ready = map(features.platonic_preprocess, pair) if config.preprocess == "platonic" else pair
    return [
        Side(name, "trained", config.seed, side.layers)
        for name, side in zip(names, ready, strict=True)
    ]


def _fingerprint(sides: list[Side], labels: dict[str, RowLabels]) -> str:
    arrays = [*(each for side in sides for each in side.layers.items())]
    arrays += [(str(given.names), given.codes) for given in labels.values()]
    summary = [(name, x.shape, zlib.crc32(np.ascontiguousarray(x).data)) for name, x in arrays]
    return f"{zlib.crc32(str(summary).encode()):08x}"


def _align(a: Side, b: Side, metric: str, null: Null, config: CompareConfig) -> Tables:
    """The grid, and its maximum against the maximum of every permuted grid."""
    result = alignment.against_chance(a, b, metric, null, config, config.analysis.permutations)
    row = alignment.describe(a, b, result, metric, null, config).row
    grid = alignment.tidy(
        a, b, metric, config.analysis, score=result.grid, chance=result.grid_chance
    )
    headline = {f"{metric}, best pair": result.score, f"{metric}, calibrated": result.calibrated}
    return {
        "alignment": grid.assign(readout="given"),
        "calibration": pd.DataFrame([row]).assign(readout="given", threshold=result.threshold),
        "null": pd.DataFrame(
            {"metric": metric, "permutation": range(len(result.null)), "score": result.null}
        ),
        "summary": pd.DataFrame(
            {"quantity": list(headline), "seed": config.seed, "value": list(headline.values())}
        ),
    }


def _gallery_sizes(a: np.ndarray, b: np.ndarray, config: CompareConfig) -> Tables:
    """Mutual kNN on nested random galleries, with k fixed and with k a hundredth of the gallery."""
    order = np.random.default_rng(config.seed).permutation(len(a))[:_LARGEST_GALLERY]
    sizes = [len(order) >> halvings for halvings in (4, 3, 2, 1)]
    rows = []
    for n in [*(size for size in sizes if size >= max(100, 2 * config.analysis.k)), len(order)]:
        ks = {"fixed": config.analysis.k, "n/100": max(1, round(n / 100))}
        options = alignment.options("mutual_knn", config.analysis)
        options["k"] = max(ks.values())
        lists = [
            np.asarray(metrics.nearest_neighbors(x[order[:n]], seed=config.seed + side, **options))
            for side, x in enumerate((a, b))
        ]
        for rule, k in ks.items():
            score = float(knn.overlap(lists[0][:, :k], lists[1][:, :k]).mean())
            rows.append({"rule": rule, "n": n, "k": k, "score": score, "chance": k / (n - 1)})
    return {"gallery_sizes": pd.DataFrame(rows)}


def _diagnose(sides: list[Side], config: CompareConfig) -> Tables:
    return {"diagnostics": pd.concat([alignment.diagnose(side, config) for side in sides])}


def _probe(sides: list[Side], labels: RowLabels, null: Null, config: CompareConfig) -> Tables:
    table = pd.concat(
        [
            probing.probe_points(side, labels.codes, null.blocks, config.num_folds, 1.0)
            for side in sides
        ]
    )
    return {
        "probes": table.assign(readout="given", target=np.array(labels.names)[table["cell"] - 1])
    }
