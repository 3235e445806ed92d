import numpy as np
import oracles
import pytest

from prh_jax.analysis import Comparison, Representation, alignment
from prh_jax.config import Analysis

QUICK = Analysis(permutations=19)
A, B = oracles.related(0, 400)
NOISE = np.random.default_rng(0).normal(size=(3, 400, 12))


@pytest.mark.slow
def test_every_control_is_scored_on_the_rows_that_did_not_choose():
    first = np.arange(400) % 4 == 0
    a = Representation("a", {"noise": NOISE[0], "top": A}, {"top": NOISE[1]}, inputs=A[:, :3])
    b = Representation("b", {"top": B}, {"top": NOISE[2]}, inputs=B[:, :3])
    table = Comparison("cka", choose_on=first, settings=QUICK).headline(a, b)
    pairs = (A, B), NOISE[1:], (A[:, :3], B[:, :3])
    expected = [oracles.cka(x[~first], y[~first]) for x, y in pairs]
    assert table["score"].tolist() == pytest.approx(expected, abs=1e-5)
    assert table["model_a"].tolist() == ["a", "a", "a_inputs"] and (table["n"] == 300).all()
    excess, trained = table["score"] - table["chance"], table.iloc[0]
    assert trained["gain"] == pytest.approx(excess[0] - excess[1])
    assert 0 < trained["gain_low"] < trained["gain"] < trained["gain_high"]


def test_single_layers_use_every_row_and_a_control_needs_both_sides():
    a, b = Representation("a", {"x": A}, untrained={"x": NOISE[0]}), Representation("b", {"y": B})
    (row,) = Comparison("cka", settings=QUICK).headline(a, b).to_dict("records")
    assert row["score"] == pytest.approx(oracles.cka(A, B), abs=1e-5) and "gain" not in row


def test_a_clip_is_never_split_between_choosing_and_scoring(monkeypatch):
    chosen, headline, clip = [], alignment.headline, np.arange(400) // 10
    monkeypatch.setattr(
        alignment, "headline", lambda *x, **k: chosen.append(k["choose_on"]) or headline(*x, **k)
    )
    a, b = Representation("a", {"noise": NOISE[0], "x": A}), Representation("b", {"y": B})
    comparison = Comparison("cka", blocks=[f"clip {i}" for i in clip], settings=QUICK)
    assert comparison.headline(a, b).equals(comparison.headline(a, b))
    (rows,) = chosen  # the second call repeated nothing
    assert sorted(np.bincount(clip, rows)) == [0] * 20 + [10] * 20


@pytest.mark.parametrize(
    ("options", "layers", "message"),
    [
        ({}, {"x": A[:399]}, "from 399 to 400 rows"),
        ({}, A, "must be a dict"),
        ({"choose_on": [0, 1]}, {"x": A, "y": A}, "400 booleans"),
        ({"groups": [0, 1]}, {"x": A}, "one label a row"),
        ({"metric": "cka", "exclude": np.arange(400)}, {"x": A}, "pass the labels as blocks"),
        ({"metric": "ckaa"}, {"x": A}, "ckaa"),
    ],
)
def test_mistakes_are_named(options, layers, message):
    with pytest.raises(ValueError, match=message):
        Comparison(**options).headline(Representation("a", layers), Representation("b", {"y": B}))
