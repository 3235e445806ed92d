"""Running independent programs side by side, where one would leave cores idle."""

import concurrent.futures
import contextlib
import contextvars
import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import threadpoolctl
from jaxtyping import PyTree

from prh_jax.backend import choices, devices

# For each enclosing call of `concurrently`, whether its caller has stopped waiting.
_abandoned: contextvars.ContextVar[tuple[threading.Event, ...]] = contextvars.ContextVar(
    "abandoned", default=()
)


def streams() -> int:
    """How many programs are worth running at once: one seldom fills a CPU's cores."""
    alone = devices.device_count() == 1 and not choices.one_program_fills_device()
    return devices.cores() if alone else 1


@functools.cache
def _blas_libraries() -> threadpoolctl.ThreadpoolController:
    """NumPy's and SciPy's BLAS. Cached: finding them costs as much as a small search."""
    # jaxlib calls SciPy's LAPACK, which takes no limit until it has been loaded.
    import scipy.linalg  # noqa: F401

    # A limit on an OpenMP build would hold for the thread that set it, and for none of the workers.
    return threadpoolctl.ThreadpoolController().select(threading_layer="pthreads")


class _BlasThreads:
    """The process's one limit on the threads that BLAS and LAPACK may use.

    The first of several overlapping calls sets it, and the last to end lifts it. LAPACK rounds
    differently on another number of threads, so a limit lifted under a running call would make that
    call's last digits a matter of timing.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._calls = 0
        self._limit: contextlib.AbstractContextManager[Any] = contextlib.nullcontext()

    @contextlib.contextmanager
    def shared_by(self, workers: int) -> Iterator[None]:
        """Gives each of `workers` threads an equal share of BLAS's threads.

        Otherwise each worker's factorisations ask for every core and wait for one another, and on a
        busy machine take up to ten times as long.
        """
        with self._lock:
            if not self._calls:
                self._set(workers)
            self._calls += 1
        try:
            yield
        finally:
            with self._lock:
                self._calls -= 1
                if not self._calls:
                    self._lift()

    def _set(self, workers: int) -> None:
        blas = _blas_libraries()
        allowed = min((library["num_threads"] or 1 for library in blas.info()), default=1)
        self._limit = blas.limit(limits=max(allowed // workers, 1))
        # threadpoolctl 3.8 lets no other thread lift it until this one has left a `with` block.
        with blas.limit(limits=None):
            pass

    def _lift(self) -> None:
        with self._limit:  # leaving it restores the numbers that it found
            pass


_blas_threads = _BlasThreads()


def concurrently(function: Callable[[Any], Any], items: Iterable[Any]) -> list[Any]:
    """`map`, in a few threads where the one device is a CPU.

    Compiling, selecting and small factorisations each use one core. With several devices the
    calls stay in order, since every device must meet the collectives in the same order. On an
    accelerator, threads would only multiply the peak memory.

    An error or Ctrl-C reaches the caller at once. Each thread then stops before its next item,
    as do the threads of any call nested in it.
    """
    return _in_threads(function, items, streams())


def on_every_core(function: Callable[[Any], Any], items: Iterable[Any]) -> list[Any]:
    """`concurrently`, for many small pieces of NumPy's work, with one core for each at a time.

    Inside another such call the cores are already shared out, so it takes only a few threads.
    """
    return _in_threads(function, items, devices.cores() if _abandoned.get() else devices.cores(32))


def _in_threads(function: Callable[[Any], Any], items: Iterable[Any], most: int) -> list[Any]:
    items, callers = list(items), _abandoned.get()
    abandoned = threading.Event()

    def call(item: Any) -> Any:
        if abandoned.is_set() or any(event.is_set() for event in callers):
            raise concurrent.futures.CancelledError
        return function(item)

    if devices.device_count() > 1 or min(len(items), most) <= 1:
        return list(map(call, items))
    context = contextvars.copy_context()
    context.run(_abandoned.set, (*callers, abandoned))
    workers = min(most, len(items))
    pool = concurrent.futures.ThreadPoolExecutor(workers)
    # A nested call is under its caller's limit, which an abandoned worker must not keep in force.
    with contextlib.nullcontext() if callers else _blas_threads.shared_by(workers):
        try:
            tasks = [pool.submit(context.copy().run, call, item) for item in items]
            for task in concurrent.futures.as_completed(tasks):
                task.result()
            return [task.result() for task in tasks]
        finally:
            abandoned.set()
            pool.shutdown(wait=False, cancel_futures=True)


def one_matrix_at_a_time(factorise: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """`factorise`, such that on a CPU `jax.vmap` loops over it and never hands LAPACK a batch.

    jaxlib 0.10 queues the parts of a batch on XLA's thread pool and blocks a thread of that pool
    until they are done. Once every thread is blocked so, by other programs or by independent
    operations of one program, nothing is left to do the work. A single matrix is never queued.
    """

    @jax.custom_jvp
    def call(*matrices: jax.Array) -> PyTree:
        looped = jax.custom_batching.sequential_vmap(factorise)
        return jax.lax.platform_dependent(*matrices, cpu=looped, default=factorise)

    # `sequential_vmap` has no reverse-mode derivative of its own.
    call.defjvp(functools.partial(jax.jvp, factorise))
    return call
