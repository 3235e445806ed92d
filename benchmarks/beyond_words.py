"""What DINOv2 and MiniLM share about Flickr8k that counts of the captions' words do not.

    python -m benchmarks.beyond_words --table flickr8k/captions.csv --survey runs/survey

It reads the features that a survey of those two models stored. docs/results.md has the findings.
"""

import argparse
import collections
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.model_selection import KFold

from prh_jax import analysis, maps, metrics

SEEDS, FOLDS = range(3), 5


def _stored(survey: Path, name: str, layer: str, ids: pd.Index) -> np.ndarray:
    (path,) = survey.glob(f"features/{name}-*.npz")
    with np.load(path) as saved:
        return pd.DataFrame(saved[layer], saved["ids"]).loc[ids].to_numpy()


def unexplained(x: np.ndarray, words: np.ndarray, seed: int) -> np.ndarray:
    """What is left of each row by a ridge map from the words, fitted on the other folds."""
    left = np.empty_like(x)
    for known, held in KFold(FOLDS, shuffle=True, random_state=seed).split(x):
        left[held] = x[held] - maps.fit(words[known], x[known]).transform(words[held])
    return left


def _neighbours(x: np.ndarray, seed: int) -> set[tuple[int, int]]:
    lists = np.asarray(metrics.nearest_neighbors(x, seed=seed)).tolist()
    return {(row, other) for row, others in enumerate(lists) for other in others}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--table", type=Path, required=True)
    parser.add_argument("--survey", type=Path, required=True)
    given = parser.parse_args()
    captions = pd.read_csv(given.table).groupby("image", sort=False)["caption"].first()
    photos = _stored(given.survey, "dinov2-small-trained", "final", captions.index)
    texts = {
        state: _stored(given.survey, f"all-MiniLM-L6-v2-{state}", "layer6", captions.index)
        for state in ("trained", "untrained")
    }
    counter = TfidfVectorizer(stop_words="english")
    words, names = counter.fit_transform(captions).toarray(), counter.get_feature_names_out()

    def commonest(rows: list[int]) -> str:
        return " ".join(names[np.argsort(-words[rows].sum(axis=0))[:4]])

    for seed in SEEDS:
        agreed = _neighbours(photos, seed) & _neighbours(texts["trained"], seed)
        missed = agreed - _neighbours(words, seed)
        apart = [pair for pair in agreed if words[pair[0]] @ words[pair[1]] == 0]
        print(
            f"seed {seed}: of {len(agreed)} neighbours that both models choose, the words miss "
            f"{len(missed) / len(agreed):.3f}, and {len(apart) / len(agreed):.3f} share no word"
        )
        swaps = collections.Counter(
            (x, y)
            for row, other in sorted(missed)
            for x in names[(words[row] > 0) & (words[other] == 0)]
            for y in names[(words[other] > 0) & (words[row] == 0)]
        )
        print("  their commonest changes of word:", swaps.most_common(8))
        left = unexplained(photos, words, seed)
        for state, x in texts.items():
            rest = unexplained(x, words, seed)
            found, why = metrics.calibrate(left, rest), analysis.explain(left, rest, seed=seed)
            print(f"  {state}, less the words: {found.score:.3f}, chance {found.chance:.3f}")
            for _, row in why.directions.query("kind == 'shared'").iterrows():
                ends = commonest(list(row["low_rows"])), commonest(list(row["high_rows"]))
                print(f"    r = {row['correlation']:.2f}: {ends[0]} / {ends[1]}")


if __name__ == "__main__":
    main()
