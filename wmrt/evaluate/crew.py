"""Sharing an evaluation out: the batches, the workers, and the planners that travel to them."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from wmrt.cores import cores
from wmrt.errors import Error
from wmrt.evaluate.policy import Subject, is_own, planner_of
from wmrt.evaluate.simulation import Simulation
from wmrt.runtime.planner import Planner
from wmrt.tasks.workers import run_jobs

Progress = Callable[[int, int], None]

MAX_BATCH = 1024
EPISODES_A_WORKER = 400  # with fewer, starting a process costs more than it saves


class WorkerContext:
    """What the jobs of one evaluation share. A planner travels as its bundle, and is built on arrival."""

    def __init__(
        self, simulation: Simulation, subjects: Mapping[str, Subject], threads: int | None = None
    ) -> None:
        self.simulation, self.subjects = simulation, subjects
        self._packed = {label: _pack(subject, threads) for label, subject in subjects.items()}

    def __getstate__(self) -> dict[str, Any]:
        return {"simulation": self.simulation, "_packed": self._packed}

    @cached_property
    def subjects(self) -> Mapping[str, Subject]:
        built: dict[tuple, Planner] = {}  # planners that differ only in solver or cost share a backend
        subjects = {}
        for label, packed in self._packed.items():
            if isinstance(packed, tuple):
                solver, cost, bundle, *settings = packed
                key = (id(bundle), *settings)
                built[key] = built.get(key) or Planner(bundle, solver, *settings)
                packed = built[key].with_solver(solver).with_cost(cost)
            subjects[label] = packed
        return subjects

    @property
    def planner(self) -> Planner:
        """The only subject, of a measure that looks inside the model."""
        (planner,) = self.subjects.values()
        assert isinstance(planner, Planner)
        return planner


def _pack(subject: Subject, threads: int | None) -> Any:
    if type(subject) is not Planner:
        return subject
    return subject.solver, subject.given_cost, subject.bundle, subject.backend, threads, subject.precision


@dataclass(frozen=True, kw_only=True)
class Crew:
    """Where the work runs. On the CPU, none of this changes an outcome."""

    workers: int | None = None  # local processes; by default one a core, if the work is worth it
    cluster: str | None = None  # the address of a Dask scheduler
    threads: int | None = None  # for each worker's planner
    batch: int | None = None  # scenarios that are planned together

    def __post_init__(self) -> None:
        if self.batch is not None and not 1 <= self.batch <= MAX_BATCH:
            raise Error(f"batch must be from 1 to {MAX_BATCH}; got {self.batch}.")
        if self.workers is not None and self.cluster is not None:
            raise Error("Give --workers or --cluster, not both: a cluster has its own workers.")

    def run[Job, Result](
        self,
        work: Callable[[WorkerContext, Job], Result],
        simulation: Simulation,
        subjects: Mapping[str, Subject],
        jobs: Iterable[Job],
        episodes: int,
    ) -> Iterator[Result]:
        """`work` on each job. `episodes`, the number that the jobs simulate, sets the default workers."""
        workers = self.workers
        if workers is None:
            portable = all(map(is_own, subjects.values()))  # a user's code may not pickle
            spare = cores() // (self.threads or 1) if portable and not on_gpu(subjects) else 1
            workers = max(1, min(spare, episodes // EPISODES_A_WORKER))
        threads = self.threads or (1 if self.cluster else max(1, cores() // max(1, workers)))
        with closing(
            run_jobs(work, WorkerContext(simulation, subjects, threads), jobs, workers, self.cluster)
        ) as results:
            yield from results


def on_gpu(subjects: Mapping[str, Subject]) -> bool:
    return any(planner.on_gpu for planner in map(planner_of, subjects.values()) if planner)
