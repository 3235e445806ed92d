"""Opening a workdir: its format version, its settings, and which other settings may resume it."""

import dataclasses
import json

from etils import epath

from prh_jax.errors import require
from prh_jax.settings.common import Config
from prh_jax.workdir import bookkeeping, files, migrations, ownership
from prh_jax.workdir.files import Json

FORMAT_VERSION = 1

# Training settings that may change between runs, since they alter no trained model. The first three
# only choose which models exist. The data's paths are free because its fingerprint is checked.
_FREE_FIELDS = (
    "seed",
    "dts",
    "widths",
    "train.eval_every",
    "train.checkpoint_every",
    "train.side_by_side",
    "data.path",
    "data.splits",
    "data.data_dir",
)
# Every run and sweep writes these, so a user's file of such a name is reported before any work.
COMMON_OUTPUTS = ("report.html", "summary.csv", "alignment.csv", "calibration.csv")


def describe(config: Config) -> Json:
    """The content of `config.json`."""
    record = {"format_version": FORMAT_VERSION, "study": config.study}
    return json.loads(json.dumps(record | {"config": dataclasses.asdict(config)}))


def _check_version(path: epath.Path) -> None:
    """Refuses a run or a sweep whose files may mean something that this release does not know."""
    for name in ("config.json", "results.json", "sweep.json"):
        record = files.read_record(path / name, ["format_version"]) or {}
        version = record.get("format_version")
        require(
            not isinstance(version, int) or version <= FORMAT_VERSION,
            f"{path} has format version {version}, from a newer prh_jax; this one reads up to "
            f"version {FORMAT_VERSION}. Upgrade prh_jax, or choose another --workdir.",
        )


def prepare(path: epath.Path) -> None:
    """Brings the record of which files are a run's up to date. Call it before any write."""
    _check_version(path)
    migrations.add_ownership_record(path)
    written = [name for name in bookkeeping.names(path) if ownership.was_written(path, name)]
    bookkeeping.reclaim(path, written)


def read_results(path: epath.Path) -> Json | None:
    """`results.json` in today's format, or None if it is missing or damaged."""
    results = bookkeeping.read(path, "results.json")
    return migrations.upgrade_results(results) if results else None


def _description(path: epath.Path) -> Json | None:
    _check_version(path)
    # `results.json` has its own copy of the settings.
    return bookkeeping.read(path, "config.json") or bookkeeping.read(path, "results.json")


def read_description(path: epath.Path) -> Json:
    """What `describe` gave for the run in this workdir. Raises `UserError` if there is none."""
    record, file = _description(path), path / "config.json"
    require(record or file.exists(), f"{path} holds no run: it has no config.json.")
    require(record, f"{file} is damaged, or is not a prh_jax run's; choose another workdir.")
    return record or {}


def _flatten(settings: Json, prefix: str = "") -> Json:
    """Nested settings by dotted name, such as "train.steps"."""
    flat: Json = {}
    for name, value in settings.items():
        if isinstance(value, dict):
            flat |= _flatten(value, f"{prefix}{name}.")
        else:
            flat[prefix + name] = value
    return flat


def _models(path: epath.Path) -> list[epath.Path]:
    return [(path / card).parent for card in ownership.recorded(path, "checkpoints/*/model.json")]


def _has_trained_models(path: epath.Path) -> bool:
    steps = (step for model in _models(path) for step in files.matching(model, "*"))
    return any(step.isdigit() and step != "0" for step in steps)


def _forget_untrained_models(path: epath.Path) -> None:
    """Deletes checkpoints of step 0: under new settings, their initial weights would be wrong."""
    for model in _models(path):
        if (model / "0").exists():
            (model / "0").rmtree()
        ownership.remove(path, f"checkpoints/{model.name}/model.json")


def _training_changes(old: Json, config: Config) -> list[str]:
    """A phrase for each setting that would train other models than the stored settings did."""
    was = migrations.upgrade_settings(_flatten(old["config"]), config)
    now, free = _flatten(describe(config)["config"]), set(_FREE_FIELDS)
    if now.get("plateau"):  # the evaluations then decide when training stops
        free.remove("train.eval_every")
    return [
        f"{name} (was {was.get(name, 'absent')}, now {now.get(name, 'absent')})"
        for name in now | was
        if name.split(".")[0] in config.training_fields
        and name not in free
        and was.get(name) != now.get(name)
    ]


def require_resumable(path: epath.Path, config: Config) -> None:
    """Refuses a workdir of another study, or whose models were trained with other settings."""
    old = _description(path)
    trained, results = _has_trained_models(path), bookkeeping.read(path, "results.json")
    require(
        old or not trained,
        f"{path / 'config.json'} is missing or damaged, so nothing says how the models beside it "
        "were trained. Restore it, or choose another --workdir.",
    )
    changes = []
    if old and (trained or results):
        require(
            old["study"] == config.study,
            f"{path} holds a {old['study']} run, not {config.study}; choose another --workdir.",
        )
        changes = _training_changes(old, config)
    require(
        not (changes and trained),
        f"{path} holds models trained with other settings: {', '.join(changes)}. Restore "
        "them, or choose another --workdir.",
    )


def claim(path: epath.Path, config: Config) -> None:
    """Records the settings, or refuses a workdir that they may not resume."""
    old, new = _description(path), describe(config)
    require(
        not bookkeeping.read(path, "sweep.json"), f"{path} holds a sweep; choose another --workdir."
    )
    prepare(path)
    ownership.require_free(path, "config.json", "results.json", *COMMON_OUTPUTS)
    require_resumable(path, config)
    if not _has_trained_models(path):
        _forget_untrained_models(path)
    if old != new:
        bookkeeping.mark_incomplete(path)
    ownership.write(path, {"config.json": files.to_json(new)})


def pin_data(path: epath.Path, fingerprint: str) -> None:
    """Records which data the models see, or refuses if they have seen other data."""
    if _has_trained_models(path):
        pinned = (bookkeeping.read(path, "data.json") or {}).get("fingerprint")
        pinned = pinned or (read_results(path) or {}).get("data")
        require(
            pinned,
            f"{path / 'data.json'} is missing or damaged, so nothing says which data the models "
            "beside it saw. Restore it, or choose another --workdir.",
        )
        require(
            pinned == fingerprint,
            f"{path} holds models trained on other data than data.path and data.splits now give. "
            "Restore the data, or choose another --workdir.",
        )
    ownership.write(path, {"data.json": files.to_json({"fingerprint": fingerprint})})
