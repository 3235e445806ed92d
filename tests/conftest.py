import gc
import os
import signal
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

# One compilation cache for the suite and the programs it starts, apart from the user's own.
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", f"{tempfile.gettempdir()}/prh_jax-test-cache")
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# Threads of BLAS and PyTorch spin while they wait for each other, and so for the core that the
# other worker has: a small factorisation then takes five times as long.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
os.environ.setdefault("OMP_WAIT_POLICY", "passive")


def pytest_addoption(parser):
    parser.addoption("--way", default="eager", choices=["eager", "jit", "gpu", "tpu"])


def pytest_configure(config):
    # Imports and tracing make millions of lasting objects, which Python would search for cycles.
    gc.set_threshold(100_000)
    import undrawn
    import ways

    from prh_jax.backend import runtime

    undrawn.skip_rendering()
    # A shell's background job ignores Ctrl-C, and so would every program that a test starts.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # The suite is mostly compilation. Set XLA_FLAGS, even to nothing, to test optimised code.
    if "XLA_FLAGS" not in os.environ:
        runtime.compile_quickly()
    ways.install(config.getoption("way"))


def pytest_unconfigure():
    gc.freeze()


@pytest.fixture(autouse=True, scope="module")
def room_for_programs():
    """Each compiled program holds memory maps, and XLA crashes at Linux's limit of 65,530."""
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 25_000:
        import jax

        jax.clear_caches()
        gc.collect()


@pytest.fixture(autouse=True, scope="session")
def mesh_of_the_way(pytestconfig):
    import ways

    with ways.mesh(pytestconfig.getoption("way")):
        yield


@pytest.fixture
def drawing():
    """For a test that looks at a figure, or that is the one to render a study's figures."""
    import undrawn

    with undrawn.rendering():
        yield


settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=8, database=None)
settings.load_profile("seeded")


@pytest.fixture
def real_data():
    if not os.environ.get("PRH_TEST_DATA"):
        pytest.skip("PRH_TEST_DATA does not name the folder of real MNIST digits and HMDB51 clips")
    return Path(os.environ["PRH_TEST_DATA"])
