"""Runs a study at every point of a grid, then merges the tables and writes one report.

python -m prh_jax.sweep --config=tictactoe --sweep=seed=0,1,2 --sweep=model.width=32,64
"""

import collections
import json
import shlex
import signal
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

from absl import flags
from etils import epath

from prh_jax import cli
from prh_jax import workdir as stored
from prh_jax.backend import interrupt
from prh_jax.errors import Preempted, require
from prh_jax.settings import grid
from prh_jax.settings.common import TrainingConfig, walk
from prh_jax.workdir import bookkeeping, files, outputs, ownership, provenance

if TYPE_CHECKING:
    import pandas as pd

_SWEEP = flags.DEFINE_multi_string(
    "sweep", [], "Values to try: seed=0,1,2, or for a tuple 'dts=(1,2),(4,8)'"
)
_SHARD = flags.DEFINE_string("shard", "0/1", "i/n: run every n-th point from the i-th (from 0).")
_DRY_RUN = flags.DEFINE_bool("dry_run", False, "Print each point's command, and run nothing.")

PROGRAM = (sys.executable, "-m", "prh_jax.main")
FINISHED, UNFINISHED = "finished", "unfinished"
MIXED = "left out (its input files changed between points)"


def command(request: cli.Request, point: grid.Point) -> list[str]:
    overrides = request.overrides | point.values
    return [
        *PROGRAM,
        f"--config={request.spec}",
        *(
            f"--config.{name}={'true' if text is None else text}"
            for name, text in overrides.items()
        ),
        f"--workdir={epath.Path(request.workdir) / point.name}",
    ]


def launch(arguments: list[str]) -> int:
    """Runs a point and returns its exit status. A signal to the sweep stops the point first."""
    received: list[int] = []
    child = None

    def stop(number: int, _: object) -> None:
        received.append(number)
        if child is not None:
            # SIGTERM lets the point save a checkpoint. Ctrl-C kills it, which corrupts no file.
            (child.kill if number == signal.SIGINT else child.terminate)()

    previous = {number: signal.signal(number, stop) for number in (signal.SIGTERM, signal.SIGINT)}
    try:
        child = interrupt.start_deaf_to_ctrl_c(arguments)
        if received:
            stop(received[0], None)
        status = child.wait()
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    if signal.SIGINT in received:
        raise KeyboardInterrupt
    # A scheduler signals every process of a job, and the point may hear of it first.
    if received or status in (-signal.SIGTERM, 128 + signal.SIGTERM):
        raise Preempted
    return status


def _failure_file(point: grid.Point) -> str:
    return f"failures/{point.name}.txt"


def _table_files(folder: epath.Path) -> list[str]:
    results = stored.read_results(folder) or {"tables": []}
    return [f"{name}.csv" for name in sorted(results["tables"])]


def status(workdir: epath.Path, point: grid.Point) -> str:
    """Returns "finished", "unfinished", or how the point last failed, in any shard."""
    if failure := files.read(workdir / _failure_file(point)):
        return failure.decode()
    folder = workdir / point.name
    results = stored.read_results(folder) or {}
    expected = stored.describe(point.config) | {"complete": True, "code": provenance.code_digest()}
    is_intact = all(ownership.owns(folder, name) for name in _table_files(folder))
    return FINISHED if is_intact and expected.items() <= results.items() else UNFINISHED


def _data_settings(results: files.Json) -> str:
    """The settings that decide which data a point reads. Equal settings must give equal data."""
    settings = results["config"]
    # A survey's data include its untrained twins, which the seed draws.
    ignored = {"analysis", "metrics"} | (set() if results["study"] == "survey" else {"seed"})
    return json.dumps(
        settings.get("data") or {x: settings[x] for x in settings if x not in ignored}
    )


def _wrote_its_own_inputs(results: files.Json) -> bool:
    """Whether a point ran a built-in example, whose files differ in their paths and times."""
    field = {"survey": "models", "trajectory": "checkpoints"}.get(results["study"])
    return field is not None and not results["config"][field]


def _statuses(workdir: epath.Path, points: Sequence[grid.Point]) -> list[str]:
    """Each point's `status`, or `MIXED` if a file changed between its run and another point's."""
    statuses = {point.name: status(workdir, point) for point in points}
    data_read: dict[str, dict[str, str]] = collections.defaultdict(dict)
    for name, state in statuses.items():
        results = stored.read_results(workdir / name)
        if state == FINISHED and results and not _wrote_its_own_inputs(results):
            data_read[_data_settings(results)][name] = results["data"]
    for by_point in data_read.values():
        if len(set(by_point.values())) > 1:
            statuses |= dict.fromkeys(by_point, MIXED)
    return list(statuses.values())


def _may_be_stale(workdir: epath.Path, point: grid.Point) -> bool:
    """Whether a finished point must run again, since the user's files or code may have changed.

    The new run retrains nothing, and fails if its models were trained on other data.
    """
    results = stored.read_results(workdir / point.name)
    names_files = any(name == "data.path" and value for name, _, value in walk(point.config))
    reads_files = names_files or not isinstance(point.config, TrainingConfig)
    return reads_files or bool(results and results["own_code"])


def _labelled(table: "pd.DataFrame", point: grid.Point) -> "pd.DataFrame":
    """A point's table, with its name and the values of its swept fields as the first columns."""
    import pandas as pd

    typed = {name: value for name, _, value in walk(point.config)}
    columns: dict[str, object] = {"run": point.name}
    for field, text in point.values.items():
        value = text if isinstance(typed[field], tuple) else typed[field]
        columns[f"config.{field}" if field in table else field] = value
    return pd.concat([pd.DataFrame(columns, index=table.index), table], axis=1)


def _keep_if_scores_go(workdir: epath.Path, summary: str) -> None:
    """Copies the last merge to `earlier/`, if it has a score that the new `summary` lacks."""
    before = (files.read(workdir / "summary.csv") or b"").decode()
    if not set(before.splitlines()) <= set(summary.splitlines()):
        print(f"note: The earlier tables are kept: {outputs.keep(workdir)}", file=sys.stderr)


def _write_merge(workdir: epath.Path, points: Sequence[grid.Point], statuses: list[str]) -> None:
    # Imported here, so that --help, --dry_run and an early Ctrl-C do not wait seconds for them.
    import pandas as pd

    from prh_jax.reporting import sweep as report
    from prh_jax.workdir import tables

    merged = tables.concat(
        [
            {
                name: _labelled(tables.read(workdir / point.name / name), point)
                for name in _table_files(workdir / point.name)
            }
            for point, state in zip(points, statuses, strict=True)
            if state == FINISHED
        ]
    )
    runs = pd.DataFrame([{"run": point.name, **point.values} for point in points])
    merged["runs.csv"] = runs.assign(status=statuses)
    record = {
        "study": points[0].config.study,
        "format_version": stored.FORMAT_VERSION,
        "tables": list(merged),
    }
    contents = {name: tables.dumps(table) for name, table in merged.items()}
    _keep_if_scores_go(workdir, contents.get("summary.csv", ""))
    ownership.write(workdir, {"sweep.json": files.to_json(record)} | contents)
    ownership.remove(workdir, *set(ownership.recorded(workdir, "*.csv")) - set(merged))
    report.write(workdir, points[0].config.study, merged["runs.csv"], merged.get("summary.csv"))


def merge(workdir: epath.Path, points: Sequence[grid.Point]) -> list[str]:
    """Merges the finished points of every shard, and returns each point's status."""
    written = None
    # Another shard may finish and merge while this one writes. Looking again after each write
    # leaves the newest state on disk without a lock, which a bucket could not give.
    while (statuses := _statuses(workdir, points)) != written:
        _write_merge(workdir, points, statuses)
        written = statuses
    return statuses


def run(request: cli.Request, axes: Sequence[str], shard: str = "0/1", dry: bool = False) -> int:
    """Runs a shard's unfinished points. Returns 1 if any of them failed, and otherwise 0."""
    points = grid.expand(request.settings, axes)
    own = grid.shard(points, shard)
    for field in points[0].values:
        require(
            field not in request.overrides,
            f"{field} is both swept and set by --config.{field}; leave one out.",
        )
    workdir = epath.Path(request.workdir)
    require(
        not bookkeeping.read(workdir, "config.json") and not stored.read_results(workdir),
        f"{workdir} holds a single run; give the sweep another --workdir.",
    )
    if dry:
        for point in own:
            print(shlex.join(command(request, point)))
        return 0

    stored.prepare(workdir)
    ownership.require_free(workdir, "sweep.json", "runs.csv", *stored.COMMON_OUTPUTS)
    for point in own:
        stored.require_resumable(workdir / point.name, point.config)
    failed = []
    for number, point in enumerate(own, 1):
        done = status(workdir, point) == FINISHED
        print(f"[{number}/{len(own)}] {point.name}{': finished before' * done}", flush=True)
        if done and not _may_be_stale(workdir, point):
            continue
        # The last outcome is withdrawn first, so that a run which never ends leaves no old score.
        bookkeeping.mark_incomplete(workdir / point.name)
        ownership.remove(workdir, _failure_file(point))
        code = launch(command(request, point))
        if code == 0:  # A second sweep may have failed on this point meanwhile, for its lock.
            ownership.remove(workdir, _failure_file(point))
        else:
            cause = f"signal {-code}" if code < 0 else f"exit status {code}"
            ownership.write(workdir, {_failure_file(point): f"failed ({cause})"})
            failed.append(point.name)
    statuses = merge(workdir, points)
    print(f"{statuses.count(FINISHED)} of {len(points)} points finished: {workdir / 'report.html'}")
    if failed:
        print(f"error: {'; '.join(failed)} failed; see the messages above.", file=sys.stderr)
    mixed = [x.name for x, state in zip(points, statuses, strict=True) if state == MIXED]
    require(
        not mixed,
        f"The input files changed between the points {'; '.join(mixed)}, so those are not merged. "
        "Run every shard again on the same files, or choose another --workdir.",
    )
    return 1 if failed else 0


def main(request: cli.Request) -> int:
    return run(request, _SWEEP.value, _SHARD.value, _DRY_RUN.value)


if __name__ == "__main__":
    cli.run(main, workdir_suffix="-sweep")
