"""What every training study's workdir must hold."""

import json
import re

import numpy as np
import programs

SIDES = [f"{name}_{side}" for name in ("model", "state", "seed", "point") for side in "ab"]
ALIGNMENT = [*SIDES, "readout", "metric", "k", "n"]
CONTRACT = {
    "training": (["model", "seed", "step"], ["train_loss", "eval_loss"]),
    "probes": (
        ["model", "state", "seed", "readout", "point", "target", "cell", "folds"],
        ["accuracy", "majority"],
    ),
    "alignment": (ALIGNMENT, ["score"]),
    "calibration": (
        [*ALIGNMENT, "null"],
        ["score", "chance", "p_value", "calibrated", "low", "high"],
    ),
}


def check_contract(workdir, names, more_keys=()):
    for name in names:
        keys, values = CONTRACT[name]
        table = programs.table(workdir, name)
        assert set(keys + values) <= set(table), name
        assert not table.duplicated([*keys, *(key for key in more_keys if key in table)]).any()
    results = json.loads((workdir / "results.json").read_text())
    assert results["format_version"] == 1 and results["complete"]
    assert results["headline"] and results["seconds"] and results["devices"]
    page = (workdir / "report.html").read_text()
    sources = re.findall(r'(?:src|href)="(.{10})', page)
    assert sources == ["data:image"] * len(list((workdir / "figures").glob("*.png")))
    saved = {path.name for path in (workdir / "figures").iterdir()}
    assert saved == {name[:-3] + suffix for name in saved for suffix in ("png", "pdf")}
    return page


def check_two_processes(one, workdir, *flags):
    """Runs the study as two processes of one device each, and compares it with `one`."""
    flags = (
        *flags,
        f"--workdir={workdir}",
        f"--coordinator_address={programs.free_address()}",
        "--num_processes=2",
    )
    leader, other = (programs.start(*flags, f"--process_id={rank}") for rank in range(2))
    try:
        assert "Report:" in programs.finish(leader)[0]
        assert "Report:" not in programs.finish(other)[0]
    finally:
        other.kill()
    results = json.loads((workdir / "results.json").read_text())
    assert (results["processes"], len(results["devices"])) == (2, 2)
    for name, tolerance in (("training", 1e-4), ("alignment", 0.005), ("calibration", 0.005)):
        two, expected = programs.table(workdir, name), programs.table(one, name)
        if "metric" in two:
            expected = expected[expected["metric"].isin(two["metric"])].reset_index(drop=True)
        columns = CONTRACT[name][1][:2]
        np.testing.assert_allclose(two[columns], expected[columns], atol=tolerance, err_msg=name)
