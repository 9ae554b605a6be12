"""The planner: observations in, actions out."""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from wmrt.costs import Cost, Goal, as_cost
from wmrt.errors import Error
from wmrt.files import PathLike
from wmrt.kernels.costs import Rollouts
from wmrt.kernels.device import MAX_HORIZON
from wmrt.model.graphs import ENCODER, Network
from wmrt.runtime import inputs
from wmrt.runtime.backends import fp32_cure
from wmrt.runtime.bundle import Bundle
from wmrt.runtime.executor import Executor
from wmrt.runtime.goals import SENSORS, StateGoal, state_goal
from wmrt.runtime.inputs import Arrays, Observation, Observed
from wmrt.runtime.search import LATENTS, Problem, Shape, flat
from wmrt.runtime.solvers import CEM, Adam, Solver, make_solver

type Counter = int | Sequence[int] | np.ndarray
AnyCost = Cost | Callable | str


@dataclass(frozen=True)
class Plan:
    actions: np.ndarray  # ([N,] horizon * frameskip, action_dim), in the data's units
    cost: Any  # a float, or (N,)
    solver: Solver
    elites: np.ndarray = field(repr=False)  # ([N,] K, steps, action_dim): the plan, then its runners-up

    def row(self, index: int) -> "Plan":
        return Plan(self.actions[index], float(self.cost[index]), self.solver, self.elites[index])


class Planner:
    """Plans with one bundle on one backend. Threads may share it: their calls take turns."""

    def __init__(
        self,
        bundle: Bundle,
        solver: Solver | str | None = None,
        backend: str | None = None,
        threads: int | None = None,
        precision: str | None = None,
        cost: AnyCost | None = None,
    ) -> None:
        if not isinstance(bundle, Bundle):
            raise Error(f"To open a file, call wmrt.Planner.load({bundle!r:.80}).")
        self.bundle, self.spec = bundle, bundle.manifest.spec
        self._set(solver or bundle.solver, cost)
        self.executor = Executor(bundle, backend, precision, threads)

    def _set(self, solver: Solver | str, cost: AnyCost | None) -> None:
        self.solver = make_solver(solver) if isinstance(solver, str) else solver
        if not isinstance(self.solver, CEM | Adam):
            raise Error(f"solver must be a name or settings such as wmrt.CEM(); got {solver!r}.")
        if self.solver.proposal and self.spec.proposal is None:
            raise Error("This bundle has no proposal. Add one with `wmrt train proposal`, and export again.")
        self.given_cost = None if cost is None else as_cost(cost)
        own, exact = self.bundle.cost, self.solver.published
        self.cost = (self.given_cost or (Goal() if exact else own)).limited_by(own)
        self.prior = None if exact else self.bundle.prior
        self.cost.terms(self.spec)  # a cost that does not fit the model is refused now

    @classmethod
    def load(
        cls,
        path: PathLike,
        solver: Solver | str | None = None,
        backend: str | None = None,
        threads: int | None = None,
        precision: str | None = None,
        cost: AnyCost | None = None,
    ) -> "Planner":
        """Open a `.wmrt` or `.trt` file. What is not given is the bundle's own setting."""
        return cls(Bundle.load(path), solver, backend, threads, precision, cost)

    @property
    def backend(self) -> str:
        return self.executor.choice.backend

    @property
    def precision(self) -> str:
        return self.executor.choice.precision

    @property
    def threads(self) -> int:
        return self.executor.threads

    @property
    def on_gpu(self) -> bool:
        return self.executor.backend.on_gpu

    def with_solver(self, solver: Solver | str) -> "Planner":
        """A planner with another solver, which shares this one's loaded model."""
        (other := copy(self))._set(solver, self.given_cost)
        return other

    def with_cost(self, cost: AnyCost | None) -> "Planner":
        """Likewise with another cost. None is the bundle's own."""
        (other := copy(self))._set(self.solver, cost)
        return other

    def __copy__(self) -> "Planner":
        other = object.__new__(type(self))
        vars(other).update(vars(self))
        return other

    def __reduce__(self) -> tuple[type, tuple]:
        """A planner travels to another process as its bundle and settings, and is loaded on arrival."""
        where = self.backend, self.threads, self.precision
        return type(self), (self.bundle, self.solver, *where, self.given_cost)

    def plan(
        self,
        obs: Observation,
        goal: Observation,
        seed: Counter = 0,
        *,
        scenario: Counter = 0,
        replan: Counter = 0,
        history: Observation = None,
        past_actions: ArrayLike | None = None,
        warm_start: ArrayLike | None = None,
        last_action: ArrayLike | None = None,
    ) -> Plan:
        """Search for the actions that lead from `obs` to `goal`: each a dict of inputs, or a bare image.

        An image is uint8 RGB, ([N,] H, W, 3), of any size. A row's noise is a function of its `seed`,
        `scenario` and `replan` alone. `history` is K earlier observations, ([N,] K, ...), oldest first and
        `frameskip` steps apart, and `past_actions` the K * frameskip actions taken since. `warm_start` is
        what remains of an earlier plan's `elites`. The plan goes on from `last_action`, or from the last of
        `past_actions`, or else from rest.
        """
        spec, solver = self.spec, self.solver
        present = inputs.observe(spec, obs, "obs")
        seen, past = inputs.with_history(spec, present, history, past_actions)
        seen, last = self._with_goal(seen, goal, present.leading), None
        if self.prior:
            if self.prior.needs_latent and last_action is None and past_actions is None:
                seen = {LATENTS: self._encode(seen)}
            last = self._last(present, seen, past_actions, last_action)
        problem = Problem(
            seen,
            past,
            inputs.noise_keys(len(past), seed=seed, scenario=scenario, replan=replan),
            inputs.warm_blocks(spec, warm_start, present.leading, solver.horizon, solver.kept),
        )
        plan = self.solve(problem, last)
        return plan if present.leading else plan.row(0)

    def _with_goal(self, seen: Arrays, goal: Observation, leading: tuple[int, ...]) -> Arrays:
        state = state_goal(self.spec, self.bundle.weights, goal, range(len(leading) + 1))
        if state is None:
            return inputs.with_goal(self.spec, seen, goal, leading)
        if state.values.shape[:-1] not in ((), leading):
            raise Error(f"goal has {len(state.values)} rows, and obs has {leading[0]}.")
        latents = self._encode(seen)
        vectors = seen["vectors"][:, -1] if self.spec.vectors else None
        return {LATENTS: np.concatenate([latents, self.locate(state, latents[:, -1], vectors)[:, None]], 1)}

    def locate(self, goal: StateGoal, latents: np.ndarray, vectors: np.ndarray | None) -> np.ndarray:
        """The latents of a goal that is a state, given the present ones and their normalised sensors."""
        states = vectors if goal.source == SENSORS else self.executor.read_out(latents)
        assert states is not None
        return goal.latents(self.bundle.weights, latents, states)

    def _last(
        self, present: Observed, seen: Arrays, past: ArrayLike | None, given: ArrayLike | None
    ) -> np.ndarray:
        """The two actions before a plan, (N, 2, dim)."""
        assert self.prior is not None
        envs, dim = int(np.prod(present.leading)), self.spec.actions.dim
        if given is not None:
            last = inputs.finite(given, "last_action", dim, range(len(present.leading) + 1))[..., None, :]
            if last.shape[:-2] not in ((), present.leading):
                raise Error(f"last_action has {len(last)} rows, and obs has {envs}.")
        elif past is not None:
            last = np.asarray(past)[..., -2:, :]
        else:
            latents = seen[LATENTS][:, -2] if LATENTS in seen else None
            last = self.prior.at_rest(present.shaped(envs).get("vectors"), latents)[..., None, :]
        return np.broadcast_to(last, (envs, 2, dim)).astype(np.float32)

    def solve(self, problem: Problem, last: np.ndarray | None = None) -> Plan:
        """`plan`, for a batch that is already in the model's terms. A prior needs the `last` two actions."""
        space, prior = self.spec.actions, self.prior
        if prior:
            assert last is not None
            problem = replace(problem, last=space.normalise(prior.start(last)))
        blocks, costs = self.executor.solve(self.solver, self.cost, problem)
        if not (np.isfinite(costs).all() and np.isfinite(blocks).all()):
            cure = fp32_cure(self.backend) if self.precision == "fp16" else "Try a shorter horizon."
            cause = "The model's predictions overflow" if self.cost.built_in else f"The cost is {self.cost}"
            raise Error(
                f"{cause}, and no plan has a finite cost. {cure if self.cost.built_in else ''}".strip()
            )
        elites = space.denormalise(blocks.reshape(*blocks.shape[:2], -1, space.dim))
        if prior and last is not None:
            elites = prior.allow(elites, last[:, None, -1:])
        elif self.solver.clamp != "none":
            elites = space.clip(elites)  # undoing the normalisation can round past a bound
        return Plan(elites[:, 0], costs, self.solver, elites)

    def prepare(self, envs: int = 1, frames: int = 1, warm: bool = False, encodes: bool = True) -> None:
        """Build now, and keep for good, the graphs and buffers of such plans. `frames` counts obs too."""
        window = self.spec.architecture.window
        if not (isinstance(envs, Integral) and envs >= 1 and frames in range(1, window + 1)):
            raise Error(
                f"envs must be 1 or more, and frames from 1 to {window}; got {envs!r} and {frames!r}."
            )
        self.executor.prepare(
            self.solver, self.cost, Shape(envs, frames, self.solver.kept if warm else 0, encodes)
        )

    def _encode(self, seen: Arrays) -> np.ndarray:
        """(N, H, latent_dim)."""
        if LATENTS in seen:
            return seen[LATENTS]
        latents = self.executor.run(ENCODER, *map(flat, seen.values()))
        return latents.reshape(*next(iter(seen.values())).shape[:2], -1)

    def encode(self, images: Observation) -> np.ndarray:
        """Observations, or goals, to latents, ([N,] latent_dim)."""
        seen = inputs.observe(self.spec, images, "images", goal=True)
        return self._encode(seen.shaped(-1, 1)).reshape(*seen.leading, -1)

    def read_out(self, latents: ArrayLike) -> np.ndarray:
        """Latents, (..., latent_dim), to the state that the bundle reads out, in the data's units."""
        if self.spec.readout is None:
            raise Error("This bundle has no readout. Add one with `wmrt train readout`, and export again.")
        checked = inputs.finite(latents, "latents", self.spec.architecture.latent_dim, range(3))
        return self.spec.readout.denormalise(self.executor.read_out(checked.astype(np.float32)))

    def _path(
        self, latents: np.ndarray, past: np.ndarray, blocks: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The predicted latents, and every block, the past ones first."""
        rows, horizon, _ = blocks.shape
        if not 0 < horizon <= MAX_HORIZON:
            skip = self.spec.frameskip
            raise Error(f"actions must have {skip} to {MAX_HORIZON * skip} steps; got {horizon * skip}.")
        latents, past = (np.broadcast_to(each, (rows, *each.shape[1:])) for each in (latents, past))
        blocks = np.concatenate([past, blocks], 1)
        return self.executor.run(Network("rollout", latents.shape[1], horizon), latents, blocks), blocks

    def path(
        self,
        obs: Observation,
        actions: ArrayLike,
        *,
        history: Observation = None,
        past_actions: ArrayLike | None = None,
    ) -> np.ndarray:
        """The latents, (N, blocks, latent_dim), along each row of `actions`, (N, steps, action_dim).

        There is one `obs`, or one a row.
        """
        present = inputs.observe(self.spec, obs, "obs")
        blocks = inputs.blocks(self.spec, actions, "actions", present.leading or ("N",))
        seen, past = inputs.with_history(self.spec, present, history, past_actions)
        return self._path(self._encode(seen), past, blocks)[0]

    def predict(
        self,
        obs: Observation,
        actions: ArrayLike,
        *,
        history: Observation = None,
        past_actions: ArrayLike | None = None,
    ) -> np.ndarray:
        """The last latent of each `path`."""
        return self.path(obs, actions, history=history, past_actions=past_actions)[:, -1].copy()

    def costs(
        self,
        obs: Observation,
        goal: Observation,
        actions: ArrayLike,
        *,
        history: Observation = None,
        past_actions: ArrayLike | None = None,
    ) -> np.ndarray:
        """The cost, ([N,] S), of candidates ([N,] S, steps, action_dim) in the data's units, as given."""
        spec, present = self.spec, inputs.observe(self.spec, obs, "obs")
        blocks = inputs.blocks(spec, actions, "actions", (*present.leading, "samples"))
        seen, past = inputs.with_history(spec, present, history, past_actions)
        latents, samples = self._encode(self._with_goal(seen, goal, present.leading)), blocks.shape[-3]
        latents, past = latents.repeat(samples, 0), past.repeat(samples, 0)
        path, every = self._path(latents[:, :-1], past, blocks.reshape(len(latents), *blocks.shape[-2:]))
        read = self.executor.read_out if self.cost.reads_state else lambda _: None
        rollouts = Rollouts(path, latents[:, -1], every, read(path), read(latents[:, -2]))
        if self.cost.reads_value:
            values = self.executor.value(np.concatenate([latents[:, -2:-1], path], 1), latents[:, -1:])
            rollouts = rollouts._replace(values=values[:, 1:], start_value=values[:, 0])
        return self.cost.of(spec, rollouts).reshape(blocks.shape[:-2])
