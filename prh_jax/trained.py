"""Chooses one of a workdir's models, and loads it."""

from etils import epath

from prh_jax import workdir
from prh_jax.errors import require
from prh_jax.studies import stored_models
from prh_jax.studies.stored_models import TrainedModel
from prh_jax.workdir import files


def load_model(
    path: epath.PathLike,
    model: str,
    *,
    seed: int | None = None,
    dt: float | None = None,
    width: int | None = None,
    step: int | None = None,
    world: str | None = None,
) -> TrainedModel:
    """Loads a model that a study trained.

    A checkpoint names its world and encoding, or its video objective. If they are your own, run
    the config file that registers them first.

    Args:
        path: The study's workdir.
        model: The name of an encoding, such as "text" or "image", or of a video objective, such as
            "autoencoder" or "contrastive".
        seed: The default is the run's first.
        dt: Chooses among the models of a study that trained one for each window.
        width: Chooses among the models of `convergence`.
        step: The default is the latest checkpoint. Step 0 is the untrained network.
        world: Chooses among the models of `video_worlds`.

    Returns:
        The model, whose `activations` gives a row for each input at every point.

    Raises:
        UserError: If no model or several fit, or if what the checkpoint names is not registered or
            has changed since training.

    Example:
        >>> model = load_model("runs/tictactoe", "image")  # doctest: +SKIP
        >>> model.activations(["X22 O32 X31"])["final_ln"].shape  # doctest: +SKIP
        (1, 64)
    """
    path = epath.Path(path)
    settings = workdir.read_description(path)["config"]
    seed = settings["seed"] if seed is None else seed
    wanted = {"model": model, "seed": seed, "dt": dt, "width": width, "world": world}
    cards = {file.parent: files.read_json(file) for file in path.glob("checkpoints/*/model.json")}
    matches = [
        folder
        for folder, card in cards.items()
        if all(
            value in (None, (card | card["module"] | card["keys"]).get(key))
            for key, value in wanted.items()
        )
    ]
    require(
        len(matches) == 1,
        f"{len(matches)} models in {path} fit that request; name one of: "
        + ", ".join(sorted(folder.name for folder in matches or cards)),
    )
    return stored_models.load(matches[0], step)
