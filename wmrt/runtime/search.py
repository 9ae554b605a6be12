"""The search: CEM, iCEM and MPPI as one loop, on any backend."""

from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import NamedTuple, Self

import numpy as np

from wmrt.costs import WITHIN_REACH, Cost
from wmrt.kernels.costs import Rollouts
from wmrt.kernels.device import Buffer, Population
from wmrt.model.graphs import ENCODER, READOUT, VALUE, Network
from wmrt.runtime.backends.base import Backend, Work
from wmrt.runtime.modes import ModeSearch
from wmrt.runtime.prior import REACH
from wmrt.runtime.solvers import CEM, Clamp
from wmrt.spec import Spec

LATENTS = "latents"


class Shape(NamedTuple):
    """All that a search's buffers depend on, besides its solver."""

    envs: int
    history: int  # observations, the present one included
    warm: int  # earlier plans
    encodes: bool  # whether it is given the encoder's inputs, and not latents


@dataclass(frozen=True)
class Problem:
    """What N environments ask of a solver. Actions are normalised blocks."""

    # Each (N, H + 1, ...): the observations, oldest first, then the goal. The encoder's inputs, or `LATENTS`.
    seen: dict[str, np.ndarray]
    past: np.ndarray  # (N, H − 1, A)
    keys: np.ndarray  # (N, 3) uint64: seed, scenario, replan
    warm: np.ndarray  # (N, K, T, A): earlier plans, best first; K may be 0
    last: np.ndarray | None = None  # (N, 2, dim): the two actions before the plan, if the prior is used

    @property
    def shape(self) -> Shape:
        return Shape(len(self.keys), self.past.shape[1] + 1, self.warm.shape[1], LATENTS not in self.seen)

    def rows(self, index: slice | np.ndarray) -> Self:
        seen = {name: each[index] for name, each in self.seen.items()}
        last = None if self.last is None else self.last[index]
        return type(self)(seen, self.past[index], self.keys[index], self.warm[index], last)


def block_bounds(spec: Spec, clamp: Clamp) -> np.ndarray:
    """The lowest and the highest normalised block, then rows of the values that discrete dimensions take.

    It is (2 + L, A), with NaN where a dimension has no more values.
    """
    space = spec.actions
    bounds = np.array([space.low, space.high])
    if clamp == "none":
        bounds[:] = [[-np.inf], [np.inf]]
    elif clamp == "true":
        values = np.reshape(list(zip_longest(*space.allowed, fillvalue=np.nan)), (-1, space.dim))
        bounds = space.normalise(np.concatenate([bounds, values]))
    return np.tile(bounds, spec.frameskip).astype(np.float32)


def flat(buffer: Buffer) -> Buffer:
    """A view with the first two axes as one."""
    return buffer.reshape(buffer.shape[0] * buffer.shape[1], *buffer.shape[2:])


class Search:
    """A whole plan of a fixed shape, over buffers that are allocated once."""

    def __init__(self, backend: Backend, solver: CEM, cost: Cost, shape: Shape) -> None:
        self.device, self.spec = backend.device, backend.spec
        self.solver, self.cost, self.shape = solver, cost, shape
        first, *rest = solver.rounds()
        if shape.warm:  # the earlier plans join the first round
            first = replace(first, kept=shape.warm, samples=max(first.samples, first.with_mean + shape.warm))
        self.rounds = [first, *rest]
        self.state = state = self._allocate(backend)
        prior = None if solver.published else backend.bundle.prior
        self.modes = ModeSearch(backend, prior, solver, state) if prior else None
        self.drawn = self.modes.drawn if self.modes else state  # what is sampled and refitted
        self.bounds = {
            clamp: backend.upload(self.modes.bounds if self.modes else block_bounds(self.spec, clamp))
            for clamp in {each.clamp for each in self.rounds}
        }
        self.terms = [each._replace(table=backend.upload(each.table)) for each in cost.terms(self.spec)]

        self.rollout = Network("rollout", shape.history, solver.horizon)
        backend.preload([self.rollout, ENCODER] if shape.encodes else [self.rollout])
        self.seen, self.prologue = {LATENTS: state.latents}, list[Work]()
        if shape.encodes:
            inputs = ENCODER.inputs(self.spec).items()
            self.seen = {
                name: self.device.empty((*state.latents.shape[:2], *row), kind)
                for name, (row, kind) in inputs
            }
            self.prologue.append(backend.bind(ENCODER, list(map(flat, self.seen.values())), state.latents))
        self.proposal = replace(self.rollout, kind="proposal") if solver.proposal else None
        if self.proposal:
            self.prologue.append(backend.bind(self.proposal, [state.latents], state.mean))
        if cost.reads_state:
            self.prologue.append(backend.bind(READOUT, [flat(state.latents)], state.seen_states))
        self.start_values = (
            backend.bind(VALUE, [state.present, state.goal], state.start_values) if cost.reads_value else None
        )
        sizes = sorted({each.samples for each in self.rounds}, reverse=True)
        self.rollouts = {samples: self._bind_rollouts(backend, samples * shape.envs) for samples in sizes}
        self.launch = backend.capture(self.run) if cost.built_in else None

    def _allocate(self, backend: Backend) -> Population:
        spec, solver, empty, (envs, history, warm, _) = self.spec, self.solver, self.device.empty, self.shape
        latent_dim, plan = spec.architecture.latent_dim, (solver.horizon, spec.block_dim)
        rows, elites = envs * max(each.samples for each in self.rounds), max(solver.elites, warm)
        state_dim = spec.readout.dim if spec.readout and self.cost.reads_state else 0
        valued = solver.horizon if self.cost.reads_value else 0
        return Population(
            keys=empty((envs, 3), np.uint64),
            latents=empty((envs, history + 1, latent_dim)),
            past=empty((envs, history - 1, spec.block_dim)),
            colour=backend.upload(solver.colour()),
            mean=empty((envs, *plan)),
            std=empty((envs, *plan)),
            elites=backend.upload(np.zeros((envs, elites, *plan), np.float32)),
            elite_costs=empty((envs, elites)),
            observed=empty((rows, history, latent_dim)),
            actions=empty((rows, history - 1 + solver.horizon, spec.block_dim)),
            path=empty((rows, solver.horizon, latent_dim)),
            states=empty((rows, solver.horizon, state_dim)),
            seen_states=empty((envs, history + 1, state_dim)),
            goals=empty((rows, valued, latent_dim)),
            values=backend.upload(np.zeros((rows, valued), np.float32)),
            present=empty((envs, latent_dim)),
            goal=empty((envs, latent_dim)),
            start_values=empty((envs,)),
            costs=empty((rows,)),
        )

    def _bind_rollouts(self, backend: Backend, rows: int) -> list[Work]:
        state = self.state
        work = [backend.bind(self.rollout, [state.observed[:rows], state.actions[:rows]], state.path[:rows])]
        if self.cost.reads_state:
            work.append(backend.bind(READOUT, [flat(state.path[:rows])], state.states[:rows]))
        if self.cost.reads_value:
            inputs = [flat(state.path[:rows]), flat(state.goals[:rows])]
            values = backend.bind(VALUE, inputs, state.values[:rows])
            # A GPU's graph has no branches. A CPU skips the head when no goal is far.
            work.append(values if backend.on_gpu else lambda: values() if self._any_far() else None)
        return work

    def _any_far(self) -> bool:
        return bool((self.state.start_values > WITHIN_REACH).any())

    def run(self) -> None:
        """From observations to elites. With built-in costs it never waits, so it can be one graph."""
        self.begin()
        for index in range(len(self.rounds)):
            self.iterate(index)

    def begin(self) -> None:
        for network in self.prologue:
            network()
        self.device.spread(self.state)
        if self.start_values:
            self.start_values()
        if self.modes and self.proposal:
            self.device.project(self.modes.buffers, REACH)

    def iterate(self, index: int) -> None:
        device, state, solver, each = self.device, self.state, self.solver, self.rounds[index]
        bounds = self.bounds[each.clamp]
        device.sample(self.drawn, each.samples, index, each.with_mean, each.kept, solver.rescale, bounds)
        if self.modes:
            device.expand(self.modes.buffers, each.samples, self.modes.penalty)
            device.limit(self.modes.buffers, each.samples)
        for network in self.rollouts[each.samples]:
            network()
        if not self.cost.built_in:
            self._call_functions(each.samples)
        for term in self.terms:
            device.cost(state, each.samples, term)
        device.refit(self.drawn, each.samples, each.elites, solver.momentum, solver.softness)

    def _call_functions(self, samples: int) -> None:
        """The user's own costs run on the host."""
        state, read, rows = self.state, self.device.read, samples * self.shape.envs
        goals = np.tile(read(state.latents)[:, -1], (samples, 1))
        rollouts = Rollouts(read(state.path[:rows]), goals, read(state.actions[:rows]), None, None)
        costs = read(state.costs[:rows]) + self.cost.of_functions(self.spec, rollouts)
        self.device.write(state.costs[:rows], costs)

    def pose(self, problem: Problem) -> None:
        state, write, warm = self.state, self.device.write, self.shape.warm
        for name, buffer in self.seen.items():
            write(buffer, problem.seen[name])
        write(state.keys, problem.keys)
        write(state.past, problem.past)
        drawn, earlier = self.drawn, problem.warm
        if self.modes:
            assert problem.last is not None
            earlier = self.modes.pose(problem.last, earlier)
        write(drawn.std, np.array(self.modes.std if self.modes else self.solver.initial_std))
        if warm:
            write(drawn.elites, np.pad(earlier, ((0, 0), (0, drawn.elites.shape[1] - warm), (0, 0), (0, 0))))
        write(drawn.mean, earlier[:, 0] if warm else np.array(0))

    def __call__(self, problem: Problem) -> tuple[np.ndarray, np.ndarray]:
        """The best plans, (N, kept, T, A), and the cost of the first. Spare environments repeat others."""
        envs = len(problem.keys)
        self.pose(problem if envs == self.shape.envs else problem.rows(np.arange(self.shape.envs) % envs))
        (self.launch or self.run)()
        elites = self.device.read(self.drawn.elites)[:, : min(self.solver.kept, self.rounds[-1].elites)]
        costs = self.device.read(self.drawn.elite_costs)[:, 0]
        if self.modes:
            elites, costs = self.modes.plans(elites, costs)
        return elites[:envs], costs[:envs]
