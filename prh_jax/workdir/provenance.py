"""Which code computes the numbers, so that those of other code are never taken for its own."""

import contextlib
import functools
import hashlib
import importlib.metadata
import json
import pathlib
import platform
from collections.abc import Iterable

from prh_jax.settings.known_metrics import BUILT_IN

_SOURCE = pathlib.Path(__file__).parents[1]
# These only draw the numbers, or only supply settings, which are compared by value.
_NOT_ANALYSIS = {"report", "reporting", "configs"}
_PACKAGES = (
    *("prh_jax", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint"),
    *("numpy", "scipy", "scikit-learn", "pandas"),
)
EXTRACTION_PACKAGES = ("torch", "transformers", "timm")
# Stands for a user's code in a digest or a stage's key. Such code may read any file or object, so
# nothing can show that it is unchanged, and what depends on it is never reused.
OWN_CODE = "+own-code"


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
    return dict(_installed(EXTRACTION_PACKAGES))


def code_digest() -> str:
    """Changes with any edit to the source of the analysis, and with its libraries' versions."""
    digest = hashlib.sha256(json.dumps(_installed(_PACKAGES)).encode())
    for file in sorted(_SOURCE.rglob("[!.]*.py")):
        if _NOT_ANALYSIS.isdisjoint(file.relative_to(_SOURCE).with_suffix("").parts):
            digest.update(file.read_bytes())
    return digest.hexdigest()[:12]


def analysis_digest(metrics: Iterable[str]) -> str:
    """`code_digest`, followed by `OWN_CODE` if a user registered any of these metrics."""
    return code_digest() + ("" if set(metrics) <= set(BUILT_IN) else OWN_CODE)
