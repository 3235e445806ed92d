"""From `--config=NAME[:VARIANT]` and `--config.FIELD=VALUE` to a study's typed settings."""

import dataclasses
import difflib
import inspect
import os
import pathlib
import runpy
import typing
from collections.abc import Iterable, Mapping
from typing import Any

from prh_jax.errors import UserError, require
from prh_jax.settings.common import Config, walk

_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_EXPECTED = {bool: "true or false", int: "a whole number", float: "a number"}


@dataclasses.dataclass(frozen=True)
class Source:
    """A config file, and the variant asked of it (empty: the file's default)."""

    path: pathlib.Path
    variant: str = ""

    @property
    def name(self) -> str:
        stem = self.path.stem
        return stem if self.variant in ("", "default") else f"{stem}-{self.variant}"


def suggest(word: str, known: Iterable[str]) -> str:
    """Returns "did you mean ...?" for the known name nearest to `word`, or "" if none is near."""
    known = list(known)
    near = [name for name in known if name.split(".")[-1] == word.split(".")[-1]]
    near += difflib.get_close_matches(word, known, n=1, cutoff=0.7)
    return f"did you mean {near[0]}?" if near else ""


def shipped() -> dict[str, pathlib.Path]:
    package = pathlib.Path(__file__).resolve().parents[1]
    installed, checkout = package / "configs", package.parent / "configs"
    folder = installed if installed.is_dir() else checkout
    return {path.stem: path for path in sorted(folder.glob("[!_]*.py"))}


def variants(path: pathlib.Path) -> tuple[str, ...]:
    return tuple(runpy.run_path(str(path)).get("VARIANTS", ()))


def locate(spec: str) -> Source:
    """Finds the file behind `file.py[:variant]` or `name[:variant]`."""
    spec = os.path.expanduser(spec)
    name, variant = spec, ""
    if ":" in spec and not spec.endswith(".py"):
        name, _, variant = spec.rpartition(":")
    known = shipped()
    path = known.get(name, pathlib.Path(name))
    if not path.is_file():
        remedy = suggest(path.stem, known) or f"give a .py file or one of {', '.join(known)}."
        raise UserError(f"--config={spec} is neither a file nor a shipped config; {remedy}")
    require(path.suffix == ".py", f"{path} is not a config; give a .py file with get_config.")
    return Source(path, variant)


def _call_get_config(source: Source) -> object:
    path, variant = source.path, source.variant
    module = runpy.run_path(str(path))
    require("get_config" in module, f"{path} is not a config; define get_config(variant) in it.")
    get_config = module["get_config"]
    parameters = list(inspect.signature(get_config).parameters.values())
    if not variant and all(each.default is not each.empty for each in parameters):
        return get_config()
    variant = variant or "default"
    unknown = f"{path.stem} has no variant {variant!r}"
    if not parameters:
        require(variant == "default", f"{unknown}; leave it out.")
        return get_config()
    known = module.get("VARIANTS", (variant,))
    require(variant in known, f"{unknown}; choose one of {', '.join(known)}.")
    try:
        return get_config(variant)
    except KeyError as error:
        require(error.args != (variant,), f"{unknown}; see get_config in {path}.")
        raise


def load(source: Source) -> Config:
    """Returns the settings in a config file, not yet validated."""
    try:
        config = _call_get_config(source)
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"{source.path} raised {type(error).__name__}: {error}") from error
    if not isinstance(config, Config) or not hasattr(config, "study"):
        raise UserError(
            f"get_config in {source.path} returned a {type(config).__name__}; return a study's "
            "settings from prh_jax.config, such as TicTacToeConfig."
        )
    return typed(config)


def typed(config: Config) -> Config:
    """A copy with each value read as a flag's is, as dataclasses check neither names nor types."""
    for name, value in _assigned(config):
        is_tuple = typing.get_origin(field_type(config, name)) is tuple
        if is_tuple and isinstance(value, Iterable) and not isinstance(value, str):
            value = _parse_items(config, name, [*map(format_value, value)])
        else:
            value = parse_value(config, name, format_value(value))
        config = _replace(config, name, value)
    return config


def _assigned(settings: Any, prefix: str = "") -> Iterable[tuple[str, Any]]:
    for name, value in vars(settings).items():
        if dataclasses.is_dataclass(value):
            yield from _assigned(value, f"{prefix}{name}.")
        else:
            yield prefix + name, "" if value is None else value


def format_value(value: object) -> str:
    """Writes a value as `parse_value` reads it."""
    if isinstance(value, tuple | list):
        return f"({','.join(map(format_value, value))})"
    return str(value).lower() if isinstance(value, bool) else str(value)


def _parse_item(kind: type, text: str) -> Any:
    if kind is bool:
        return _BOOLEANS[text.lower()]
    if kind is int:
        return int(float(text)) if float(text).is_integer() else int(text)
    # A shell leaves the ~ of --flag=~/file as it is.
    return os.path.expanduser(text) if kind is str else kind(text)


def field_type(config: Config, name: str) -> Any:
    names = [leaf for leaf, _, _ in walk(config)]
    if name not in names:
        inside = [leaf for leaf in names if leaf.startswith(f"{name}.")]
        require(not inside, f"{name} is a group of fields; set one of {', '.join(inside)}.")
        remedy = suggest(name, names) or "add --help to list its fields."
        raise UserError(f"The {config.study} config has no field {name!r}; {remedy}")
    kind: Any = type(config)
    for part in name.split("."):
        kind = typing.get_type_hints(kind)[part]
    return kind


def _parse_items(config: Config, name: str, texts: list[str]) -> tuple[Any, ...]:
    """Reads each text as the type of the field `name`, or of its items if it is a tuple."""
    kind = field_type(config, name)
    is_tuple = typing.get_origin(kind) is tuple
    kind = typing.get_args(kind)[0] if is_tuple else kind
    try:
        return tuple(_parse_item(kind, text) for text in texts)
    except (KeyError, ValueError):
        expected = _EXPECTED[kind] + (", or several joined by commas" if is_tuple else "")
        raise UserError(
            f"{name}={','.join(texts)!r} has the wrong type; give {expected}."
        ) from None


def parse_value(config: Config, name: str, text: str | None) -> Any:
    """Reads `text` as the type of the field `name`. None is a flag given without a value."""
    kind = field_type(config, name)
    if text is None:
        require(kind is bool, f"--config.{name} has no value; pass --config.{name}=VALUE.")
        return True
    if typing.get_origin(kind) is not tuple:
        return _parse_items(config, name, [text])[0]
    items = text.strip()
    items = items[1:-1] if items[:1] + items[-1:] in ("()", "[]") else items
    return _parse_items(config, name, [x.strip(" '\"") for x in items.split(",") if x.strip()])


def _replace(settings: Any, name: str, value: object) -> Any:
    head, _, rest = name.partition(".")
    new = _replace(getattr(settings, head), rest, value) if rest else value
    return dataclasses.replace(settings, **{head: new})


def override(config: Config, overrides: Mapping[str, str | None]) -> Config:
    """Returns a copy of `config` with dotted fields set from their command-line text."""
    for name, text in overrides.items():
        config = _replace(config, name, parse_value(config, name, text))
    return config
