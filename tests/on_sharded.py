"""The toolkit on sharded rows: `python -m on_sharded FOLDER [ADDRESS PROCESSES RANK]`."""

import json
import sys
from pathlib import Path

import jax
import numpy as np

import prh_jax
from prh_jax import metrics, probes
from prh_jax.backend import cluster

ROWS, WIDTH = 5900, 44


def features():
    rng = np.random.default_rng(0)
    a = rng.normal(size=(ROWS, WIDTH)) / np.arange(1, WIDTH + 1) + 3
    b = np.tanh(a - 3 + rng.normal(size=a.shape) / 8)
    a[100::200] = a[100]  # ties, on every device, take the last pass of the search
    return a.astype(np.float32), b.astype(np.float32)


class Watched:
    """An array that records which of its rows are read."""

    def __init__(self, x):
        self.x, self.shape, self.dtype, self.read = x, x.shape, x.dtype, []

    def __getitem__(self, rows):
        self.read += range(len(self.x))[rows]
        return self.x[rows]


def measure(divide):
    whole_a, whole_b = features()
    a, b, clips = divide(whole_a), divide(whole_b), np.arange(ROWS) // 20
    labels = (whole_a[:, :2] > 3).astype(int)
    found = {
        "neighbours": metrics.nearest_neighbors(a),
        "other_clips": metrics.nearest_neighbors(a, k=3, similarity="dot", exclude=clips),
        "tied_share": metrics.tied_share(a),
        "mutual_knn": metrics.mutual_knn(a, b),
        "cknna": metrics.cknna(a, b),
        "cka": metrics.cka(a, b),
        "rbf_cka": metrics.cka(a, b, kernel="rbf", unbiased=True),
        "cka_grid": metrics.layer_grid({"z": a, "y": b}, [whole_b], metric="unbiased_cka"),
    }
    for metric, count in {"mutual_knn": 4, "unbiased_cka": 4, "rbf_cka": 1}.items():
        null = {"permutations": count, "alpha": 0.5, "groups": labels[:, 0]}
        result = metrics.calibrate(a, b, metric=metric, **null)
        found[f"{metric} null"] = [result.score, *result.null]
    found["accuracy"] = probes.cross_validate(b, labels, folds=2, tolerance=1e-5).accuracy
    svm = probes.fit_linear_svm(b, labels[:, 0], loss="hinge", c=0.01, tolerance=1e-4)
    found |= {"weights": svm.weights, "converged": svm.converged, "predicted": svm.predict(b)}
    return {name: np.asarray(x).tolist() for name, x in found.items()}


if __name__ == "__main__":
    folder, *joining = sys.argv[1:]
    if joining:
        cluster.start_cluster(joining[0], int(joining[1]), int(joining[2]), detect=False)
    watched = Watched(features()[0])
    prh_jax.divide_rows(watched)
    found = measure(prh_jax.divide_rows) | {"read": sorted(watched.read)}
    (Path(folder) / f"found{jax.process_index()}.json").write_text(json.dumps(found))
