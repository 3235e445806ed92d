"""What a user sees of training: a progress bar and TensorBoard scalars, from process 0 only."""

import contextlib
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

from etils import epath
from tqdm import tqdm

from prh_jax.backend import cluster
from prh_jax.workdir import files


def say(message: str) -> None:
    if cluster.is_leader():
        print(message, file=sys.stderr, flush=True)


@contextlib.contextmanager
def _event_file(folder: epath.Path) -> Iterator[tuple[Any, Callable[[], None]]]:
    """Yields a TensorBoard writer, and a function that flushes it, and uploads it to a bucket."""
    # Where PyTorch is installed this imports it, which takes seconds.
    from tensorboardX.event_file_writer import EventsWriter

    with contextlib.ExitStack() as stack:
        local = folder
        if files.is_remote(folder):  # tensorboardX's own uploads are not retried
            local = epath.Path(stack.enter_context(tempfile.TemporaryDirectory()))
        local.mkdir(parents=True, exist_ok=True)
        # `SummaryWriter` writes from a thread, which a full disk kills; training then hangs.
        writer = stack.enter_context(contextlib.closing(EventsWriter(os.fspath(local / "events"))))

        def publish() -> None:
            writer.flush()
            if local != folder:
                (file,) = local.iterdir()
                files.write(folder / file.name, file.read_bytes())

        yield writer, publish


@contextlib.contextmanager
def display(folder: epath.Path, start: int, total: int) -> Iterator[Callable[..., None]]:
    """Yields `show(step, **losses)`, which advances the bar and logs the losses to TensorBoard."""
    if not cluster.is_leader():
        yield lambda step, **losses: None
        return
    from tensorboardX.proto.event_pb2 import Event, SessionLog
    from tensorboardX.summary import scalar

    bar = tqdm(
        desc=folder.name, initial=start, total=total, unit="step", mininterval=1, disable=None
    )
    latest: dict[str, float] = {}
    with bar, _event_file(folder) as (writer, publish):
        if start:
            # Tells TensorBoard to discard what a killed run logged after its last checkpoint.
            restart = SessionLog(status=SessionLog.START)
            writer.write_event(Event(wall_time=time.time(), step=start + 1, session_log=restart))

        def show(step: int, **losses: float) -> None:
            latest.update(losses)
            bar.set_postfix(latest, refresh=False)
            bar.update(step - bar.n)
            for name, value in losses.items():
                summary = scalar(name, value)
                writer.write_event(Event(wall_time=time.time(), step=step, summary=summary))
            if "eval_loss" in losses:
                publish()

        yield show
