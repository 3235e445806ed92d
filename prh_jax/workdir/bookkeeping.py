"""The JSON files in which a run or a sweep describes itself, and their recovery after damage."""

from collections.abc import Iterable

from etils import epath

from prh_jax.workdir import files, ownership
from prh_jax.workdir.files import Json

# The keys that tell each file from a user's file of the same name. It opens with the first.
_KEYS = {
    "config.json": ("format_version", "study", "config"),
    "results.json": ("format_version", "study", "config", "tables"),
    "data.json": ("fingerprint",),
    "sweep.json": ("study", "tables"),
    "model.json": ("keys", "class", "module"),
}
PAGE_OPENING = b'<!doctype html>\n<html lang="en">\n<head>\n<meta charset="utf-8">\n'


def read(workdir: epath.Path, name: str) -> Json | None:
    """The content of one of these files, or None if it is missing, damaged or the user's."""
    return files.read_record(workdir / name, _KEYS[name.rpartition("/")[2]])


def mark_incomplete(workdir: epath.Path) -> None:
    """Marks the results as out of date, so that a sweep does not merge them."""
    results = read(workdir, "results.json")
    if results and ownership.owns(workdir, "results.json"):
        ownership.write(workdir, {"results.json": files.to_json(results | {"complete": False})})


def names(workdir: epath.Path) -> list[str]:
    """The files that `reclaim` can recognise: these JSON files, and the report."""
    cards = files.matching(workdir, "checkpoints/*/model.json")
    return [*(name for name in _KEYS if name != "model.json"), *cards, "report.html"]


def _is_recognised(name: str, content: bytes) -> bool:
    """Whether the content is a run's JSON file, whole or truncated, or a truncated report."""
    if name == "report.html":
        return PAGE_OPENING.startswith(content[: len(PAGE_OPENING)]) and b"</html>" not in content
    keys = _KEYS[name.rpartition("/")[2]]
    if (record := files.parse_record(content, ())) is not None:
        return set(keys) <= set(record)
    opening = f'{{"{keys[0]}":'.encode()
    return opening.startswith(b"".join(content.split())[: len(opening)])


def reclaim(workdir: epath.Path, names: Iterable[str]) -> None:
    """Records as the run's own those of the files whose content shows them to be.

    A truncated file no longer has the digest that `ownership` knows, so without this it would pass
    for the user's, and the run would refuse to write it again.
    """
    for name in names:
        content = files.read(workdir / name)
        if content is not None and _is_recognised(name, content):
            ownership.record(workdir, name, content)
