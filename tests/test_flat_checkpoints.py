"""Checkpoints in which a model's layers lie in one flat dictionary, as releases stored them."""

import json
import shutil

import jax
import numpy as np
import pytest
from etils import epath
from small_task import flat
from test_released import RUNS, run_again, workdir  # noqa: F401

from prh_jax.config import Train
from prh_jax.models.transformer import Transformer
from prh_jax.training.checkpoints import Checkpoints
from prh_jax.training.optimisers import optimiser
from prh_jax.workdir import migrations


@pytest.mark.slow
@pytest.mark.parametrize(
    ("run", "model", "last"),
    [("b4d8b5a/tictactoe", "text-seed0", 40), ("b4d8b5a/moving_mnist", "autoencoder-seed0", 20)],
)
def test_a_half_trained_model_ends_where_its_release_ended(workdir, run, model, last):  # noqa: F811
    folder = epath.Path(workdir / "checkpoints" / model)

    def weights(step):
        with Checkpoints(folder) as checkpoints:
            return flat(checkpoints.restore(step)["params"])

    first, expected = weights(0), weights(last)
    shutil.rmtree(folder / str(last))
    run_again(RUNS[run]["flags"])
    np.testing.assert_array_equal(weights(0), first)
    np.testing.assert_allclose(weights(last), expected, atol=1e-4)


@pytest.mark.parametrize("name", ["adamw", "muon"])
def test_each_moment_of_the_optimiser_stays_with_its_parameter(tmp_path, name):
    # With eleven blocks, "layer10_attn" sorts before "layer1_attn", and "layer10" after "layer1".
    model, tx = Transformer(3, 4, 2, 11, 1), optimiser(Train(optimizer=name))
    shapes = jax.eval_shape(model.init, jax.random.key(0), model.example())
    rng = np.random.default_rng(0)
    nested = jax.tree.map(lambda x: rng.normal(size=x.shape).astype("f4"), shapes)["params"]
    old = {x: nested[x] for x in ("final_ln", "lm_head")}
    old |= {x: nested[x]["embedding"] for x in ("tokens", "positions")}
    for i in range(11):
        block = nested[f"layer{i}"]
        parts = {x: block[x] for x in ("pre_attn_norm", "pre_ffn_norm")}
        parts |= {"qkv": block["attn"]["qkv"], "attn": block["attn"]["out"]}
        parts |= {"mlp_fc": block["mlp"]["fc"], "mlp_proj": block["mlp"]["proj"]}
        old |= {f"layer{i}_{part}": x for part, x in parts.items()}

    def moments(params):
        """The optimiser's state, in which each moment is a copy of its parameter."""

        def fill(path, like):
            keys, value = [getattr(x, "key", None) for x in path], params
            if "params" not in keys:
                return np.zeros(like.shape, like.dtype)
            for key in keys[keys.index("params") + 1 :]:
                value = value[key]
            return value

        return jax.tree.map_with_path(fill, jax.eval_shape(tx.init, {"params": params}))

    (tmp_path / "model.json").write_text(json.dumps({"class": "Transformer"}))
    with Checkpoints(epath.Path(tmp_path), keep=()) as checkpoints:
        checkpoints.save(1, {"params": {"params": old}, "optimiser": jax.tree.leaves(moments(old))})
        found = checkpoints.restore(1, tx)
    expected = {"params": {"params": nested}, "optimiser": moments(nested)}
    jax.tree.map(np.testing.assert_array_equal, found, expected)


def test_a_users_module_keeps_its_names():
    params = {"down0": {}, "up0": {}}
    assert (
        migrations.upgrade_parameters({"class": "Autoencoder", "objective": {}}, params) is params
    )
