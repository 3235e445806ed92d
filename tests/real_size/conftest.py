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
def optimised_programs(monkeypatch):
    """Beside the other tests, the programs that these start are still compiled as a user's are."""
    monkeypatch.setenv("XLA_FLAGS", "")
