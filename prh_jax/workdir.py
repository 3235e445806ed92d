"""The stored form of a run: its version, its settings, and which other settings may resume it."""

import dataclasses
import json
from typing import Any

from etils import epath

from prh_jax import files
from prh_jax.config import Config
from prh_jax.errors import UserError, require

FORMAT_VERSION = 1

# These sit among the training settings but leave the weights alone. The data's own fingerprint
# stands in for its paths, so that it may move.
_FREE_FIELDS = (
    "train.eval_every",
    "train.checkpoint_every",
    "data.path",
    "data.splits",
    "data.data_dir",
)


def describe(config: Config) -> dict[str, Any]:
    """The content of `config.json`."""
    record = {"format_version": FORMAT_VERSION, "study": config.study}
    return json.loads(json.dumps(record | {"config": dataclasses.asdict(config)}))


def read_description(path: epath.Path) -> dict[str, Any]:
    file = path / "config.json"
    require(file.exists(), f"{path} holds no run: it has no config.json.")
    try:
        record = files.read_json(file)
        version, _, _ = record["format_version"], record.get("study"), record.get("config")
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{file} is not a prh_jax run's; choose another --workdir.") from None
    require(
        version <= FORMAT_VERSION,
        f"{path} has format version {version}, from a newer prh_jax; this one reads up to version "
        f"{FORMAT_VERSION}. Upgrade prh_jax, or choose another --workdir.",
    )
    return record


def _flatten(settings: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        flat |= (
            _flatten(value, f"{prefix}{name}.")
            if isinstance(value, dict)
            else {prefix + name: value}
        )
    return flat


def _has_models(path: epath.Path) -> bool:
    return (path / "checkpoints").exists()


def claim(path: epath.Path, config: Config) -> None:
    """Records the settings, or refuses a workdir whose models were trained with others."""
    new = describe(config)
    if (path / "config.json").exists():
        old = read_description(path)
        require(
            old["study"] == config.study,
            f"{path} holds a {old['study']} run, not {config.study}; choose another --workdir.",
        )
        was, now = _flatten(old["config"]), _flatten(new["config"])
        changes = [
            f"{name} (was {was[name]}, now {now[name]})"
            for name in now
            if name.split(".")[0] in config.training_fields
            and name not in _FREE_FIELDS
            and was.get(name, now[name]) != now[name]
        ]
        require(
            not (changes and _has_models(path)),
            f"{path} holds models trained with other settings: {', '.join(changes)}. Restore "
            "them, or choose another --workdir.",
        )
        if old != new and (path / "results.json").exists():
            results = files.read_json(path / "results.json")
            files.write_json(path / "results.json", results | {"complete": False})
    files.write_json(path / "config.json", new)


def pin_data(path: epath.Path, fingerprint: str) -> None:
    """Records which data the models see, or refuses if they have seen other data."""
    file = path / "data.json"
    require(
        not (file.exists() and _has_models(path))
        or files.read_json(file)["fingerprint"] == fingerprint,
        f"{path} holds models trained on other data than data.path and data.splits now give. "
        "Restore the data, or choose another --workdir.",
    )
    files.write_json(file, {"fingerprint": fingerprint})
