"""The interface between the training loop and a loss, and the next-token loss."""

import dataclasses
from typing import Any, Protocol

import flax.linen as nn
import jax
import optax
from jaxtyping import Array, Float, Int, PyTree

Loss = Float[Array, ""]


class Objective(Protocol):
    """A loss with a random key and state. It must be hashable, as `jax.jit` takes it as static."""

    def init_state(self, variables: PyTree) -> dict[str, PyTree]:
        """The state before the first step."""

    def loss(
        self, module: nn.Module, variables: PyTree, batch: Any, key: Array, state: dict[str, PyTree]
    ) -> tuple[Loss, dict[str, PyTree]]:
        """The loss of the global batch, and the state for the next step."""


@dataclasses.dataclass(frozen=True)
class NextToken:
    """Cross-entropy in nats per sequence, over every token after the first, padding included."""

    def init_state(self, variables: PyTree) -> dict[str, PyTree]:
        return {}

    def loss(
        self,
        module: nn.Module,
        variables: PyTree,
        batch: Int[Array, "batch time"],
        key: Array,
        state: dict[str, PyTree],
    ) -> tuple[Loss, dict[str, PyTree]]:
        logits, _ = module.apply(variables, batch[:, :-1])
        targets = jax.nn.one_hot(batch[:, 1:], logits.shape[-1])
        return optax.softmax_cross_entropy(logits, targets).sum(axis=1).mean(), state
