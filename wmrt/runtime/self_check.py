"""Holding a GPU to the CPU: when a backend loads, and for each new graph at its own size.

One swapped elite changes all that follows, so finished plans cannot be compared. Each step is, from the
state that the GPU is really in.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import fields, replace
from typing import Any

import numpy as np

from wmrt.costs import Goal
from wmrt.kernels.costs import Term
from wmrt.kernels.cuda import GpuBuffer
from wmrt.kernels.device import Buffer, Device, Modes, Population
from wmrt.kernels.host import Host
from wmrt.model.graphs import ENCODER, READOUT, VALUE, Network
from wmrt.runtime import parity
from wmrt.runtime.backends.base import Backend, Call
from wmrt.runtime.backends.cpu import CpuBackend
from wmrt.runtime.bundle import REFERENCE_HORIZON
from wmrt.runtime.parity import LIMITS, DisagreementError
from wmrt.runtime.search import LATENTS, Problem, Search, Shape, flat
from wmrt.runtime.solvers import ICEM

KERNEL_TOLERANCE = 1e-3
SPREAD = {"encoder": 3, "rollout": 24, "proposal": 8, "readout": 64, "value": 64}  # rows that the CPU repeats


def at_load(backend: Backend) -> None:
    """PyTorch's stored results, and on a GPU a small whole search. Export has checked fp32 on the CPU."""
    if backend.on_gpu or backend.precision != "fp32":
        parity.check(backend)
    if backend.on_gpu:
        horizon, proposal = backend.bundle.solver.horizon, backend.spec.proposal is not None
        solver = ICEM(samples=40, elites=6, iterations=3, horizon=horizon, proposal=proposal)
        search = Search(backend, solver, backend.bundle.cost, Shape(envs=2, history=1, warm=0, encodes=True))
        of_search(backend, search, range(solver.iterations))


def of_call(backend: Backend, network: Network, call: Call) -> None:
    names = network.inputs(backend.spec)
    inputs = [_made_up(backend, name, each.shape, 0) for name, each in zip(names, call.inputs, strict=True)]
    Oracle(backend).compare(network, inputs, call(*inputs))


def of_search(backend: Backend, search: Search, rounds: Iterable[int] | None = None) -> None:
    """Run `rounds` (by default the first and the last) step by step, then the whole plan as it will run."""
    oracle, state, lockstep = Oracle(backend), search.state, Lockstep(backend.device)
    cost, search.cost = search.cost, Goal()  # its kernels stay, and a user's function sees no made-up plan
    search.device = lockstep
    try:
        search.pose(_problem(backend, search, 1))
        search.begin()
        if search.proposal:
            oracle.compare(search.proposal, [lockstep.read(state.latents)], lockstep.read(state.mean))
        for index in rounds or sorted({0, len(search.rounds) - 1}):
            search.iterate(index)
        search.device = backend.device
        search(problem := _problem(backend, search, 2))  # other inputs, so that a missing step shows
    finally:
        search.device, search.cost = backend.device, cost

    found, expected = lockstep.download(state), lockstep.download(state)
    if search.shape.encodes:
        oracle.compare(ENCODER, list(map(flat, problem.seen.values())), flat(found.latents))
    # A smaller population is a prefix of the rows, so each size has left some of its results.
    edges = [each.samples * search.shape.envs - 1 for each in search.rounds]
    oracle.compare(search.rollout, [found.observed, found.actions], found.path, edges)
    for latents, states in ((found.path, found.states), (found.latents, found.seen_states)):
        if states.size:
            oracle.compare(READOUT, [flat(latents)], flat(states))
    if found.values.size:
        oracle.compare(VALUE, [flat(found.path), flat(found.goals)], flat(found.values))
        oracle.compare(VALUE, [found.present, found.goal], found.start_values)
    Host().spread(expected)
    expected.costs[:] = 0
    most, last = max(each.samples for each in search.rounds), search.rounds[-1]
    if search.modes:
        modes = replace(
            lockstep.download(search.modes.buffers), actions=expected.actions, costs=expected.costs
        )
        Host().expand(modes, most, search.modes.penalty)
        Host().limit(modes, most)
    for term in cost.terms(backend.spec):
        Host().cost(expected, most, term)
    _same("the recorded plan", found, expected)
    found, expected = lockstep.download(search.drawn), lockstep.download(search.drawn)
    Host().refit(expected, last.samples, last.elites, 0, 0)
    _same("the recorded plan", found, expected, ("elites", "elite_costs"))


class Oracle:
    """The CPU's results in fp32, for some of the rows of a call."""

    def __init__(self, backend: Backend) -> None:
        self.precision, self.cpu = backend.precision, CpuBackend(backend.bundle, "fp32", backend.threads)

    def compare(
        self, network: Network, inputs: Sequence[np.ndarray], output: np.ndarray, edges: Sequence[int] = ()
    ) -> None:
        spread = np.linspace(0, len(output) - 1, SPREAD[network.kind])
        rows = np.unique(np.r_[spread, edges].astype(int))
        right = self.cpu.run(network, *(each[rows] for each in inputs)).reshape(len(rows), -1)
        sound = np.isfinite(right).all(1)  # a model that overflows on the CPU too is no fault of the GPU
        if not sound.any():
            return
        with np.errstate(all="ignore"):
            gaps = np.linalg.norm(output[rows].reshape(right.shape) - right, axis=1)[sound]
            sizes = np.linalg.norm(right[sound], axis=1)
            error = float((gaps / (np.maximum(sizes, sizes.mean()) + 1e-12)).max())
        limit = LIMITS[self.precision].error * max(1, network.horizon / REFERENCE_HORIZON)  # errors compound
        if not error <= limit:
            raise DisagreementError(
                f"In {self.precision} its {network.kind} disagrees with the CPU at {len(output):,} rows: "
                f"results are off by {error:.2%} (limit {limit:.1%})."
            )


def _make_compared_step(name: str) -> Callable[..., None]:
    """Return a `Lockstep` method that runs the `Device` method `name` on both devices."""

    def run_step(self: "Lockstep", state: Any, *arguments: Any) -> None:
        expected = self.download(state)
        with np.errstate(all="ignore"):
            getattr(Host(), name)(expected, *map(self._on_host, arguments))
        getattr(self.device, name)(state, *arguments)
        _same(f"the {name} kernel", self.download(state), expected)

    return run_step


class Lockstep:
    """A device that runs each of the solver's steps on the GPU and as its NumPy twin, and compares them."""

    spread = _make_compared_step("spread")
    sample = _make_compared_step("sample")
    project = _make_compared_step("project")
    expand = _make_compared_step("expand")
    limit = _make_compared_step("limit")
    cost = _make_compared_step("cost")
    refit = _make_compared_step("refit")

    def __init__(self, device: Device) -> None:
        self.device = device

    def empty(self, shape: tuple[int, ...], dtype: type = np.float32) -> Buffer:
        return self.device.empty(shape, dtype)

    def write(self, buffer: Buffer, array: np.ndarray) -> None:
        self.device.write(buffer, array)

    def read(self, buffer: Buffer) -> np.ndarray:
        return self.device.read(buffer)

    def _on_host(self, argument: Any) -> Any:
        if isinstance(argument, Term):
            return argument._replace(table=self.read(argument.table))
        return self.read(argument) if isinstance(argument, GpuBuffer) else argument

    def download[Buffers: (Population, Modes)](self, state: Buffers) -> Buffers:
        return replace(state, **{x.name: self.device.read(getattr(state, x.name)) for x in fields(state)})


def _same[Buffers: (Population, Modes)](
    what: str, found: Buffers, expected: Buffers, names: Iterable[str] = ()
) -> None:
    for name in names or (each.name for each in fields(found)):
        ours, theirs = getattr(found, name), getattr(expected, name)
        if np.array_equal(ours, theirs):
            continue
        apart = ~np.isclose(ours, theirs, KERNEL_TOLERANCE, KERNEL_TOLERANCE, equal_nan=True)
        # A draw that falls between two of a discrete dimension's values may round to either.
        if apart.sum() > (2 + ours.size // 100_000 if name == "actions" else 0):
            raise DisagreementError(f"On this GPU, {what} disagrees with the CPU about the {name}.")


def _made_up(backend: Backend, name: str, shape: tuple[int, ...], seed: int) -> np.ndarray:
    """Actions, or rows of the reference's input of that name. No row is as it was under the seed before."""
    if name == "actions":
        return np.random.default_rng(seed).uniform(-1, 1, shape).astype(np.float32)
    if name == "goals":
        name, seed = LATENTS, seed + 1
    pool = backend.bundle.reference[name]
    pool = flat(pool) if name == LATENTS else pool
    leading = shape[: len(shape) - pool.ndim + 1]
    return pool[(np.arange(np.prod(leading)).reshape(leading) + seed) % len(pool)]


def _problem(backend: Backend, search: Search, seed: int) -> Problem:
    state, (envs, _, warm, _) = search.state, search.shape
    return Problem(
        {name: _made_up(backend, name, buffer.shape, seed) for name, buffer in search.seen.items()},
        _made_up(backend, "actions", state.past.shape, seed),
        np.random.default_rng(seed).integers(0, 2**64, state.keys.shape, np.uint64),
        _made_up(backend, "actions", (envs, warm, *state.mean.shape[1:]), seed),
        _made_up(backend, "actions", (envs, 1, backend.spec.actions.dim), seed).repeat(2, 1),
    )
