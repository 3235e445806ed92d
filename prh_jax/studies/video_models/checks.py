"""One trial training step of a user's objective, which finds mistakes and later edits.

The trial names the usual mistakes in one line, where the compiled loop would give a long traceback.
The norms of its loss, gradient and state are stored with each checkpoint, as a "signature": a rerun
that gives other norms has other code, whereas a new comment or name changes nothing. An edit that
only later steps would show, as to a schedule, is found by a digest of the loss's jaxpr.
"""

import contextlib
import dataclasses
import hashlib
import inspect
import json
import traceback
from collections.abc import Iterator
from typing import Any

import flax.linen as nn
import jax
import jax.extend.core as jex
import numpy as np
from etils import epath
from jaxtyping import PyTree

from prh_jax.errors import UserError, require
from prh_jax.studies.video_clips.batches import Sampler
from prh_jax.studies.video_models.config import ConvModel
from prh_jax.studies.video_models.objective import Objective
from prh_jax.training import progress, step
from prh_jax.workdir import bookkeeping, files, migrations, ownership, provenance

# Far above the rounding by which two kinds of device differ, in float32 at the highest precision.
_TOLERANCE = 1e-3


@contextlib.contextmanager
def blaming(name: str, objective: Objective, part: str) -> Iterator[None]:
    """Turns an error in a part of the objective into one line, which says where it arose."""
    try:
        yield
    except (UserError, MemoryError):
        raise
    except Exception as error:
        file = inspect.unwrap(objective.loss).__code__.co_filename
        own = [x for x in traceback.extract_tb(error.__traceback__) if x.filename == file]
        place = f" at {file}:{own[-1].lineno}" if own else ""
        first_line = str(error).strip().partition("\n")[0][:300]
        raise UserError(
            f"The objective {name}: {part} raised {type(error).__name__}{place}: {first_line}"
        ) from error


def _shapes(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: f"{x.dtype}{list(x.shape)}", tree)


def _is_numeric(x: Any) -> bool:
    return jax.numpy.issubdtype(x.dtype, np.number) or x.dtype == bool


def _holds_arrays(tree: PyTree) -> bool:
    return all(
        isinstance(x, np.ndarray | np.generic | jax.Array | jax.ShapeDtypeStruct) and _is_numeric(x)
        for x in jax.tree.leaves(tree)
    )


def _norms(tree: PyTree) -> list[float]:
    return [float(np.linalg.norm(np.asarray(x, np.float64))) for x in jax.tree.leaves(tree)]


def _storable(norms: list[float]) -> list[float]:
    """The norms with NaN and infinity, which JSON cannot hold, as 0. A mask of -inf gives those."""
    return np.nan_to_num(norms, posinf=0).tolist()


@dataclasses.dataclass(frozen=True)
class _Trial:
    name: str
    objective: Objective

    def running(self, part: str) -> contextlib.AbstractContextManager:
        return blaming(self.name, self.objective, part)

    def require(self, condition: object, message: str) -> None:
        require(condition, f"The objective {self.name}: {message}")

    def settings(self) -> dict[str, Any]:
        try:
            hash(self.objective)
            return json.loads(files.to_json(vars(self.objective)))
        except (TypeError, ValueError):
            raise UserError(
                f"The objective {self.name} must be a frozen dataclass whose settings are finite "
                "numbers, strings or tuples of them."
            ) from None

    def module(self, frame_shape: tuple[int, ...], model: ConvModel) -> nn.Module:
        with self.running("module"):
            module = self.objective.module(frame_shape, model)
            self.require(
                isinstance(module, nn.Module), "module must return a flax.linen.Module instance."
            )
        with self.running("hashing the module, whose fields must be tuples and not lists,"):
            hash(module)
        return module

    def outputs(self, module: nn.Module, variables: PyTree, frames: np.ndarray) -> None:
        self.require("params" in variables, "the module has no parameters to train.")
        with self.running("module.apply(variables, frames), with no key and nothing mutable,"):
            result = jax.eval_shape(module.apply, variables, frames)
        layers = result[1] if isinstance(result, tuple) and len(result) == 2 else None
        if not isinstance(layers, dict) or "latent" not in layers:
            raise UserError(
                f"The objective {self.name}: the module must return (output, {{'latent': z}})."
            )
        self.require(
            all(getattr(x, "shape", ())[:1] == (len(frames),) for x in layers.values())
            and layers["latent"].ndim == 2,
            f"for {len(frames)} frames the module gave {_shapes(layers)}; each activation needs "
            "a row for each frame, and latent must be [n, d].",
        )
        self.require(
            not self.objective.reconstructs or getattr(result[0], "shape", None) == frames.shape,
            f"reconstructs is set, so the module's output must have its input's shape, "
            f"{list(frames.shape)}.",
        )

    def batch(self, sampler: Sampler) -> PyTree:
        with self.running("draw"):
            batch, again, *others = (
                self.objective.draw(np.random.default_rng(seed), sampler) for seed in (0, 0, 1, 2)
            )
        self.require(
            jax.tree.leaves(batch) and _holds_arrays(batch),
            "draw must return an array of numbers, or a tuple or dict of such arrays.",
        )
        self.require(
            all(x.shape[:1] == (sampler.batch_size,) for x in jax.tree.leaves(batch)),
            f"draw gave {_shapes(batch)}; the first axis of every array must have length "
            f"sampler.batch_size={sampler.batch_size}.",
        )
        self.require(
            all(_shapes(other) == _shapes(batch) for other in others),
            "draw must give the same shapes at every call.",
        )
        self.require(
            jax.tree.all(jax.tree.map(lambda a, b: a.tobytes() == b.tobytes(), batch, again)),
            "draw gave two batches for one seed, so a run could not resume; take all randomness "
            "from its rng.",
        )
        return batch

    def state(self, variables: PyTree) -> dict[str, PyTree]:
        with self.running("init_state"):
            state = jax.jit(self.objective.init_state)(variables)
        self.require(
            isinstance(state, dict) and _holds_arrays(state),
            "init_state must return a dict of arrays of numbers; the loss is given its own key.",
        )
        self.require(
            not set(state) & set(variables),
            f"the state may not use the names of the module's collections, {list(variables)}.",
        )
        return jax.device_get(state)

    def step(self, module: nn.Module, variables: PyTree, batch: PyTree, state: dict) -> PyTree:
        """Checks what the loss returns, and gives ((loss, new state), gradient)."""
        key = jax.random.key(0, impl="threefry2x32")
        with self.running("loss"):
            arguments = variables, batch, key, state
            result = jax.eval_shape(lambda *x: self.objective.loss(module, *x), *arguments)
            self.require(
                isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict),
                "loss must return (loss, state), with the state as a dict even if it is empty.",
            )
            self.require(
                getattr(result[0], "shape", None) == (),
                f"the loss is {_shapes(result[0])}; return one number, such as the batch's mean.",
            )
            collections = {x: variables[x] for x in variables if x in result[1] and x != "params"}
            differing = [
                name
                for name in {**state, **result[1]}
                if _shapes((state | collections).get(name)) != _shapes(result[1].get(name))
            ]
            self.require(
                not differing,
                f"the state that loss returns differs from init_state's in {differing}; keep its "
                "names, shapes and dtypes.",
            )
            take_step = jax.jit(step.loss_and_gradient, static_argnums=(0, 1))
            return jax.device_get(take_step(self.objective, module, *arguments))


def _response(module: nn.Module, like: PyTree, frame_shape: tuple[int, ...]) -> list[float]:
    """The norms of a module's latents on fixed frames and weights: a fingerprint of its code."""
    rng = np.random.default_rng(0)

    def draw(x: np.ndarray) -> np.ndarray:
        return rng.normal(0, np.prod(x.shape[:-1]) ** -0.5, x.shape).astype(x.dtype)

    # Other collections may hold variances, which must be positive.
    variables = jax.tree.map(np.ones_like, like) | {"params": jax.tree.map(draw, like["params"])}
    frames = rng.integers(256, size=(4, *frame_shape), dtype=np.uint8)
    with jax.set_mesh(None), jax.default_matmul_precision("highest"):
        return _norms(list(np.asarray(jax.jit(module.apply)(variables, frames)[1]["latent"])))


def _operations(jaxpr: jex.Jaxpr) -> Iterator[str]:
    """Each operation of a traced function, with its constant operands."""
    for equation in jaxpr.eqns:
        literals = [x for x in equation.invars if isinstance(x, jex.Literal)]
        constants = [complex(np.sum(x.val)) for x in literals if _is_numeric(x.aval)]
        yield " ".join([equation.primitive.name, *(f"{x:.6g}" for x in constants)])
    for inner in jex.subjaxprs(jaxpr):
        yield from _operations(inner)


def _program(objective: Objective, module: nn.Module, *arguments: PyTree) -> dict[str, str]:
    """A digest of the loss's jaxpr, and the versions and device, which also shape it."""
    traced = jax.make_jaxpr(lambda *x: objective.loss(module, *x))(*arguments)
    tables = [f"{x:.4g}" for x in _norms([x for x in traced.consts if _is_numeric(x)])]
    operations = sorted([*_operations(traced.jaxpr), *tables])
    device = jax.local_devices()[0].device_kind
    return {
        "traced_by": f"{provenance.code_digest()} {device} x64={jax.enable_x64.value}",
        "digest": hashlib.sha256(json.dumps(operations).encode()).hexdigest()[:16],
    }


def _agree(old: list[float], new: list[float]) -> bool:
    # Sorted, so that the names of the state and of a batch's parts do not count.
    a, b = np.sort(old), np.sort(new)
    # Some gradients are zero but for rounding, such as that of a bias before a normalisation.
    return len(a) == len(b) and np.allclose(a, b, _TOLERANCE, 1e-5 * a.max(initial=0))


def is_same_module(
    module: nn.Module, params: PyTree, frame_shape: tuple[int, ...], record: dict[str, Any]
) -> bool:
    """Whether a module takes a checkpoint's `params`, and computes what it did in `try_out`."""
    example = np.zeros((1, *frame_shape), np.uint8)
    fresh = jax.eval_shape(lambda: module.init(jax.random.key(0), example))
    return _shapes(fresh) == _shapes(params) and _agree(
        record["signature"]["latent"], _storable(_response(module, params, frame_shape))
    )


def try_out(name: str, objective: Objective, model: ConvModel, sampler: Sampler) -> dict[str, Any]:
    """Takes one step with fixed seeds, and returns what a checkpoint records of the objective."""
    trial = _Trial(name, objective)
    settings, frames = trial.settings(), sampler.frames(np.random.default_rng(0))
    with jax.set_mesh(None), jax.default_matmul_precision("highest"):
        module = trial.module(frames.shape[1:], model)
        with trial.running("initialising the module on uint8 frames"):
            variables, others = (
                step.initial_params(module, np.random.default_rng(seed), 0 * frames[:1])
                for seed in (0, 1)
            )
        trial.outputs(module, variables, frames)
        batch = trial.batch(sampler)
        # From other weights: a moving average that starts at `variables` would show no update.
        state = trial.state(others)
        (loss, returned), gradient = trial.step(module, variables, batch, state)
        program = _program(objective, module, variables, batch, jax.random.key(0), state)
    trial.require(
        np.isfinite([loss, *_norms(gradient)]).all(),
        "the loss or its gradient is not finite at the initial weights; look for a log, a root or "
        "a norm of zero.",
    )
    trial.require(any(_norms(gradient)), "the loss has no gradient in the variables it is given.")
    moves = jax.tree.map(
        lambda old, new: np.float64(new) - np.float64(old), state, {x: returned[x] for x in state}
    )
    latent = _response(module, variables, frames.shape[1:])
    parts = {"latent": latent, "weights": variables, "batch": batch, "loss": loss}
    parts |= {"gradient": gradient, "state": returned, "state's update": moves}
    sizes = {part: _storable(_norms(x)) for part, x in parts.items()}
    return {"version": 2, "settings": settings, "signature": sizes, "program": program}


def _difference(old: dict[str, Any], new: dict[str, Any]) -> str:
    was, now = old["settings"], new["settings"]
    if changed := [name for name in was if name in now and was[name] != now[name]]:
        return ", ".join(f"{name} was {was[name]}, now {now[name]}" for name in changed)
    for part, before in old["signature"].items():
        if not _agree(before, new["signature"][part]):
            return f"a trial step differs in its {part}"
    was, now = old.get("program"), new["program"]
    if was and was["traced_by"] == now["traced_by"] and was["digest"] != now["digest"]:
        return "its loss has other operations or constants"
    return ""


def require_unchanged(workdir: epath.Path, name: str, record: dict[str, Any]) -> dict[str, Any]:
    """Refuses a workdir that holds a model which another version of the objective trained.

    Returns each model's stored record, by its folder's name, for the caller to keep. If every run
    replaced the record, edits too small to be refused could add up.
    """
    first_records = {}
    for file in ownership.recorded(workdir, f"checkpoints/{name}-*/model.json"):
        folder, card = (workdir / file).parent, bookkeeping.read(workdir, file)
        if not card:
            continue
        stored = card["objective"]
        same_weights = _agree(stored["signature"]["weights"], record["signature"]["weights"])
        comparable = migrations.upgrade_trial(stored, same_weights)
        difference = _difference(comparable, record)
        steps = {x for x in files.matching(folder, "*") if x.isdigit()}
        require(
            not (difference and steps - {"0"}),
            f"{folder} was trained by another version of the objective {name} ({difference}). "
            "Restore it, or choose another --workdir.",
        )
        # Step 0 holds no work, so a loss that diverged at once may be mended in the same workdir.
        if difference and steps:
            (folder / "0").rmtree()
        elif comparable != stored:
            progress.say(f"note: {folder} is from an earlier release; its loss cannot be checked.")
        elif not difference and stored["settings"] == record["settings"]:
            first_records[folder.name] = stored
    return first_records
