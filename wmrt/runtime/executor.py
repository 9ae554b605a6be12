"""A bundle at work on a backend: the choice of that backend, and its graphs, each checked when it is new."""

import logging
from collections import OrderedDict
from collections.abc import Callable, Hashable
from functools import partial
from math import ceil
from numbers import Integral
from threading import RLock
from typing import Any

import numpy as np

from wmrt.cores import cores
from wmrt.costs import Cost
from wmrt.errors import Error, first_line
from wmrt.kernels.card import NoCardError, card
from wmrt.model.graphs import ENCODER, READOUT, VALUE, Network
from wmrt.runtime import self_check
from wmrt.runtime.backends import BACKENDS, Choice, choices, fp32_cure, load, why_unavailable
from wmrt.runtime.backends.base import Backend, Call
from wmrt.runtime.bundle import Bundle
from wmrt.runtime.parity import DisagreementError
from wmrt.runtime.search import Problem, Search, Shape
from wmrt.runtime.solvers import CEM, Adam, Solver

KEPT_GRAPHS = 16


log = logging.getLogger(__name__)


class Executor:
    """Planners that differ only in their settings share one. Calls from several threads take turns.

    A backend that fails to load, or that is ever found wrong, gives way to the next choice.
    """

    backend: Backend
    choice: Choice

    def __init__(self, bundle: Bundle, name: str | None, precision: str | None, threads: int | None) -> None:
        if threads is not None and (not isinstance(threads, Integral) or threads < 1):
            raise Error(f"threads must be a whole number from 1 up; got {threads!r}.")
        self.bundle, self.threads = bundle, min(threads or cores(), 4 * cores())
        self._choices, self._lock = choices(bundle, name, precision), RLock()
        self._graphs: OrderedDict[Hashable, Any] = OrderedDict()  # least recent first
        self._prepared: set[Hashable] = set()  # never dropped
        self._failures: dict[Choice, str] = {}
        self._next_backend()

    def _next_backend(self) -> None:
        reported = len(self._failures)
        for choice in self._choices:
            if choice in self._failures:
                continue
            try:
                self.backend, self.choice = self._load(choice), choice
            except Error as error:
                self._failures[choice] = str(error)
                continue
            self._graphs.clear()
            self._report(dict(list(self._failures.items())[reported:]))
            return
        raise Error(self._refusal())

    def _load(self, choice: Choice) -> Backend:
        if reason := why_unavailable(*choice):
            raise Error(reason)
        try:
            backend = load(choice, self.bundle, self.threads)
            with backend.active():
                self_check.at_load(backend)
        except Exception as error:  # GPU libraries fail in many ways
            if isinstance(error, Error) or not BACKENDS[choice.backend].on_gpu:
                raise
            raise Error(f"{type(error).__name__}: {first_line(error)}") from error
        return backend

    def _report(self, passed_over: dict[Choice, str]) -> None:
        if not passed_over:
            return
        try:
            unused = f"the {card()}"
        except NoCardError:
            return
        except Error:
            unused = "the NVIDIA card"
        where = str(self.choice) if self.backend.on_gpu else f"the CPU, and not on {unused}"
        log.warning("Planning on %s. %s", where, _reasons(passed_over))

    def _refusal(self) -> str:
        name, precision = self._choices[-1]
        if len({each.backend for each in self._choices}) > 1:
            return f"No backend can plan in {precision}. {_reasons(self._failures)}"
        words = [f"The {name} backend cannot plan.", *dict.fromkeys(self._failures.values())]
        if not why_unavailable(name) and (precision != "fp32" or why_unavailable(name, "fp32")):
            words.append(fp32_cure(name))  # it is here, and only the precision is in the way
        if BACKENDS[name].on_gpu:
            words.append("To plan on the CPU, pass --backend cpu.")
        return " ".join(words)

    def _checked[T](self, work: Callable[[], T]) -> T:
        """`work()`, on the next backend if a graph that it makes proves this one wrong."""
        with self._lock:
            if self.choice in self._failures:
                raise Error(self._refusal())
            while True:
                try:
                    with self.backend.active():
                        return work()
                except DisagreementError as error:
                    log.warning("A new graph of %s is wrong. %s", self.choice, error)
                    self._failures[self.choice] = str(error)
                self._next_backend()

    def _graph[T](self, keys: list[Any], make: Callable[[], T], large: bool) -> T:
        """The kept graph of any of `keys`, or else a new one under the first."""
        key = next((each for each in keys if each in self._graphs), keys[0])
        if key not in self._graphs:
            kept = KEPT_GRAPHS // 2 if large else KEPT_GRAPHS
            for old in [each for each in self._graphs if each not in self._prepared][: 1 - kept]:
                del self._graphs[old]
            self._graphs[key] = make()
        self._graphs.move_to_end(key)
        return self._graphs[key]

    def run(self, network: Network, *arrays: np.ndarray) -> np.ndarray:
        """`network` on arrays of any number of rows."""

        def in_parts() -> np.ndarray:
            most = self.backend.most_rows(self.backend.spec, network)
            parts = ([each[at : at + most] for each in arrays] for at in range(0, len(arrays[0]), most))
            return np.concatenate([self._call(network, part) for part in parts])

        return self._checked(in_parts)

    def _call(self, network: Network, arrays: list[np.ndarray]) -> np.ndarray:
        if self.backend.on_gpu:
            return self._bound(network, len(arrays[0]))(*arrays)
        return self.backend.run(network, *arrays)

    def _bound(self, network: Network, rows: int) -> Call:
        """A call for at least `rows` rows. A few sizes serve them all."""
        backend = self.backend
        rows = min(backend.most_rows(backend.spec, network), 1 << (rows - 1).bit_length())

        def bind() -> Call:
            call = Call(backend, network, rows)
            call.launch = backend.capture(call.work)
            if backend.on_gpu:
                self_check.of_call(backend, network, call)
            return call

        return self._graph([(network, rows)], bind, rows > 1024)

    def read_out(self, latents: np.ndarray) -> np.ndarray:
        """Latents, (..., latent_dim), to normalised states."""
        return self.run(READOUT, latents.reshape(-1, latents.shape[-1])).reshape(*latents.shape[:-1], -1)

    def value(self, latents: np.ndarray, goals: np.ndarray) -> np.ndarray:
        """The blocks from latents to their goals, both (..., latent_dim)."""
        latents, goals = np.broadcast_arrays(latents, goals)
        found = self.run(VALUE, *(each.reshape(-1, each.shape[-1]) for each in (latents, goals)))
        return found.reshape(latents.shape[:-1])

    def solve(self, solver: Solver, cost: Cost, problem: Problem) -> tuple[np.ndarray, np.ndarray]:
        """The best plans, (N, kept, T, A), and the cost of the first, in as few batches as memory allows."""

        def in_batches() -> tuple[np.ndarray, np.ndarray]:
            shape = self._batch(solver, problem.shape)
            search, starts = self._search(solver, cost, shape), range(0, problem.shape.envs, shape.envs)
            plans, costs = zip(
                *(search(problem.rows(slice(at, at + shape.envs))) for at in starts), strict=True
            )
            return np.concatenate(plans), np.concatenate(costs)

        return self._checked(in_batches)

    def prepare(self, solver: Solver, cost: Cost, shape: Shape) -> None:
        self._keep(lambda: self._search(solver, cost, self._batch(solver, shape)))

    def prepare_call(self, network: Network, rows: int) -> None:
        self._keep(lambda: self._bound(network, rows))

    def _keep(self, make: Callable[[], object]) -> None:
        with self._lock:
            self._checked(make)
            self._prepared.add(next(reversed(self._graphs)))

    def _batch(self, solver: Solver, shape: Shape) -> Shape:
        most_rows = partial(self.backend.most_rows, self.backend.spec)
        most = most_rows(Network("rollout", shape.history, solver.horizon)) // solver.samples
        batches = ceil(shape.envs / min(most, most_rows(ENCODER) // (shape.history + 1)))
        return shape._replace(envs=ceil(shape.envs / batches))

    def _search(self, solver: Solver, cost: Cost, shape: Shape) -> Callable[[Problem], Any]:
        def make() -> Callable[[Problem], Any]:
            if isinstance(solver, CEM):
                search = Search(self.backend, solver, cost, shape)
                if self.backend.on_gpu:
                    self_check.of_search(self.backend, search)
                return search
            from wmrt.runtime.descent import Descent

            assert isinstance(solver, Adam)
            return Descent(self.backend, solver, cost, self.run)

        # Recording a GPU graph takes longer than planning for a few spare environments.
        spare = shape.envs // 4 if self.backend.on_gpu else 0
        keys = [(solver, cost, shape._replace(envs=shape.envs + more)) for more in range(spare + 1)]
        return self._graph(keys, make, shape.envs > 1)


def _reasons(failures: dict[Choice, str]) -> str:
    """Each reason once, after the choices that it rules out."""
    ruled_out: dict[str, list[Choice]] = {}
    for choice, reason in failures.items():
        ruled_out.setdefault(reason, []).append(choice)
    if len(ruled_out) == 1 and len({choice.backend for choice in failures}) > 1:
        return next(iter(ruled_out))
    lines = []
    for reason, group in ruled_out.items():
        names = group[0] if len(group) == 1 else ", ".join(dict.fromkeys(each.backend for each in group))
        lines.append(f"\n  {names}: {reason}")
    return "".join(lines)
