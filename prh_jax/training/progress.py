"""What a user sees of training: a progress bar and TensorBoard scalars, from the leader alone."""

import contextlib
import os
from collections.abc import Callable, Iterator

from etils import epath
from tqdm import tqdm

from prh_jax import devices


@contextlib.contextmanager
def display(folder: epath.Path, start: int, total: int) -> Iterator[Callable[..., None]]:
    """Yields `show(step, **losses)`."""
    if not devices.is_leader() or start == total:
        yield lambda step, **losses: None
        return
    # Where PyTorch is installed this imports it, which takes seconds.
    from tensorboardX import SummaryWriter

    bar = tqdm(
        desc=folder.name, initial=start, total=total, unit="step", mininterval=1, disable=None
    )
    # Events past the checkpoint belong to a run that was killed, and are about to be repeated.
    writer = SummaryWriter(os.fspath(folder), purge_step=start + 1 if start else None)
    latest: dict[str, float] = {}

    def show(step: int, **losses: float) -> None:
        latest.update(losses)
        bar.set_postfix(latest, refresh=False)
        bar.update(step - bar.n)
        for name, value in losses.items():
            writer.add_scalar(name, value, step)

    with bar, writer:
        yield show
