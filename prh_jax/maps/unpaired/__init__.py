"""A map between two spaces whose rows are different samples. See docs/translate.md."""

import dataclasses
import itertools
import warnings
from typing import Any

import jax
import numpy as np
from jaxtyping import Float
from tqdm import tqdm

from prh_jax import arrays
from prh_jax.maps import inputs
from prh_jax.maps.linear_map import LinearMap
from prh_jax.maps.unpaired import rivals, starts
from prh_jax.maps.unpaired.rotations import Rotation, Rows
from prh_jax.maps.unpaired.spaces import Space
from prh_jax.maps.unpaired.starts import Start

# Each round adds a start on each half of the rows, until two of them are `_SETTLED`.
_ROUNDS, _SETTLED = 3, 0.9


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class UnpairedMap(LinearMap):
    """What `fit_unpaired` returns: a `LinearMap`, with its own judgement of itself.

    Attributes:
        mean_a: As in `LinearMap`.
        mean_b: As in `LinearMap`.
        directions: The principal axes of `a` that the map reads, [d_a, rank].
        coefficients: Where it sends each of them, [rank, d_b].
        penalty: NaN, since the map is orthogonal.
        agreement: The share of up to 1,000 rows that the best-fitting start and another translate
            alike: a row's translation by one is nearest to its own translation by the other.
            If a rival, such as a mirror image, fits no worse, that counts as the other start.
        trusted: Whether `agreement` is at least 0.75, and both starts fit rows that they had not
            seen better than their negatives do.
    """

    agreement: float
    trusted: bool

    def reversed(self) -> "UnpairedMap":
        """The map from b's space to a's."""
        scale = np.linalg.norm(self.coefficients, 2)
        return dataclasses.replace(
            self,
            mean_a=self.mean_b,
            mean_b=self.mean_a,
            directions=self.coefficients.T / scale,
            coefficients=self.directions.T / scale,
        )


def _as_pairs(pairs: Any, a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The features of the true pairs, on each side."""
    if pairs is None or len(pairs) == 0:
        return a[:0], b[:0]
    if len(pairs) == 2 and np.ndim(pairs[0]) == 2:
        x, y = (inputs.as_matrix(pairs[i], f"pairs[{i}]", least_rows=0) for i in (0, 1))
        if (x.shape, y.shape) != ((len(x), a.shape[1]), (len(x), b.shape[1])):
            raise ValueError(
                f"pairs has shapes {x.shape} and {y.shape}; expected a row for each pair in both, "
                f"of widths {a.shape[1]} and {b.shape[1]}."
            )
        return x, y
    rows = arrays.as_array(pairs, "pairs")
    if rows.ndim != 2 or rows.shape[1] != 2 or rows.dtype.kind not in "iu":
        raise ValueError(
            f"pairs is {rows.dtype} of shape {rows.shape}; expected [pairs, 2] row numbers, or "
            "(features in a, features in b)."
        )
    if (rows < 0).any() or (rows >= np.array([len(a), len(b)])).any():
        raise ValueError(f"pairs names a row outside a's {len(a):,} or b's {len(b):,}.")
    return a[rows[:, 0]], b[rows[:, 1]]


def _best_starts(
    key: jax.Array, rows: Rows, width_b: int, progress: bool
) -> tuple[Start, Start, float]:
    """The best-fitting start, the one most like it on the other half, and their agreement."""
    found: tuple[list[Start], list[Start]] = [], []
    with tqdm(desc="fit_unpaired", total=2 * _ROUNDS, unit="start", disable=not progress) as bar:
        for number in range(_ROUNDS):
            for half, own in enumerate(found):
                own.append(starts.run(jax.random.fold_in(key, 2 * number + half), rows, half))
                bar.update()
            # Two starts may fall into one local optimum, so the best fit must be one of the two.
            closest = max(start.fit for start in itertools.chain(*found))
            pairs = (x for x in itertools.product(*found) if closest in (x[0].fit, x[1].fit))
            scored = (
                (starts.agreement(x.rotation, y.rotation, rows, width_b), (x, y)) for x, y in pairs
            )
            agreement, best = max(scored, key=lambda each: each[0])
            bar.set_postfix(agreement=agreement)
            if agreement >= _SETTLED:
                bar.total = bar.n
                break
    return *best, agreement


def _search(
    key: jax.Array, rows: Rows, width_b: int, progress: bool
) -> tuple[Rotation, float, bool]:
    """The rotation, its agreement, and whether to trust it."""
    one, other, agreement = _best_starts(key, rows, width_b, progress)
    merging, challenging = (jax.random.fold_in(key, 2 * _ROUNDS + i) for i in (0, 1))
    rotation = starts.sharpened(merging, (one.rotation + other.rotation) / 2, rows)
    if agreement < starts.SAME_MAP or not (one.beats_its_negative and other.beats_its_negative):
        return rotation, agreement, False
    rival = rivals.strongest(challenging, rotation, rows)
    if rival is None or starts.fits_better(rotation, rival, rows):
        return rotation, agreement, True
    agreement = min(agreement, starts.agreement(rotation, rival, rows, width_b))
    rotation = rival if starts.fits_better(rival, rotation, rows) else rotation
    return rotation, agreement, agreement >= starts.SAME_MAP


@arrays.with_checked_options
def fit_unpaired(
    a: Float[Any, "n_a d_a"],
    b: Float[Any, "n_b d_b"],
    pairs: Any = None,
    seed: int = 0,
    *,
    progress: bool = True,
) -> UnpairedMap:
    """Fits a map from one space to another, given different samples of one kind in each.

    The map is a rotation and a scale between the first 128 principal axes of each side. It is
    found from the shapes of the two clouds, on up to 20,000 distinct rows of each: clusters are
    matched by the cosines between them, and then rows are paired with their nearest neighbours,
    again and again. Up to six starts begin on disjoint halves of the rows and pairs. The
    best-fitting one gives the map, unless a mirror image fits better. Check `trusted` before use.

    Args:
        a: Features to translate from, with a row for each sample.
        b: Features to translate into, of any width and any number of other samples.
        pairs: Any samples that are known in both spaces: (their features in a, their features in
            b), or a [pairs, 2] array of their row numbers in `a` and in `b`.
        seed: Fixes the halves and the starts.
        progress: Whether to show a progress bar.

    Returns:
        The fitted `UnpairedMap`. One that is not `trusted` comes with a warning.

    Raises:
        ValueError: For under 200 distinct rows a side, non-finite features, or invalid pairs.

    Example:
        >>> rng = np.random.default_rng(0)
        >>> world = rng.normal(size=(12, 8))[rng.integers(12, size=3000)]
        >>> world += 0.3 * rng.normal(size=world.shape)
        >>> other = world @ np.linalg.qr(rng.normal(size=(20, 8)))[0].T
        >>> found = fit_unpaired(world[:1400], other[1400:2800], progress=False)
        >>> found.trusted, retrieval(found.transform(world[2800:]), other[2800:]).recall[1] > 0.9
        (True, True)

    References:
        Dar, "mini-vec2vec: Scaling Universal Geometry Alignment with Linear Transformations", 2025.
    """
    a, b = inputs.as_matrix(a, "a"), inputs.as_matrix(b, "b")
    known, rng = _as_pairs(pairs, a, b), np.random.default_rng(seed)
    spaces = source, target = Space.of(a, "a", rng), Space.of(b, "b", rng)
    ranks = [space.axes.shape[1] for space in spaces]
    # A pair that was given twice must not reach both halves.
    distinct = rng.permutation(np.unique(known[0], axis=0, return_index=True)[1])
    points = [space.points(space.centred, max(ranks)) for space in spaces]
    points += [
        x.points(y[distinct] - x.mean, max(ranks)) for x, y in zip(spaces, known, strict=True)
    ]
    # The work is small, so every process of a cluster does it alone, on a device of its own.
    with (
        jax.set_mesh(None),
        jax.default_device(jax.local_devices()[0]),
        jax.default_matmul_precision("highest"),
    ):
        key, rows = jax.random.key(rng.integers(2**31)), Rows(*jax.device_put(points))
        rotation, agreement, trusted = _search(key, rows, ranks[1], progress)
    if not trusted:
        warnings.warn(
            f"The unpaired map is not to be trusted (its candidates agree on {agreement:.0%} of "
            "the rows); give more rows, or a few pairs.",
            RuntimeWarning,
            stacklevel=3,
        )
    rotation = np.asarray(rotation, float)[: ranks[0], : ranks[1]]
    coefficients = target.radius / source.radius * rotation @ target.axes.T
    return UnpairedMap(
        source.mean, target.mean, source.axes, coefficients, np.nan, agreement, trusted
    )
