"""Trains a convnet on handwritten digits, and follows it against a pretrained ResNet.

python examples/digits.py
python -m prh_jax.main --config=examples/digits.py
"""

from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax.training.train_state import TrainState
from PIL import Image
from sklearn.datasets import load_digits

from prh_jax import config, register_model

IMAGES, RUN = "runs/convnet/images", "runs/convnet/steps"


class Convnet(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for depth, width in enumerate((32, 64, 128), 1):
            x = nn.relu(nn.Conv(width, (3, 3), name=f"conv{depth}")(x))
        return nn.Dense(10, name="head")(x.mean(axis=(1, 2)))


def get_config() -> config.TrajectoryConfig:
    register_model("net", Convnet(), reads="image", transform=lambda x: np.array(x)[..., :1] / 255)
    resnet = "timm/resnet18.a1_in1k"
    return config.TrajectoryConfig(reference=resnet, table=IMAGES, checkpoints=(RUN,), model="net")


@jax.jit
def update(state: TrainState, images: jax.Array, labels: jax.Array) -> TrainState:
    def loss(params: dict) -> jax.Array:
        logits = state.apply_fn({"params": params}, images)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    return state.apply_gradients(grads=jax.grad(loss)(state.params))


if __name__ == "__main__":
    pixels, labels = load_digits(return_X_y=True)
    pixels = (15 * pixels).reshape(-1, 8, 8, 1).astype(np.uint8)
    Path(IMAGES).mkdir(parents=True, exist_ok=True)
    for row in range(500):  # held out
        Image.fromarray(pixels[row, ..., 0]).save(f"{IMAGES}/{row}.png")
    params = Convnet().init(jax.random.key(0), pixels[:1] / 255)["params"]
    state = TrainState.create(apply_fn=Convnet().apply, params=params, tx=optax.adam(3e-3))
    batches = np.random.default_rng(0).integers(500, len(pixels), (1001, 32))
    with ocp.CheckpointManager(Path(RUN).absolute()) as manager:
        for step, rows in enumerate(batches):
            if step in (0, 3, 10, 30, 100, 300, 1000):
                manager.save(step, args=ocp.args.StandardSave(state))
            state = update(state, pixels[rows] / 255, labels[rows])
