"""Results as labelled DataFrames and plots."""

import numpy as np
import pytest
from matplotlib.figure import Figure

from prh_jax import maps, metrics, probes

X, NOISE = np.random.default_rng(0).normal(size=(2, 100, 4))


def axes():
    return Figure().subplots()


def test_a_calibration_names_its_layers():
    found = metrics.calibrate({"noise": NOISE, "$top$": X}, [X, NOISE[::-1], X[::-1]], metric="cka")
    frame = found.to_frame().set_index(["point_a", "point_b"])
    assert len(frame) == 6 and list(frame.index[frame["best"]]) == [("$top$", 0)]
    assert frame["score"]["noise", 2] == pytest.approx(float(metrics.cka(NOISE, X[::-1])), abs=1e-6)
    drawn = found.plot(axes())
    assert [x.get_text() for x in drawn.get_yticklabels()] == ["noise", "$top$"]
    np.testing.assert_allclose(
        drawn.images[0].get_array().ravel(), frame["score"] - frame["chance"]
    )


def test_intervals_stack_on_one_plot():
    found, ax = metrics.interval({"a": X}, {"b": X + NOISE}, "cka"), axes()
    assert found.to_frame().iloc[0].tolist() == ["a", "b", found.score, found.low, found.high]
    lead = metrics.difference(X, X + NOISE, NOISE, "cka")
    assert lead.to_frame()["p_value"].item() == lead.p_value
    assert lead.plot(found.plot(ax)) is ax
    assert [x.get_text() for x in ax.get_yticklabels()] == ["a and b", "a − b"]
    ends = ax.containers[1].lines[2][0].get_segments()[0][:, 0]
    assert ends == pytest.approx([lead.low, lead.high])


def test_cross_validations_have_a_row_for_each_fold():
    mapped = maps.cross_validate(X, X + NOISE, folds=2)
    assert mapped.to_frame().query("k == 5")["recall"].tolist() == mapped.recall[5].tolist()
    probed = probes.cross_validate(X, (X + NOISE)[:, :3] > 0, folds=2)
    frame = probed.to_frame()
    np.testing.assert_array_equal(
        frame.pivot(index="fold", columns="target")["accuracy"], probed.accuracy
    )
    np.testing.assert_array_equal(probed.plot(axes()).lines[0].get_ydata(), frame["accuracy"])
    assert mapped.plot(axes()).get_ylabel() == "recall"
