"""A space as the search sees it: distinct rows of unit length, along its principal axes."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from prh_jax.backend import float64
from prh_jax.maps import inputs
from prh_jax.maps.scoring import unit

# Each start clusters half of the rows twenty ways, and fewer would leave clusters of a row or two.
FEWEST_ROWS = 200
MOST_ROWS, _COMPONENTS = 20_000, 128


def _distinct_in_random_order(x: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Up to `MOST_ROWS` rows. Copies would let two halves of the rows agree on anything."""
    order = rng.permutation(len(x))
    firsts = {hash(x[row].tobytes()): row for row in order}
    return x[list(firsts.values())[:MOST_ROWS]]


class Space(NamedTuple):
    centred: Float[np.ndarray, "n d"]
    mean: Float[np.ndarray, " d"]
    axes: Float[np.ndarray, "d rank"]

    @classmethod
    def of(cls, x: Float[np.ndarray, "n d"], name: str, rng: np.random.Generator) -> "Space":
        x = _distinct_in_random_order(x, rng)
        if len(x) < FEWEST_ROWS:
            raise ValueError(
                f"{name} has {len(x):,} distinct rows, too few to translate without pairs; give at "
                f"least {FEWEST_ROWS}, and thousands if you can."
            )
        centred, mean = inputs.centre(x)
        directions = unit(centred)
        if x.shape[1] <= len(x):
            axes = float64.eigh(float64.product(directions.T, directions))[1][:, ::-1]
        else:
            axes = float64.svd(directions)[2].T
        return cls(centred, mean, axes[:, :_COMPONENTS])

    def points(self, centred: Float[np.ndarray, "m d"], width: int) -> Float[np.ndarray, "m width"]:
        """Unit rows along the axes, padded with zeros to the `width` of the wider space."""
        along = unit(centred @ self.axes).astype(np.float32)
        return np.pad(along, ((0, 0), (0, width - along.shape[1])))

    @property
    def radius(self) -> float:
        """The root mean square length of the rows along the axes."""
        return float(np.linalg.norm(self.centred @ self.axes) / len(self.centred) ** 0.5)
