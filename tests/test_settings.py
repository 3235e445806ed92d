import json

import numpy as np
import on_settings
import programs
import pytest

from prh_jax.settings.known_metrics import BUILT_IN


def found_under(setting, folder, devices):
    process = programs.start(setting, folder, devices=devices, module="on_settings")
    programs.finish(process, timeout=850)
    return json.loads((folder / "found.json").read_text())


def assert_same(found, expected):
    for name, value in expected.items():
        np.testing.assert_allclose(found[name], value, atol=1e-4, err_msg=name)


@pytest.mark.slow
def test_every_metric_and_probe_gives_the_same_with_64_bit_types_enabled(tmp_path):
    found = found_under("x64", tmp_path, devices=1)
    assert_same(found, on_settings.measure(names=BUILT_IN))


@pytest.mark.slow
def test_a_mesh_from_make_mesh_divides_the_work_and_runs_a_study(tmp_path):
    found, expected = found_under("make_mesh", tmp_path, devices=4), on_settings.measure()
    assert_same(found, expected)
    assert found["unset"] == pytest.approx([expected["cka"]] * 2, abs=1e-5)
    assert found["host"] == pytest.approx(expected["traced"], abs=1e-5)
    assert found["devices"] == 4 and found["divided"]
    assert programs.table(tmp_path / "study", "calibration").score.notna().any()
