"""Imports point down, and only `backend/` knows what the programs run on."""

import ast
import graphlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

import prh_jax
from prh_jax import cli
from prh_jax.settings import loading

PACKAGE = Path(prh_jax.__file__).parent
SOURCES = sorted(path for path in PACKAGE.rglob("*.py") if "configs" not in path.parts)
STUDIES = {path.parent.name for path in PACKAGE.glob("studies/*/study.py")}
# From the bottom up. A part may import those on the lines above its own.
LEVELS = [
    {"errors", "arrays", "array_bytes", "notebook"},
    {"backend", "settings"},
    {"maps"},
    {"workdir", "metrics", "probes", "models"},
    {"io"},
    {"extraction", "training", "analysis"},
    {"reporting"},
    {"studies"},
    {"config", "trained", "games", "video", "report", "selftest"},
    {"cli", "__init__"},
    {"main", "sweep", "check"},
]
LEVEL = {part: height for height, parts in enumerate(LEVELS) for part in parts}
ASKS_FOR_THE_BACK_END = re.compile(
    r"default_backend|platform_dependent|\.platform\b|get_backend|[\"'](cpu|gpu|tpu|cuda)[\"']"
    r"|\b(is|on)_(cpu|gpu|tpu|accelerator)\b"
)


def name_of(path):
    return path.relative_to(PACKAGE).as_posix()


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            assert node.level == 0
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_imports_point_down():
    wrong = []
    for path in SOURCES:
        own = name_of(path).removesuffix(".py").split("/")
        for name in imports(path):
            package, *target = name.split(".")
            if package != "prh_jax":
                continue
            if target[0] != own[0] and LEVEL[target[0]] >= LEVEL[own[0]]:
                wrong.append(f"{name_of(path)} imports {name}")
            elif own[0] == target[0] == "studies" and target[1] in STUDIES - {own[1]}:
                wrong.append(f"{name_of(path)} imports another study's {name}")
    assert not wrong


def test_no_module_imports_itself_by_way_of_others():
    def module_of(path):
        dotted = name_of(path).removesuffix(".py").replace("/", ".")
        return f"prh_jax.{dotted}".removesuffix(".__init__")

    modules = {module_of(path): path for path in SOURCES}
    graph = {
        module: {name if name in modules else name.rpartition(".")[0] for name in imports(path)}
        for module, path in modules.items()
    }
    assert "prh_jax.errors" in graph["prh_jax.cli"]
    graphlib.TopologicalSorter(graph).prepare()  # Raises a CycleError that lists the circle.


def test_each_study_is_in_the_folder_that_its_config_names():
    presets = {"tictactoe", "connect_four", "moving_mnist", "hmdb51"}
    assert set(loading.shipped()) - presets | {"games"} == STUDIES
    assert all((PACKAGE / "studies" / study / "report.py").exists() for study in STUDIES)


def test_only_the_back_end_asks_what_it_is_on():
    def asks(path):
        # PyTorch's own name for host memory says nothing of where JAX runs.
        return ASKS_FOR_THE_BACK_END.search(path.read_text().replace('map_location="cpu"', ""))

    assert {name_of(path).split("/")[0] for path in SOURCES if asks(path)} == {"backend"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("statement", "unwanted"),
    [
        (
            "import prh_jax.maps, prh_jax.metrics, prh_jax.probes",
            {"flax", "tensorflow_datasets", "matplotlib", "torch"},
        ),
        (
            "from prh_jax import cli, main, sweep; from prh_jax.settings import loading\n"
            "for name in loading.shipped(): loading.load(loading.locate(name))",
            {"jax"},
        ),
    ],
)
def test_what_an_import_does_not_load(statement, unwanted):
    command = [sys.executable, "-c", f"import sys\n{statement}\nprint(*sys.modules)"]
    loaded = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    assert not unwanted & set(loaded)


def test_every_shipped_variant_is_valid():
    needed = {
        "compare": {"a": "a", "b": "b"},
        "survey": {"models": "a,b"},
        "trajectory": {"reference": "a", "checkpoints": "b"},
        "hmdb51": {"data.path": "x"},
        "video": {"data.path": "x"},
    }
    assert {"tictactoe", "convergence", "moving_mnist", *needed} <= set(loading.shipped())
    for name, path in loading.shipped().items():
        for variant in loading.variants(path):
            assert cli.read_request(f"{name}:{variant}", needed.get(name, {})).config.study


def test_every_folder_is_a_package_that_setuptools_will_discover():
    assert all((path.parent / "__init__.py").exists() for path in SOURCES)
