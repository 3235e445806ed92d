"""The public surface, as data: names, arguments, flags, and the fields of every shipped config."""

import dataclasses
import inspect
import json
import re
import subprocess
import sys

from docs import make_api
from prh_jax import cli
from prh_jax.settings import loading
from prh_jax.settings.common import walk


def arguments(function):
    """[name, kind, default] of each argument, in order; the default is None where there is none."""

    def default(parameter):
        if parameter.default is parameter.empty:
            return None
        return re.sub(r" at 0x\w+", "", repr(parameter.default))

    if inspect.isclass(function) and issubclass(function, BaseException):
        return []
    parameters = inspect.signature(function).parameters.values()
    return [[each.name, each.kind.name, default(each)] for each in parameters]


def members(kind):
    fields = (
        [field.name for field in dataclasses.fields(kind)]
        if hasattr(kind, "__dataclass_fields__")
        else []
    )
    return sorted(name for name in {*dir(kind), *fields} if not name.startswith("_"))


def flags(program):
    command = [sys.executable, "-m", f"prh_jax.{program}", "--help"]
    text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return re.findall(r"^  (--\S+)", text, re.MULTILINE)


def settings(spec):
    """A shipped config's values, by dotted field."""

    def leaves(tree, prefix=""):
        for name, value in tree.items():
            if isinstance(value, dict):
                yield from leaves(value, f"{prefix}{name}.")
            else:
                yield prefix + name, value

    tree = dataclasses.asdict(cli.read_request(spec, {}).settings)
    return json.loads(json.dumps(dict(leaves(tree))))


def choices(spec):
    """The values that a field may take, where they are few."""
    fields = walk(cli.read_request(spec, {}).settings)
    among = {name: field.metadata.get("among") for name, field, _ in fields}
    return {name: list(values) for name, values in among.items() if values}


def names():
    """Everything that docs/api.md lists."""
    for module in make_api.MODULES:
        for name, value in make_api.public(module).items():
            yield f"{module}.{name}", value
            yield from ((f"{module}.{name}.{x}", f) for x, f in make_api.methods(value).items())


def describe():
    shipped = loading.shipped()
    specs = [f"{name}:{each}" for name, path in shipped.items() for each in loading.variants(path)]
    return {
        "names": {
            name: {
                "arguments": arguments(value),
                "members": members(value) if inspect.isclass(value) else [],
            }
            for name, value in names()
        },
        "flags": {program: flags(program) for program in ("main", "sweep", "check")},
        "configs": {spec.removesuffix(":default"): settings(spec) for spec in specs},
        "choices": {name: choices(name) for name in shipped},
    }
