"""A network's representation beside its controls, and the headline that two of them give."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from prh_jax import array_bytes, arrays
from prh_jax.analysis import alignment
from prh_jax.analysis.alignment import Headline, Null, Side
from prh_jax.metrics import permutations, repeats
from prh_jax.settings.common import Analysis, Config

Layers = Mapping[str, Float[Any, "n d"]]


@dataclasses.dataclass(frozen=True)
class Representation:
    """A network's layers on some rows, with the controls that tell learning from architecture.

    Two networks that see the same inputs are aligned before any training, and so are the inputs
    themselves. Give the controls that you have, and `Comparison` scores them in the same way.

    Attributes:
        name: What the tables call the network.
        layers: An [n, d] array for each layer, by name. Widths may differ.
        untrained: The layers of the same architecture with random weights, on the same rows.
        inputs: The raw inputs as [n, d] features, such as pixels or one-hot tokens.
        seed: The seed that the network was trained from, which the tables record.
        inputs_name: What the tables call the inputs. The default is "NAME_inputs".

    Example:
        >>> Representation("mine", {"hidden": np.zeros((5, 3))}).name
        'mine'
    """

    name: str
    layers: Layers = dataclasses.field(repr=False)
    untrained: Layers | None = dataclasses.field(default=None, repr=False)
    inputs: Float[Any, "n d"] | None = dataclasses.field(default=None, repr=False)
    seed: int = 0
    inputs_name: str = ""


def _side(name: str, state: str, seed: int, layers: Layers) -> Side:
    if not isinstance(layers, Mapping) or not layers:
        raise ValueError(f"The layers of {name} must be a dict of [n, d] arrays, by name.")
    return Side(
        name, state, seed, {key: np.asarray(arrays.as_array(x)) for key, x in layers.items()}
    )


def _sides(x: Representation) -> dict[str, Side]:
    sides = {"trained": _side(x.name, "trained", x.seed, x.layers)}
    if x.untrained is not None:
        sides["untrained"] = _side(x.name, "untrained", x.seed, x.untrained)
    if x.inputs is not None:
        name = x.inputs_name or f"{x.name}_inputs"
        sides["inputs"] = _side(name, "untrained", x.seed, {"input": x.inputs})
    return sides


class Comparison:
    """One metric and one null, with which to compare pairs of representations.

    Where a network has several layers, the pair of layers furthest above its own chance level is
    chosen on half of the rows and scored on the others, so that the choice cannot flatter the
    score. The finding is the gain from training:

        gain = (score - chance) of the trained pair - (score - chance) of the untrained pair

    Args:
        metric: A name that `metrics.layer_grid` takes.
        groups: A label for each row. The null moves rows within a group only.
        blocks: A label for each row. The null swaps whole blocks, and intervals are over blocks.
            Rows that repeat in either trained network are a block too.
        exclude: A label for each row. A row's nearest neighbours never share it.
        choose_on: Marks the rows on which layers are chosen. The default is a random half.
        settings: k, the number of permutations and so on. The default is `Analysis()`.
        seed: Fixes that half, the permutations and the order of ties.
        null_name: What the tables call the null. The default names the labels given.

    Example:
        >>> rng = np.random.default_rng(0)
        >>> world, noise = rng.normal(size=(400, 4)), rng.normal(size=(4, 400, 4))
        >>> a = Representation("a", {"top": world + noise[0]}, untrained={"top": noise[1]})
        >>> b = Representation("b", {"top": world + noise[2]}, untrained={"top": noise[3]})
        >>> table = Comparison("cka").headline(a, b)
        >>> table[["state_a", "score", "chance", "gain"]].round(1)
             state_a  score  chance  gain
        0    trained    0.3     0.0   0.2
        1  untrained    0.0     0.0   NaN

    References:
        Gröger, Wen and Brbić (2026), for the calibration.
    """

    def __init__(
        self,
        metric: str = "mutual_knn",
        *,
        groups: Any = None,
        blocks: Any = None,
        exclude: Any = None,
        choose_on: Bool[Any, " n"] | None = None,
        settings: Analysis | None = None,
        seed: int = 0,
        null_name: str = "",
    ) -> None:
        self._metric, self._choose_on = metric, choose_on
        self._labels = {"groups": groups, "blocks": blocks, "exclude": exclude}
        given = [name for name, labels in self._labels.items() if labels is not None]
        self._null_name = null_name or "+".join(given) or "rows"
        self._config = Config(seed=seed, analysis=settings or Analysis())
        self._config.validate()
        if exclude is not None and "exclude" not in alignment.options(metric, Analysis()):
            raise ValueError(f"{metric} finds no neighbours to exclude; pass the labels as blocks.")
        self._scored: dict[tuple, Headline] = {}

    def headline(self, a: Representation, b: Representation) -> pd.DataFrame:
        """Scores the trained pair, and each control that both sides have, on the same rows.

        Args:
            a: One representation.
            b: Another, of the same rows in the same order.

        Returns:
            Rows of `calibration.csv`: the trained pair, then the untrained pair and the raw inputs.
            With an untrained pair, the first row has `gain`, `gain_low` and `gain_high`.
        """
        sides_a, sides_b = _sides(a), _sides(b)
        pairs = {kind: (side, sides_b[kind]) for kind, side in sides_a.items() if kind in sides_b}
        sides = [side for pair in pairs.values() for side in pair]
        counts = {len(x) for side in sides for x in side.layers.values()}
        if len(counts) > 1:
            raise ValueError(
                f"The layers of {a.name} and {b.name} have from {min(counts)} to {max(counts)} "
                "rows; rows are paired samples, so the counts must be equal."
            )
        several = any(len(side.layers) > 1 for side in sides)
        null = self._null(min(counts), pairs["trained"])
        found = {
            kind: self._score(*pair, null, min(counts), several) for kind, pair in pairs.items()
        }
        rows = [each.row for each in found.values()]
        if "untrained" in found:
            rows[0] = alignment.with_gain(found["trained"], found["untrained"])
        return pd.DataFrame(rows)

    def _null(self, n: int, trained: tuple[Side, Side]) -> Null:
        codes = {name: permutations.codes(x, name, n) for name, x in self._labels.items()}
        permutations.check_nesting(codes["blocks"], codes["groups"], codes["exclude"])
        found = (repeats.find(list(side.layers.values())) for side in trained)
        return Null(self._null_name, **codes | {"blocks": repeats.as_blocks(found, **codes)})

    def _choosing_rows(self, null: Null, n: int) -> Bool[np.ndarray, " n"]:
        """Marks the half that chooses the layers. Blocks stay whole, or the choice would leak."""
        if self._choose_on is not None:
            marked = np.asarray(self._choose_on)
            if marked.shape != (n,) or marked.dtype != bool or marked.all() or not marked.any():
                raise ValueError(f"choose_on must be {n} booleans: some true, and some false.")
            return marked
        units = null.units(n)
        places = np.random.default_rng(self._config.seed).permutation(units.max() + 1)
        return places[units] < len(places) // 2

    def _score(self, a: Side, b: Side, null: Null, n: int, several: bool) -> Headline:
        """Scores a pair, and remembers the result, since several pairs share a control."""
        layers = [*a.layers.values(), *b.layers.values()]
        names = [(side.model, side.state, side.seed, *side.layers) for side in (a, b)]
        key = (*names, several, array_bytes.digest(*layers, null.units(n)))
        if key not in self._scored:
            if several:
                rows = self._choosing_rows(null, n)
                found = alignment.headline(a, b, self._metric, null, self._config, choose_on=rows)
            else:
                found = alignment.calibrated(a, b, self._metric, null, self._config)
            self._scored[key] = found
        return self._scored[key]
