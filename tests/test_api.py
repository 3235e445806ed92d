"""Everything public is documented, its examples run, and docs/api.md is up to date."""

import doctest
import inspect
import re
import sys

import jax
import numpy as np
import pytest

from docs import make_api
from prh_jax import metrics, probes
from prh_jax.settings.known_metrics import METRICS

PUBLIC = {
    f"{module}.{name}": value
    for module in make_api.MODULES
    for name, value in make_api.public(module).items()
}
CLASSES = {name: value for name, value in PUBLIC.items() if inspect.isclass(value)}
FUNCTIONS = {name: value for name, value in PUBLIC.items() if name not in CLASSES}
METHODS = {
    f"{name}.{method_name}": method
    for name, kind in CLASSES.items()
    for method_name, method in make_api.methods(kind).items()
}
EVERYTHING = PUBLIC | METHODS
TOOLKIT = ("prh_jax.metrics.", "prh_jax.probes.", "prh_jax.maps.")
# These hand keywords on to a metric that the caller chooses, so they cannot list them.
PASS_OPTIONS_ON = {
    f"prh_jax.metrics.{name}"
    for name in ("calibrate", "difference", "interval", "layer_grid", "register")
}


@pytest.fixture(autouse=True)
def leave_no_trace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = dict(METRICS)
    yield
    METRICS.clear()
    METRICS.update(before)


def listed(value, *headings):
    sections = make_api.sections(value)
    text = "\n".join(sections.get(heading, "") for heading in headings)
    return re.findall(r"^\**(\w+):", text, re.MULTILINE)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_shows_and_explains_its_arguments(name):
    function = FUNCTIONS[name]
    signature, sections = inspect.signature(function), make_api.sections(function)
    hidden = [each for each in signature.parameters.values() if each.kind is each.VAR_KEYWORD]
    assert len(hidden) == (name in PASS_OPTIONS_ON)
    assert sections[""] and listed(function, "Args") == list(signature.parameters)
    assert "Returns" in sections or signature.return_annotation is None
    assert ">>>" in sections.get("Example", "")
    assert "References" in sections or not name.startswith(TOOLKIT)


@pytest.mark.parametrize("name", CLASSES)
def test_a_class_and_its_methods_are_explained(name):
    kind = CLASSES[name]
    # A dataclass with no docstring gets its signature for one.
    assert kind.__doc__ and not kind.__doc__.startswith(f"{kind.__name__}(")
    assert all(method.__doc__ for method in make_api.methods(kind).values())
    if name.startswith(TOOLKIT):
        assert set(listed(kind, "Args", "Attributes")) == set(inspect.signature(kind).parameters)


@pytest.mark.slow
@pytest.mark.parametrize("name", [k for k, v in EVERYTHING.items() if ">>>" in (v.__doc__ or "")])
def test_the_example_gives_what_it_shows(name):
    value = EVERYTHING[name]
    module = name.rsplit(".", 2 if name in METHODS else 1)[0]
    assumed = {"jax": jax, "jnp": jax.numpy, "np": np, "metrics": metrics, "probes": probes}
    known = vars(sys.modules[value.__module__]) | make_api.public(module) | assumed
    test = doctest.DocTestParser().get_doctest(inspect.getdoc(value), known, name, None, 0)
    runner = doctest.DocTestRunner(optionflags=doctest.NORMALIZE_WHITESPACE)
    assert runner.run(test).failed == 0


def test_the_reference_is_up_to_date():
    assert make_api.PAGE.read_text("utf-8") == make_api.render(), "Run `make docs`."
