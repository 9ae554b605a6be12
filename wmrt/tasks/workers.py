"""Running simulator work in this process, in local worker processes, or on a Dask cluster."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import BrokenExecutor
from contextlib import contextmanager
from itertools import islice
from typing import Any

from wmrt import signals
from wmrt.errors import Error, first_line

Pool = tuple[Callable[[Any], Any], int]  # turns a job into a future; and how many run at once

MAX_WORKERS = 1024
ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1") | {
    "LP_NUM_THREADS": "0"  # Mesa's software renderer draws on the calling thread
}
DIED = "A worker process died, perhaps for lack of memory. Try fewer workers."

_shared: Any = None  # in a local worker, what all of its jobs share


def run_jobs[Shared, Job, Result](
    work: Callable[[Shared, Job], Result],
    shared: Shared,
    jobs: Iterable[Job],
    workers: int = 1,
    cluster: str | None = None,
) -> Generator[Result, None, None]:
    """`work(shared, job)` for each job, in order. `shared` is sent once, and few jobs are held at a time.

    If a job fails, the results of later jobs that have finished come before the exception.
    """
    if not 1 <= workers <= MAX_WORKERS:
        raise Error(f"workers must be from 1 to {MAX_WORKERS}; got {workers}.")
    if workers == 1 and cluster is None:
        yield from (work(shared, job) for job in jobs)
        return
    pool = _local(work, shared, workers) if cluster is None else _dask(work, shared, cluster)
    with pool as (submit, slots):
        futures = map(submit, jobs)
        running = deque(islice(futures, 3 * slots))
        while running:
            if running[0].exception() is not None:
                # What other workers have finished is not lost with this job.
                yield from (each.result() for each in running if each.done() and each.exception() is None)
            yield running.popleft().result()
            running.extend(islice(futures, 1))


@contextmanager
def _local(work: Callable, shared: Any, workers: int) -> Generator[Pool]:
    from loky import ProcessPoolExecutor

    pool = ProcessPoolExecutor(workers, initializer=_keep, initargs=(shared, os.getpid()), env=ONE_THREAD)
    try:
        yield lambda job: pool.submit(_with_kept, work, job), workers
    except BrokenExecutor as error:
        raise Error(DIED) from error
    finally:
        pool.shutdown(kill_workers=True)


def _keep(shared: Any, parent: int) -> None:
    global _shared
    _shared = shared
    signals.end_with(parent)


def _with_kept(work: Callable, job: Any) -> Any:
    return work(_shared, job)


@contextmanager
def _dask(work: Callable, shared: Any, address: str) -> Generator[Pool]:
    try:
        from distributed import Client, KilledWorker
    except ImportError as error:
        raise Error("A cluster needs Dask. Run: pip install 'wmrt[cluster]'") from error
    try:
        client = Client(address, timeout=10, set_as_default=False)
    except (OSError, ValueError) as error:
        raise Error(f"No Dask scheduler answers at {address}: {first_line(error)}") from error
    with client:
        # A task's result, unlike scattered data, is made again when the worker that held it dies.
        held = client.submit(_identity, shared, pure=False)
        slots = max(1, sum(client.nthreads().values()))
        try:
            yield lambda job: client.submit(work, held, job, pure=False), slots
        except KilledWorker as error:
            raise Error(DIED) from error


def _identity(shared: Any) -> Any:
    return shared
