"""Identifies the code and the library versions behind a result, so that no stale one is reused."""

import contextlib
import functools
import importlib.metadata
import json
import pathlib
import platform

from prh_jax.workdir import files

_SOURCE = pathlib.Path(__file__).parents[1]
# An edit to these changes no number: they draw results, or hold settings, which are compared.
_NOT_ANALYSIS = {"report", "reporting", "configs"}
_PACKAGES = (
    *("prh_jax", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint"),
    *("numpy", "scipy", "scikit-learn", "pandas"),
)


@functools.cache
def _installed(packages: tuple[str, ...]) -> dict[str, str]:
    found = {}
    for package in packages:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    return found


def versions() -> dict[str, str]:
    return {"python": platform.python_version(), **_installed(_PACKAGES)}


def extraction_versions() -> dict[str, str]:
    return dict(_installed(("torch", "transformers", "timm")))


def code_digest() -> str:
    """Changes with any edit to the source of the analysis, and with its libraries' versions."""
    sources = [
        file.read_bytes()
        for file in sorted(_SOURCE.rglob("[!.]*.py"))
        if _NOT_ANALYSIS.isdisjoint(file.relative_to(_SOURCE).with_suffix("").parts)
    ]
    return files.digest(b"".join([json.dumps(_installed(_PACKAGES)).encode(), *sources]))
