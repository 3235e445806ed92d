"""A test of many costly cases keeps a few in `make test`, and leaves the rest to the slow tier."""

import pytest


def slow_but(cases, *quick):
    """`cases`, for `pytest.mark.parametrize`, with all but those in `quick` marked slow."""
    assert all(case in cases for case in quick)

    def marked(case):
        return pytest.param(*(case if isinstance(case, tuple) else [case]), marks=pytest.mark.slow)

    return [case if case in quick else marked(case) for case in cases]
