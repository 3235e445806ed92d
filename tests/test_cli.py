import json
import os
import pathlib
import signal
import subprocess
import sys

import pytest

from prh_jax import cli
from prh_jax.errors import UserError
from prh_jax.settings import loading

ROOT = pathlib.Path(__file__).parents[1]
PROGRAM = '''"""A program that prints its request."""
import json, sys
from absl import flags
from prh_jax import cli, errors

FAIL = flags.DEFINE_string("fail", "", "What to raise.")
flags.DEFINE_integer("process_id", 0, "A number.")

def main(request):
    if FAIL.value:
        raise {
            "os": OSError(28, "No space left on device"),
            "memory": MemoryError(),
            "xla": RuntimeError("RESOURCE_EXHAUSTED: Out of memory allocating 9 bytes.\\nBuffers:"),
            "term": errors.Preempted(),
            "int": KeyboardInterrupt(),
        }[FAIL.value]
    print(json.dumps([request.config.seed, request.workdir, "jax" in sys.modules]))

cli.run(main)
'''


def read(spec, *arguments):
    overrides, others = cli.split_overrides(arguments)
    assert not others
    return cli.read_request(spec, overrides)


def user_config(folder, body, name="mine.py"):
    (folder / name).write_text(f"from prh_jax.config import *\n{body}\n")
    return str(folder / name)


@pytest.fixture
def program(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    return lambda *arguments: subprocess.run(
        [sys.executable, "program.py", *arguments],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
    )


@pytest.mark.parametrize(
    "spec, width, workdir",
    [
        ("tictactoe", 64, "runs/tictactoe"),
        ("tictactoe:default", 64, "runs/tictactoe"),
        ("tictactoe:smoke", 16, "runs/tictactoe-smoke"),
        (f"{ROOT}/configs/tictactoe.py:paper", 256, "runs/tictactoe-paper"),
    ],
)
def test_config_by_name_or_file(spec, width, workdir):
    request = read(spec)
    assert (request.config.model.width, request.workdir) == (width, workdir)


@pytest.mark.parametrize("name", loading.shipped())
def test_every_shipped_variant_loads(name):
    path = loading.shipped()[name]
    assert "default" in loading.variants(path)
    for variant in loading.variants(path):
        assert loading.load(loading.Source(path, variant)).study


@pytest.mark.parametrize(
    "arguments, name, expected",
    [
        (["--config.seed", "3"], "seed", 3),
        (["--config.seed=1", "--config.seed=2"], "seed", 2),
        (["--config.gallery_clips=1e3"], "gallery_clips", 1000),
        (["--config.temperature=1e-3"], "temperature", 0.001),
        (["--config.temperature=2"], "temperature", 2.0),
        (["--config.metrics=cka,svcca"], "metrics", ("cka", "svcca")),
        (["--config.metrics=('cka', 'svcca')"], "metrics", ("cka", "svcca")),
        (["--config.metrics=cka"], "metrics", ("cka",)),
        (["--config.dts=(1,2)"], "dts", (1.0, 2.0)),
        (["--config.dts=[1, 2]"], "dts", (1.0, 2.0)),
        (["--config.dts=(4,)"], "dts", (4.0,)),
        (["--config.dts=4"], "dts", (4.0,)),
        (["--config.same_clip_negatives=False"], "same_clip_negatives", False),
        (["--config.same_clip_negatives", "false"], "same_clip_negatives", False),
        (["--noconfig.same_clip_negatives"], "same_clip_negatives", False),
        (["--config.same_clip_negatives", "--config.seed=1"], "same_clip_negatives", True),
    ],
)
def test_overrides_take_the_type_of_their_field(tmp_path, arguments, name, expected):
    spec = user_config(tmp_path, "get_config = lambda: TemporalConfig()")
    assert repr(getattr(read(spec, *arguments).config, name)) == repr(expected)


@pytest.mark.parametrize("path", ["my runs/a,b:c=(1).npz", "007", "gs://bucket/a.npy", "true"])
def test_text_stays_text(path):
    assert read("compare", f"--config.a={path}", "--config.b", path).config.a == path


def test_home_is_expanded(monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    assert read("compare", "--config.a=~/a.npy").settings.a == "/home/me/a.npy"


@pytest.mark.parametrize(
    "spec, argument, message",
    [
        ("tictactoe", "--config.model.widht=3", "no field 'model.widht'; did you mean model.width"),
        ("tictactoe", "--config.steps=3", "did you mean train.steps"),
        ("tictactoe", "--config.model=3", "group of fields; set one of model.width"),
        ("tictactoe", "--config.seed=1.5", "seed='1.5' has the wrong type; give a whole number"),
        ("tictactoe", "--config.seed=inf", "give a whole number"),
        ("tictactoe", "--config.seed", "--config.seed has no value"),
        ("tictactoe", "--config.seed=-1", "at least 0"),
        ("tictactoe", "--config.probe.c=high", "give a number"),
        ("tictactoe", "--config.analysis.center=maybe", "give true or false"),
        ("tictactoe", "--config.metrics=", "metrics is empty"),
        ("tictactoe", "--config.metrics=cka,ckaa", "metrics=ckaa is impossible"),
        ("tictactoe:huge", "--config.seed=0", "no variant 'huge'; choose one of smoke, default"),
        ("tictacto", "--config.seed=0", "did you mean tictactoe"),
        ("", "--config.seed=0", "--config is missing; .* compare"),
    ],
)
def test_mistakes_are_named(spec, argument, message):
    with pytest.raises(UserError, match=message):
        _ = read(spec, argument).config


def test_a_users_file_may_have_any_name(tmp_path):
    body = (
        "def get_config(variant):\n    return TicTacToeConfig(seed=len(variant), metrics=['cka'])"
    )
    spec = user_config(tmp_path, body, "a b,c:d.py")
    assert (read(spec).config.seed, read(f"{spec}:big").config.seed) == (len("default"), 3)
    assert read(spec).config.metrics == ("cka",)


@pytest.mark.parametrize(
    "body, variant, message",
    [
        ("", "", "define get_config"),
        ("def get_config(:", "", "raised SyntaxError"),
        ("get_config = lambda: {}", "", "returned a dict"),
        ("get_config = lambda: TicTacToeConfig()", ":big", "no variant 'big'"),
        ("get_config = lambda variant: {}[variant]", ":big", "no variant 'big'"),
        ("get_config = lambda: TicTacToeConfig(seed='x')", "", "give a whole number"),
        ("c = TicTacToeConfig(); c.train.step = 1; get_config = lambda: c", "", "train.steps"),
    ],
)
def test_mistakes_in_a_users_file_are_named(tmp_path, body, variant, message):
    with pytest.raises(UserError, match=message):
        read(user_config(tmp_path, body) + variant)


def test_an_override_may_come_before_the_config(program):
    result = program("--config.seed=3", "--config", "tictactoe", "--workdir=a b")
    assert json.loads(result.stdout) == [3, "a b", False]


@pytest.mark.slow
@pytest.mark.parametrize(
    "argument, status, message",
    [
        ("--config.sed=1", 2, "did you mean seed?"),
        ("--workdr=x", 2, "Unknown flag --workdr; did you mean --workdir?"),
        ("--seed=1", 2, "did you mean --config.seed?"),
        ("--process_id=x", 2, "--process_id=x"),
        ("stray", 2, "Unexpected argument 'stray'"),
        ("--fail=os", 1, "No space left on device"),
        ("--fail=memory", 1, "error: Out of memory. Use fewer"),
        ("--fail=xla", 1, "allocating 9 bytes). Use fewer"),
        ("--fail=term", 143, "resume"),
        ("--fail=int", 130, "resume"),
    ],
)
def test_a_failure_is_one_line(program, argument, status, message):
    result = program("--config=tictactoe", argument)
    (line,) = result.stderr.splitlines()
    assert result.returncode == status
    assert message in line


ENDLESS = """
import jax
from prh_jax import cli, main, studies
from prh_jax.backend import threads

def endless(_=None):
    loop = jax.jit(lambda x: jax.lax.while_loop(lambda x: x < 2, jax.numpy.cos, x))
    loop = loop.lower(0.0).compile()
    print("started", flush=True)
    loop(0.0).block_until_ready()

studies.run = lambda *_: {call}
cli.run(main.main)
"""


@pytest.mark.slow
@pytest.mark.parametrize("call", ["endless()", "threads.concurrently(endless, range(2))"])
def test_ctrl_c_ends_a_program_that_xla_never_returns_from(tmp_path, call):
    (tmp_path / "program.py").write_text(ENDLESS.format(call=call))
    with subprocess.Popen(
        [sys.executable, tmp_path / "program.py", "--config=tictactoe:smoke"],
        env=os.environ | {"PYTHONPATH": str(ROOT), "JAX_PLATFORMS": "cpu"},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            assert process.stdout.readline().startswith("started")
            with pytest.raises(subprocess.TimeoutExpired):
                process.wait(0.5)
            process.send_signal(signal.SIGINT)
            _, err = process.communicate(timeout=60)
        finally:
            process.kill()
    assert (process.returncode, err) == (130, "Interrupted; run the same command to resume.\n")


def test_help_lists_configs_flags_and_fields(program):
    plain = program("--help")
    assert plain.returncode == 0
    assert "smoke, default, paper" in plain.stdout and "--process_id" in plain.stdout
    fields = program("--config=tictactoe:smoke", "--config.seed=5", "-h").stdout
    assert "--config.model.width=16\n" in fields and "--config.seed=5\n" in fields
