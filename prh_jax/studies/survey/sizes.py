"""A coarse upper bound on the memory that a survey needs once its features are extracted."""

import math

from prh_jax.analysis import gallery, limits, mapping
from prh_jax.analysis.explanation import tables as explained
from prh_jax.analysis.limits import Need
from prh_jax.metrics.core import Job
from prh_jax.studies.survey.config import SurveyConfig

# How many pairs of layers usually score so near the best pair that their per-row terms are kept.
_CONTENDERS = 16


def check(config: SurveyConfig, n: int, widths: dict[str, tuple[int, ...]]) -> None:
    """Refuses a survey whose two largest models, of those whose `widths` are known, do not fit."""
    known = sorted((name for name in widths if widths[name]), key=lambda name: sum(widths[name]))
    if not known:
        return
    a, b = known[-2:][0], known[-1]
    job = Job(n, widths[a], widths[b], config.analysis.permutations + 1)
    what, remedy = f"{n:,} samples", "lower max_samples"
    needs = [
        limits.comparison(config, [job], what, remedy, where=f"{a} and {b}"),
        gallery.need(n, max(*widths[a], *widths[b]), config.analysis.k),
    ]
    if config.explain:
        needs.append(explained.need(n, max(*widths[a], *widths[b])))
    if config.map_kinds:
        needs.append(mapping.need(n, widths[a], widths[b]))
    # Both models' twins are held together, and one more as it was read, before it is preprocessed.
    copies = config.twins if config.untrained else 1
    features = 4 * n * (copies * sum(widths[a]) + (copies + 1) * sum(widths[b]))
    # Each pair, and each of its three controls, keeps about 60 bytes a sample for each contender.
    pairs = math.comb(len(widths), 2) * (1 + 3 * config.untrained) * len(config.metrics)
    held = features + pairs * _CONTENDERS * (60 * n + 2**17)
    limits.require_room(needs, [Need(f"Comparing {a} and {b} on {what}", remedy, held)])
