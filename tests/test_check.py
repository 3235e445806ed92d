"""`python -m prh_jax.check`. The real-size tests run it whole, on several devices and processes."""

import json
from pathlib import Path

import check_answers
import numpy as np
import pytest

from prh_jax.selftest import problems

STORED = json.loads(Path(problems.__file__).with_name("answers.json").read_text())


def test_every_problem_has_an_answer():
    assert {problem.name for problem in problems.problems()} == set(STORED)


@pytest.mark.slow
@pytest.mark.parametrize("oracle", [check_answers.kernels, check_answers.training])
def test_the_stored_answers_are_the_oracles(oracle):
    if oracle is check_answers.training:
        pytest.importorskip("torch")
    for name, answer in oracle().items():
        np.testing.assert_allclose(STORED[name], answer, atol=1e-6, err_msg=name)
