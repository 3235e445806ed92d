"""The compiled programs of training: many steps in one call, and evaluation."""

import dataclasses
import operator
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float, Int, PyTree, UInt32

from prh_jax.backend import choices, devices, layers
from prh_jax.settings.common import Train
from prh_jax.training.objectives import Objective
from prh_jax.training.optimisers import optimiser

_TRAINING, _EVALUATION = range(2)  # folded into the key, so that the two never share random numbers


class State(NamedTuple):
    """The train state: everything that one step passes to the next.

    Attributes:
        params: The model's Flax variables. The optimiser updates only the "params" collection.
        optimiser: The optimiser's moments and its count of steps.
        carried: What the objective keeps between steps, such as a moving average.
        key: The raw data of a PRNG key, from which each step's key is derived.
        step: How many steps have been taken. It is folded into `key`, so a resumed run is exact.
    """

    params: PyTree
    optimiser: optax.OptState
    carried: dict[str, PyTree]
    key: UInt32[Array, "2"]
    step: Int[Array, ""]


@dataclasses.dataclass(frozen=True)
class Recipe:
    """The static argument of the compiled steps. Models with equal recipes share a compilation.

    It holds neither the seed nor Δt, which change only the data.
    """

    model: nn.Module
    objective: Objective
    settings: tuple  # the fields of `Train`, which is not itself hashable

    @classmethod
    def of(cls, model: nn.Module, objective: Objective, train: Train) -> "Recipe":
        return cls(model, objective, dataclasses.astuple(train))

    @property
    def train(self) -> Train:
        return Train(*self.settings)


def training_dtype(train: Train) -> str:
    return choices.training_dtype() if train.dtype == "auto" else train.dtype


def initial_params(model: nn.Module, rng: np.random.Generator, example: PyTree = None) -> PyTree:
    """`model.init` on `example`, or on `model.example()`, as NumPy arrays."""
    example = model.example() if example is None else example
    init = jax.jit(_init, static_argnums=0, compiler_options=choices.init_compiler_options())
    with jax.set_mesh(None):
        return jax.device_get(init(model, rng.integers(2**31), example))


def _init(model: nn.Module, seed: Array, example: PyTree) -> PyTree:
    return model.init(jax.random.key(seed, impl="threefry2x32"), example)


def initialise(recipe: Recipe, rng: np.random.Generator, example: PyTree = None) -> State:
    """The state before the first step, replicated over the mesh."""
    params = initial_params(recipe.model, rng, example)
    moments, carried = jax.device_get(_first_moments_and_state(recipe, params))
    key = rng.integers(2**32, size=2, dtype=np.uint32)
    return devices.put(State(params, moments, carried, key, np.int32(0)), P())  # type: ignore[arg-type]


@jax.jit(static_argnums=0)
def _first_moments_and_state(recipe: Recipe, params: PyTree) -> tuple[optax.OptState, PyTree]:
    moments = optimiser(recipe.train).init({"params": params["params"]})
    return devices.replicate((moments, recipe.objective.init_state(params)))


def _key(state: State, purpose: int, index: Array) -> Array:
    # Threefry gives the same numbers on every back end and on any number of devices.
    key = jax.random.wrap_key_data(state.key, impl="threefry2x32")
    return jax.random.fold_in(jax.random.fold_in(key, purpose), index)


def loss_and_gradient(
    objective: Objective,
    model: nn.Module,
    variables: PyTree,
    batch: PyTree,
    key: Array,
    carried: dict[str, PyTree],
) -> tuple[tuple[Array, dict[str, PyTree]], PyTree]:
    """((loss, the objective's new state), the gradient of the "params" collection)."""

    def loss(weights: PyTree) -> tuple[Array, dict[str, PyTree]]:
        return objective.loss(model, variables | weights, batch, key, dict(carried))

    with layers.reverse_mode_only():
        return jax.value_and_grad(loss, has_aux=True)({"params": variables["params"]})


@jax.jit(static_argnums=0, donate_argnums=1)
def advance(
    recipe: Recipe, state: State, batches: PyTree, count: Array
) -> tuple[State, Float[Array, " slots"]]:
    """Takes a step on each of the first `count` batches, [slots, batch, ...], and logs each loss.

    `count` is traced, so that a shorter call, as before a checkpoint, needs no new compilation.
    """
    model, dtype = recipe.model, training_dtype(recipe.train)
    if any(field.name == "dtype" for field in dataclasses.fields(model)):
        model = model.clone(dtype=dtype)
    update = optimiser(recipe.train).update

    def step(i: Array, carry: tuple[State, Array]) -> tuple[State, Array]:
        state, losses = carry
        batch = devices.shard_rows(jax.tree.map(lambda x: x[i], batches))
        key, weights = _key(state, _TRAINING, state.step), {"params": state.params["params"]}
        (loss, returned), grads = loss_and_gradient(
            recipe.objective, model, state.params, batch, key, state.carried
        )
        updates, moments = update(devices.replicate(grads), state.optimiser, weights)
        # Collections such as "batch_stats" are returned by the loss, along with its own state.
        variables = {name: returned.get(name, old) for name, old in state.params.items()}
        variables |= optax.apply_updates(weights, updates)
        carried = devices.replicate({name: returned[name] for name in state.carried})
        return State(variables, moments, carried, state.key, state.step + 1), losses.at[i].set(loss)

    losses = jnp.zeros(len(jax.tree.leaves(batches)[0]), jnp.float32)
    with jax.default_matmul_precision(choices.training_precision(dtype)):
        return devices.replicate(jax.lax.fori_loop(0, count, step, (state, losses)))


@jax.jit(static_argnums=0, donate_argnums=1)
def advance_together(
    recipe: Recipe, states: list[State], batches: list[PyTree], count: Array
) -> list[tuple[State, Float[Array, " slots"]]]:
    """`advance` for several models at once, by `jax.vmap`.

    Their states are stacked and unstacked inside the call, which costs one copy for all its steps.
    """
    stacked = jax.tree.map(lambda *parts: jnp.stack(parts), *zip(states, batches, strict=True))
    results = jax.vmap(lambda state, own: advance(recipe, state, own, count))(*stacked)
    unstacked = [jax.tree.map(operator.itemgetter(i), results) for i in range(len(states))]
    return devices.replicate(unstacked)


@jax.jit(static_argnums=0)
def evaluate(recipe: Recipe, state: State, batches: PyTree) -> Float[Array, ""]:
    """The mean loss, in float32, over batches stacked as [count, batch, ...].

    Each batch has the same key at every evaluation, so only the model changes the loss curve.
    The state that the loss returns is dropped: held-out data must not reach training.
    """

    def loss(numbered: tuple[Array, PyTree]) -> Array:
        key, batch = _key(state, _EVALUATION, numbered[0]), devices.shard_rows(numbered[1])
        return recipe.objective.loss(recipe.model, state.params, batch, key, dict(state.carried))[0]

    with jax.default_matmul_precision("highest"):
        losses = jax.lax.map(loss, (jnp.arange(len(jax.tree.leaves(batches)[0])), batches))
    return devices.replicate(losses.mean())
