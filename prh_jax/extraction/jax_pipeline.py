"""From a JAX network and its inputs to features, through one compiled program over the mesh."""

import contextlib
import functools
import hashlib
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import flax.errors
import jax
import numpy as np
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, PyTree

from prh_jax import array_bytes
from prh_jax.backend import choices, devices
from prh_jax.errors import UserError, require
from prh_jax.extraction import gathering, jax_layers, jax_networks
from prh_jax.extraction import inputs as kinds
from prh_jax.extraction.jax_networks import Network
from prh_jax.extraction.records import Extracted, Options
from prh_jax.io import media

_STILL_TRAINING = flax.errors.InvalidRngError, flax.errors.ModifyScopeVariableError
_WRONG_VARIABLES = (
    flax.errors.ScopeParamNotFoundError,
    flax.errors.ScopeParamShapeError,
    flax.errors.ScopeCollectionNotFound,
    flax.errors.ScopeVariableNotFoundError,
)


def _as_arrays(item: Any) -> PyTree:
    """One input, or all of them, as a NumPy array or a dict of those."""
    if isinstance(item, Mapping):
        return {name: _as_arrays(inner) for name, inner in item.items()}
    array = np.asarray(item)
    require(
        array.dtype.kind not in "OSU",
        f"A JAX network has no processor for an input of type {type(item).__name__}; give arrays, "
        "or a transform that turns one input into an array.",
    )
    return array


class _Inputs:
    """The inputs, cut into batches of one size.

    The second batch ends with the first input again. Its features there, in another place and
    beside other inputs, show for no extra batch whether the network mixes the rows or is random.
    """

    def __init__(self, inputs: Any, options: Options) -> None:
        if isinstance(inputs, Mapping) and options.transform is None:
            self._given = _as_arrays(inputs)
            counts = {len(x) if x.ndim else 0 for x in jax.tree.leaves(self._given)}
            require(
                len(counts) == 1 and min(counts), "The inputs' arrays need a row for each input."
            )
            self.n = min(counts)
        else:
            self._given = kinds.as_sequence(inputs)
            self.n = len(self._given)
        self._options = options
        count = devices.device_count()
        most = max((options.batch_size or count * choices.extraction_rows()) // count, 1)
        batches = max(-(-(self.n + 1) // (most * count)), 2)
        size = count * -(-(self.n + 1) // (batches * count))
        slots = np.insert(np.arange(self.n), min(2 * size - 1, self.n), -1)
        # -1 marks a slot that holds the first input and fills no row.
        self.slots = np.pad(slots, (0, batches * size - len(slots)), constant_values=-1)
        self.slots = self.slots.reshape(batches, size)

    def __iter__(self) -> Iterator[PyTree]:
        if isinstance(self._given, list) or self._options.transform:
            return self._one_by_one()
        arrays = _as_arrays(self._given)
        return (jax.tree.map(lambda x, at=at: x[at], arrays) for at in self.slots.clip(0))

    def _one_by_one(self) -> Iterator[PyTree]:
        def prepare(item: Any) -> PyTree:
            return _as_arrays(kinds.transformed(item, self._options))

        # A user's transform need not be safe in threads. It runs while the device computes.
        rest = kinds.prepared_ahead(self._given, prepare, threads=0, ahead=0)
        first = next(rest)
        shapes = jax.tree.map(np.shape, first)
        for slots in self.slots:
            items = [next(rest) if row > 0 else first for row in slots]
            for row, item in zip(slots, items, strict=True):
                if (own := jax.tree.map(np.shape, item)) != shapes:
                    reason = media.Unreadable(f"has shape {own}, and input 0 has {shapes}")
                    raise media.refusal(row, self._given[row], reason)
            yield jax.tree.map(lambda *parts: np.stack(parts), *items)


def _mesh(weights: PyTree) -> contextlib.AbstractContextManager:
    """Sets the mesh: the user's, or that of sharded weights, or else all devices."""
    own = (
        getattr(x.sharding, "mesh", None) for x in jax.tree.leaves(weights) if isinstance(x, Array)
    )
    mesh = jax.sharding.get_mesh()
    mesh = next(filter(None, own), devices.make_mesh()) if mesh.empty else mesh
    automatic = (jax.sharding.AxisType.Auto,) * len(mesh.axis_names)
    return jax.set_mesh(jax.sharding.Mesh(mesh.devices, mesh.axis_names, automatic))


def _placed(weights: PyTree) -> PyTree:
    """The weights on the mesh. Those that are sharded over its devices already stay sharded."""
    mesh = jax.sharding.get_mesh()

    def place(x: Any) -> Any:
        own = getattr(getattr(x, "sharding", None), "mesh", None)
        is_on_mesh = own is not None and own.shape == mesh.shape
        return jax.device_put(x, jax.NamedSharding(mesh, x.sharding.spec if is_on_mesh else P()))

    return jax.tree.map(place, weights)


class Extractor:
    """Extracts one network's features. It compiles once, for any number of sets of weights."""

    def __init__(self, network: Network, options: Options) -> None:
        require(
            options.dtype == "float32",
            f"{network.name} runs in the precision that it was written in; leave out dtype.",
        )
        self.network, self._options = network, options
        self._pooling = options.pooling or "mean"
        self._names: list[str] = []
        self._tolerance = 0.0
        self._program = jax.jit(self._pooled)

    def _pooled(self, weights: PyTree, batch: PyTree) -> list[Array]:
        """The layers as a list, since `jax.jit` would sort a dict. Tracing it sets `_names`."""
        candidates = functools.partial(jax_layers.candidates, self.network)
        grown = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct((len(x) + 1, *x.shape[1:]), x.dtype), batch
        )
        try:
            # An accelerator would otherwise round float32 products to TF32 or bfloat16.
            with jax.default_matmul_precision("highest"):
                found = candidates(weights, batch)
            larger = jax.eval_shape(lambda *x: [each for _, each in candidates(*x)], weights, grown)
        except _STILL_TRAINING as error:
            raise UserError(
                f"{self.network.name} draws random numbers or updates its statistics "
                f"({_cause(error)}); give its __call__ an argument `train`, which is set to False."
            ) from None
        except _WRONG_VARIABLES as error:
            raise UserError(
                f"The variables do not fit {self.network.name} on these inputs ({_cause(error)})."
            ) from None
        states = jax_layers.named(found, larger)
        states = jax_layers.chosen(states, self._options.layers, self.network.name)
        is_coarse = any(x.dtype.itemsize < 4 for x in states.values())
        self._names, self._tolerance = list(states), 0.05 if is_coarse else 1e-3
        mask = jax_layers.mask_of(batch)
        pooled = [jax_layers.pool(name, x, self._pooling, mask) for name, x in states.items()]
        return devices.replicate(pooled)

    def example(self, inputs: Any) -> PyTree:
        """A batch of the first input alone."""
        return jax.tree.map(lambda x: x[:1], next(iter(_Inputs(inputs, self._options))))

    def fingerprint(self, weights: PyTree, inputs: Any) -> str:
        """A digest of the traced program and the transformed inputs. Nothing is compiled or run.

        With equal weights, equal fingerprints give equal features, whatever code was edited.
        """
        digest = hashlib.sha256()
        with _mesh({}):
            for batch in _Inputs(inputs, self._options):
                digest.update(array_bytes.digest(*jax.tree.leaves(batch)).encode())
            traced = self._program.trace(weights, batch)
            constants = array_bytes.digest(*traced.jaxpr.consts, *self._names)
            digest.update((traced.lower().as_text() + constants).encode())
        return digest.hexdigest()[:16]

    def _batches(self, weights: PyTree, inputs: _Inputs) -> Iterator[gathering.Pooled]:
        started = (self._program(weights, devices.put(x, P(devices.AXIS))) for x in inputs)
        # Each batch is started before the last one is fetched, so the device never waits.
        ahead = itertools.pairwise(itertools.chain(started, [()]))
        for number, (slots, (result, _)) in enumerate(zip(inputs.slots, ahead, strict=True)):
            pooled = dict(zip(self._names, map(np.asarray, result), strict=True))
            if number == 0:
                first = {name: x[0] for name, x in pooled.items()}
            elif number == 1:
                self._require_same(first, {name: x[-1] for name, x in pooled.items()})
            yield [[row] * (row >= 0) for row in slots.tolist()], pooled

    def _require_same(self, first: dict[str, np.ndarray], again: dict[str, np.ndarray]) -> None:
        for name, x in first.items():
            require(
                not np.linalg.norm(x - again[name]) > self._tolerance * np.linalg.norm(x) + 1e-6,
                f"At the layer {name!r}, {self.network.name} mixes the inputs of a batch or draws "
                "random numbers, so an input has no features of its own; name earlier layers.",
            )

    def run(self, weights: PyTree, inputs: Any, label: str = "") -> Extracted:
        with _mesh(weights):
            cut = _Inputs(inputs, self._options)
            batches = self._batches(_placed(weights), cut)
            layers = gathering.gather(batches, cut.n, label or self.network.name)
        return Extracted(layers, self.network.parameters(weights), self._pooling)

    def run_untrained(self, seed: int, inputs: Any) -> Extracted:
        with jax.set_mesh(None):
            weights, notes = self.network.untrained(seed, self.example(inputs))
        return self.run(weights, inputs, f"{self.network.name} (untrained)")._replace(
            notes=(*notes,)
        )


def _cause(error: Exception) -> str:
    """Flax's message, without the link that ends it."""
    return " ".join(str(error).rpartition(" (http")[0].split()).rstrip(".")


def extract(model: Any, variables: Any, inputs: Any, options: Options) -> Extracted:
    extractor = Extractor(jax_networks.network(model, variables), options)
    inputs = inputs if isinstance(inputs, Mapping) else kinds.as_sequence(inputs)
    if options.untrained:
        return extractor.run_untrained(options.seed, inputs)
    return extractor.run(extractor.network.weights(), inputs)
