"""The command line that the programs share. It loads no JAX, so `--help` is quick."""

import contextlib
import dataclasses
import errno
import functools
import json
import logging
import os
import re
import signal
import sys
import textwrap
from collections.abc import Callable, Iterator, Sequence
from typing import NoReturn

from absl import app, flags

from prh_jax.backend import interrupt
from prh_jax.errors import Preempted, UserError, require
from prh_jax.settings import descriptions, loading
from prh_jax.settings.common import Config, walk

_CONFIG = flags.DEFINE_string("config", "", "A .py file or a shipped config, then [:VARIANT].")
_WORKDIR = flags.DEFINE_string("workdir", "", "Where results go. Default: a folder in runs/.")

_OVERRIDE = re.compile(r"--?(?P<no>no)?config\.(?P<name>[^=]*)(?:=(?P<text>.*))?", re.DOTALL)
_HELP = {"-h", "-help", "--help", "--helpshort"}
# How XLA and TensorStore say that an allocation failed.
_NO_MEMORY = re.compile("RESOURCE_EXHAUSTED|Out of memory|bad_alloc")

Overrides = dict[str, str | None]


@dataclasses.dataclass(frozen=True)
class Request:
    """What the user asked for.

    Attributes:
      spec: `--config` as given.
      overrides: the text of each `--config.FIELD`; None where it came without a value.
      settings: the config with its overrides, not validated: a sweep may yet complete it.
    """

    spec: str
    overrides: Overrides
    settings: Config
    workdir: str

    @functools.cached_property
    def config(self) -> Config:
        self.settings.validate()
        return self.settings


def split_overrides(arguments: Sequence[str]) -> tuple[Overrides, list[str]]:
    """Separates `--config.FIELD` flags, which absl cannot know in advance, from the others."""
    overrides: Overrides = {}
    others, queue = [], list(arguments)
    while queue:
        argument = queue.pop(0)
        match = _OVERRIDE.fullmatch(argument)
        if not match:
            others.append(argument)
        elif match["no"]:
            require(match["text"] is None, f"{argument} takes no value; leave it out.")
            overrides[match["name"]] = "false"
        elif match["text"] is None and queue and not queue[0].startswith("--"):
            overrides[match["name"]] = queue.pop(0)
        else:
            overrides[match["name"]] = match["text"]
    return overrides, others


def read_request(spec: str, overrides: Overrides, workdir: str = "", suffix: str = "") -> Request:
    if not spec:
        names = ", ".join(loading.shipped())
        raise UserError(f"--config is missing; give a .py file or one of {names}.")
    source = loading.locate(spec)
    settings = loading.override(loading.load(source), overrides)
    workdir = os.path.expanduser(workdir) or f"runs/{source.name}{suffix}"
    return Request(spec, overrides, settings, workdir)


def _own_flags() -> list[flags.Flag]:
    modules = (__name__, sys.modules["__main__"])
    return [flag for module in modules for flag in flags.FLAGS.get_flags_for_module(module)]


def _parse_flags(argv: list[str]) -> Overrides:
    try:
        overrides, others = split_overrides(flags.FLAGS.read_flags_from_files(argv[1:]))
        stray = flags.FLAGS([argv[0], *(each for each in others if each not in _HELP)])[1:]
    except flags.UnrecognizedFlagError as error:
        raise UserError(_unknown_flag(error.flagname, others)) from None
    except flags.Error as error:
        raise UserError(f"{str(error).rstrip('.')}; see --help.") from None
    if _HELP & set(argv):
        print(_help(overrides))
        sys.exit(0)
    if stray:
        raise UserError(
            f"Unexpected argument {stray[0]!r}; write flags as --name=value, and quote a value "
            "that holds spaces."
        )
    return overrides


def _unknown_flag(name: str, arguments: list[str]) -> str:
    known = [flag.name for flag in _own_flags()]
    for argument in arguments:
        if argument.startswith("--config="):
            config = loading.load(loading.locate(argument.removeprefix("--config=")))
            known += [f"config.{leaf}" for leaf, _, _ in walk(config)]
    remedy = loading.suggest(name, known).replace("mean ", "mean --", 1) or "see --help."
    return f"Unknown flag --{name}; {remedy}"


def _help(overrides: Overrides) -> str:
    lines = [(sys.modules["__main__"].__doc__ or "").strip(), "", "Flags:"]
    described = {f"--{flag.name}": " ".join(str(flag.help).split()) for flag in _own_flags()}
    described["--config.FIELD"] = "Overrides a field; --config=NAME --help lists the fields."
    for name, text in described.items():
        lines += textwrap.wrap(text, 100, initial_indent=f"  {name:24}", subsequent_indent=" " * 26)
    lines += ["", "Shipped configs and their variants:"]
    for name, path in loading.shipped().items():
        lines.append(f"  {name:24}{', '.join(loading.variants(path))}")
    if _CONFIG.value:
        lines += ["", f"Fields of {_CONFIG.value}:"]
        settings = read_request(_CONFIG.value, overrides).settings
        for name, field, value in walk(settings):
            among = ", ".join(map(str, field.metadata.get("among") or ()))
            choices = f"  (from: {among})" if among else ""
            lines.append(f"  --config.{name}={loading.format_value(value)}{choices}")
            meaning = textwrap.wrap(descriptions.describe(settings, name), 94)
            lines += [f"      {line}" for line in meaning]
    return "\n".join(lines)


def _stop(message: str, status: int) -> NoReturn:
    print(" ".join(message.splitlines()), file=sys.stderr)
    interrupt.exit_within(3, status)
    sys.exit(status)


def _out_of_memory(error: BaseException) -> str:
    detail = str(error).partition("\n")[0][:200].rstrip(".")
    return (
        f"error: Out of memory{f' ({detail})' if detail else ''}. Use fewer rows or layers, or a "
        "smaller model or batch, or give the run more memory."
    )


def _system_error(error: OSError) -> str:
    if error.errno == errno.ENOMEM:
        return _out_of_memory(error)
    if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return f"error: {error}"
    return (
        f"error: Cannot write {error.filename or 'to the disk'}: {error.strerror}. Make room, "
        "then run the same command to resume."
    )


def _set_up_buckets() -> None:
    # gcsfs logs a traceback for each error that it then raises.
    logging.getLogger("gcsfs").setLevel(logging.CRITICAL)
    # It would keep each listing for ever, and so never find what another process wrote.
    options = {"use_listings_cache": False} | json.loads(os.environ.get("FSSPEC_GCS", "{}"))
    os.environ["FSSPEC_GCS"] = json.dumps(options)


@contextlib.contextmanager
def as_program() -> Iterator[None]:
    """Within this, an error that a user can mend ends the process with one line."""
    _set_up_buckets()
    try:
        yield
    except UserError as error:
        _stop(f"error: {error}", 2)
    except OSError as error:
        _stop(_system_error(error), 1)
    except Preempted:
        _stop("Stopped on request; run the same command to resume.", 128 + signal.SIGTERM)
    except KeyboardInterrupt:
        _stop(interrupt.MESSAGE, interrupt.STATUS)
    except Exception as error:
        if isinstance(error, MemoryError) or _NO_MEMORY.search(str(error)):
            _stop(_out_of_memory(error), 1)
        if type(error).__module__.startswith("gcsfs"):
            _stop(f"error: The bucket answered: {error}. The same command resumes the run.", 1)
        # JAX would wait at exit for the cluster's other processes, which are waiting for this one.
        interrupt.exit_within(3, 1)
        raise


def run(main: Callable[[Request], int | None], *, workdir_suffix: str = "") -> NoReturn:
    """Runs `main` as an absl program, exits with what it returns, and keeps errors to one line.

    Args:
      main: the program.
      workdir_suffix: follows the config's name in the default workdir.
    """

    def start(overrides: Overrides) -> int | None:
        return main(read_request(_CONFIG.value, overrides, _WORKDIR.value, workdir_suffix))

    with as_program():
        app.run(start, flags_parser=_parse_flags)
