"""Tests at the sizes that users bring, with optimised code. All are `slow`."""

import os
from pathlib import Path

import pytest

# Having any value, even none, keeps the quick tests' conftest from turning optimisation off. That
# takes effect only where this folder is run alone.
os.environ.setdefault("XLA_FLAGS", "")


def pytest_itemcollected(item):
    if item.path.is_relative_to(Path(__file__).parent):
        item.add_marker("slow")


@pytest.fixture(autouse=True)
def programs_as_a_users(monkeypatch):
    """The programs that these tests start have optimised code, and all of BLAS's threads."""
    monkeypatch.setenv("XLA_FLAGS", "")
    monkeypatch.delenv("OPENBLAS_NUM_THREADS", raising=False)
