"""Reports whose figures are built but not rendered, which would be most of a small study's time.

`python -m undrawn MODULE ...` runs a program in this way.
"""

import contextlib
import runpy
import sys
from unittest import mock

from matplotlib.figure import Figure

_RENDER = Figure.savefig


def _placeholder(figure, file, **_):
    """No image at all, so that a test that looks at a figure cannot pass by accident."""
    file.write(b"not drawn")


def skip_rendering():
    Figure.savefig = _placeholder


def is_rendering():
    return Figure.savefig is _RENDER


@contextlib.contextmanager
def rendering():
    """Figures are rendered within this, here and in what `programs.start` starts."""
    with mock.patch.object(Figure, "savefig", _RENDER):
        yield


if __name__ == "__main__":
    skip_rendering()
    runpy.run_module(sys.argv.pop(1), run_name="__main__", alter_sys=True)
