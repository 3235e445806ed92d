"""A coarse upper bound on the memory of `compare`, from the shapes of the features."""

from collections.abc import Sequence

from prh_jax.analysis import gallery, limits, mapping, peak_memory
from prh_jax.analysis.explanation import tables as explained
from prh_jax.analysis.limits import Need
from prh_jax.maps.inputs import bytes_needed
from prh_jax.metrics.core import Job
from prh_jax.studies.compare.config import CompareConfig


def check(
    config: CompareConfig,
    n: int,
    widths_a: Sequence[int],
    widths_b: Sequence[int],
    where: str = "",
    classes: Sequence[int] = (),
    block: int = 1,
    quantities: int = 0,
) -> None:
    """Refuses a `compare` of features, already read, that a metric or the memory cannot take.

    `classes` holds the number of classes of each target to probe, and `block` is the number of
    rows in the largest block. `quantities` counts the continuous targets.
    """
    widths, prefix = (*widths_a, *widths_b), f"{where}: " if where else ""
    job = Job(n, tuple(widths_a), tuple(widths_b), config.analysis.permutations + 1)
    what, remedy = f"{n:,} rows of {len(widths)} layers", "use fewer rows or layers"
    stages = [
        limits.comparison(config, [job], what, remedy, where=where, block=block),
        gallery.need(n, max(widths), config.analysis.k, prefix),
    ]
    if classes:
        problems, folds = len(classes) * max(classes), config.num_folds
        size = max(peak_memory.probes(n, side, problems, folds) for side in (widths_a, widths_b))
        targets = f"{len(classes):,} target(s) of up to {max(classes):,} classes"
        work = f"{prefix}Probing {n:,} rows for {targets}"
        stages.append(Need(work, "use fewer rows, targets, classes or num_folds", device=size))
    if quantities:
        size = 2 * bytes_needed(n, max(widths), quantities)
        work = f"{prefix}Probing {n:,} rows for {quantities:,} continuous target(s)"
        stages.append(Need(work, "use fewer rows or targets", size))
    if config.explain:
        stages.append(explained.need(n, max(widths), prefix))
    if config.map_kinds:
        stages.append(mapping.need(n, widths_a, widths_b, prefix))
    preprocessed = Need(f"{prefix}Preprocessing {what}", remedy, 4 * n * sum(widths))
    limits.require_room(stages, [] if config.preprocess == "none" else [preprocessed])
