"""stable-worldmodel (SWM) and wmrt, each in the other's loop: `Policy`, `Solver` and `Adapter`."""

from collections.abc import Mapping, MutableMapping, Sequence
from dataclasses import asdict, replace
from itertools import count
from types import SimpleNamespace
from typing import Any

import numpy as np

from wmrt.errors import Error
from wmrt.runtime.control.config import ControlConfig
from wmrt.runtime.control.controller import Controller
from wmrt.runtime.planner import Planner
from wmrt.spec import PIXEL_MEAN, PIXEL_STD, Spec

Arrays = dict[str, np.ndarray]


def _check_actions(planner: Planner, batched_space: Any) -> None:
    dim, shape = planner.spec.actions.dim, tuple(batched_space.shape[1:])
    if shape != (dim,):
        raise Error(f"The model plans {dim} action dimensions, and this environment's actions are {shape}.")


def _goal_key(name: str) -> str:
    return "goal" if name == "pixels" else f"goal_{name}"


def _inputs(spec: Spec, info: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The model's inputs in `info`, and the goal's. A lone camera is `pixels`, whatever its name."""
    keys = {name: name for name in spec.inputs}
    if len(spec.cameras) == 1 and spec.cameras[0] not in info:
        keys[spec.cameras[0]] = "pixels"
    goals = {name: _goal_key(key) for name, key in keys.items()}
    if spec.cameras and not all(key in info for key in goals.values()):
        goals = {name: goals[name] for name in spec.cameras}
    for key in (*keys.values(), *goals.values()):
        if key not in info:
            raise Error(
                f"The world gives no {key!r}. Make it with image_shape, and evaluate from a dataset or in an "
                "environment that shows its goal."
            )
    return {name: info[key] for name, key in keys.items()}, {name: info[key] for name, key in goals.items()}


class Policy:
    """A `Controller` for `World.set_policy`. It reads raw inputs and returns raw actions.

    As SWM's own policy does, it plans from one frame and executes whole plans, unless it is told otherwise.
    """

    type = "world_model"

    def __init__(
        self, planner: Planner, replan_every: int | None = None, seed: int = 0, history: int = 1
    ) -> None:
        self.planner = planner
        self.controller = Controller(
            planner, **asdict(ControlConfig.create_published(planner, replan_every, history))
        )
        self.set_seed(seed)

    def set_seed(self, seed: int) -> None:
        """Start afresh. Episodes are numbered as they begin, and each has its own noise."""
        self.seed, self._scenarios = seed, count()
        self._goals: Arrays = {}
        self._steps = self._clocks = np.zeros(0, int)  # for each environment; `step_idx` is the clock

    def set_env(self, env: Any) -> None:
        _check_actions(self.planner, env.action_space)
        self.env = env
        self.set_seed(self.seed)

    def get_action(self, info: MutableMapping[str, Any], **_: Any) -> np.ndarray:
        """An action for each environment, (N, action_dim). Those that have ended hold still."""
        obs, goals = (
            {name: np.asarray(values)[:, -1] for name, values in each.items()}
            for each in _inputs(self.planner.spec, info)
        )
        envs = len(next(iter(obs.values())))

        def column(values: Any) -> np.ndarray:
            return np.zeros(envs, int) if values is None else np.reshape(values, (envs, -1))[:, -1]

        # SWM 0.1.1 never lowers this flag: left in `info`, it would restart the episode at every step.
        flush = column(info.pop("_needs_flush", None)).astype(bool)
        ended = np.logical_or(column(info.get("terminated")), column(info.get("truncated"))) & ~flush
        if self._goals.keys() != goals.keys() or len(self._steps) != envs:
            self.controller.reset(goals, simulated=True)
            self._goals, self._steps, self._clocks = goals, np.zeros(envs, int), np.zeros(envs, int)
        clocks = column(info["step_idx"]).astype(int) if "step_idx" in info else self._steps.copy()
        fresh = np.flatnonzero((flush | ~self._continue(goals, clocks)) & ~ended)
        if len(fresh):
            begun, numbers = (
                {x: each[fresh] for x, each in goals.items()},
                [next(self._scenarios) for _ in fresh],
            )
            self.controller.reset(begun, self.seed, numbers, rows=fresh, simulated=True)
            self._steps[fresh] = 0
        self.controller.stop(ended)
        self._goals, self._clocks = {name: each.copy() for name, each in goals.items()}, clocks
        self._steps = np.where(ended, 0, self._steps + 1)
        return self.controller.act(obs if self.controller.needs_observation().any() else None)

    def _continue(self, goals: Arrays, clocks: np.ndarray) -> np.ndarray:
        """A second `evaluate` resets the world unannounced. A dataset's first row has its own `step_idx`."""
        in_step = (clocks == self._clocks + 1) | ((clocks == 1) & (self._steps == 1))
        same = [(each == self._goals[name]).reshape(len(each), -1).all(1) for name, each in goals.items()]
        return (self._steps > 0) & in_step & np.all(same, axis=0)


class Adapter:
    """Any SWM policy as one that wmrt evaluates. It gets the `info` that `World.evaluate` would give it."""

    def __init__(self, policy: Any, inputs: Sequence[str] | None = None, image_size: int = 0) -> None:
        self.wrapped, self.inputs, self.image_size = policy, inputs, image_size
        self.planner = getattr(policy, "planner", None)
        self.bounds: tuple[Sequence[float], Sequence[float]] = ((), ())  # the evaluation sets its task's
        self._ids = count()

    def reset(self, goal: Mapping[str, np.ndarray], seed: Any = 0, scenario: Any = 0) -> None:
        from gymnasium.spaces import Box
        from gymnasium.vector.utils import batch_space

        envs = len(next(iter(goal.values())))
        low, high = np.array(self.bounds, np.float32)
        space = Box(low, high)
        self.wrapped.set_env(
            SimpleNamespace(num_envs=envs, single_action_space=space, action_space=batch_space(space, envs))
        )
        if hasattr(self.wrapped, "set_seed"):
            entropy = [int(np.ravel(each)[0]) for each in (seed, scenario)]
            self.wrapped.set_seed(int(np.random.SeedSequence(entropy).generate_state(1)[0]))
        self._fixed = {_goal_key(name): each for name, each in goal.items()}
        self._fixed |= dict.fromkeys(("terminated", "truncated"), np.zeros(envs, bool))
        self._fixed["id"] = np.array([next(self._ids) for _ in range(envs)])  # models cache by it
        self._step, self._action = 0, np.zeros((envs, *space.shape), np.float32)

    def act(self, obs: Mapping[str, np.ndarray]) -> np.ndarray:
        now = {
            **self._fixed,
            **obs,
            "action": self._action,
            "step_idx": np.full(len(self._action), self._step),
        }
        info = {name: each[:, None].copy() for name, each in now.items()}
        if not self._step:
            info["_needs_flush"] = np.ones(len(self._action), bool)
        self._action, self._step = (
            np.reshape(self.wrapped.get_action(info), (len(self._action), -1)),
            self._step + 1,
        )
        return self._action


class Solver:
    """For SWM's `WorldModelPolicy`, whose `PlanConfig` sets the horizon.

    That policy turns the solver's normalised actions into real ones with its `process["action"]`, so the
    solver needs the same `process`: `{}` if the script has none.
    """

    def __init__(self, planner: Planner, process: Mapping[str, Any] | None = None, seed: int = 0) -> None:
        if process is None:
            raise Error(
                "Pass the script's `process` to the solver too, or {} if it has none: "
                "wmrt.swm.Solver(planner, process). Without it, actions could have the wrong size."
            )
        self.planner, self.seed, self._process = planner, seed, process
        self.n_envs, self.horizon, self.action_dim = 1, planner.solver.horizon, planner.spec.block_dim
        self._solved, scaler = 0, process.get("action")
        self._to_script: Any = scaler.transform if scaler else np.array
        self._from_script: Any = scaler.inverse_transform if scaler else np.array

    def configure(self, *, action_space: Any, n_envs: int, config: Any) -> None:
        _check_actions(self.planner, action_space)
        if config.action_block != (frameskip := self.planner.spec.frameskip):
            raise Error(
                f"action_block is {config.action_block}; set it to the model's frameskip, {frameskip}."
            )
        self.planner = self.planner.with_solver(replace(self.planner.solver, horizon=config.horizon))
        self.n_envs, self.horizon, self._solved = n_envs, config.horizon, 0

    def solve(self, info: Mapping[str, Any], init_action: Any = None) -> dict[str, Any]:
        """`actions` is a tensor, (B, horizon, frameskip * action_dim), and `costs` a list."""
        import torch

        given, wanted = _inputs(self.planner.spec, info)
        seen = {name: self._raw(name, name, values) for name, values in given.items()}
        goal = {name: self._raw(name, _goal_key(name), values)[:, -1] for name, values in wanted.items()}
        rows, observed = next(iter(seen.values())).shape[:2]
        if observed > 1 and "action_history" not in info:
            raise Error(f"The world gives {observed} frames and no action_history. Give it one frame.")
        plan = self.planner.plan(
            {name: each[:, -1] for name, each in seen.items()},
            goal,
            self.seed,
            scenario=np.arange(self._solved, self._solved + rows),
            history={name: each[:, :-1] for name, each in seen.items()} if observed > 1 else None,
            past_actions=self._actions(info["action_history"]) if observed > 1 else None,
            warm_start=None if init_action is None else self._actions(init_action)[:, None],
        )
        self._solved += rows
        scaled = self._to_script(plan.actions.reshape(-1, self.planner.spec.actions.dim))
        actions = torch.tensor(scaled, dtype=torch.float32).reshape(rows, self.horizon, self.action_dim)
        return {"actions": actions, "costs": plan.cost.tolist()}

    __call__ = solve

    def _raw(self, name: str, key: str, values: Any) -> np.ndarray:
        """An input as it was before the script transformed it."""
        if name in self.planner.spec.cameras:
            return _frames(values, key)
        array, scaler = _array(values), self._process.get(key)
        return (
            scaler.inverse_transform(array.reshape(-1, array.shape[-1])).reshape(array.shape)
            if scaler
            else array
        )

    def _actions(self, blocks: Any) -> np.ndarray:
        """The script's scaled blocks, (B, T, frameskip * dim), in simulator units, (B, steps, dim)."""
        dim = self.planner.spec.actions.dim
        return self._from_script(_array(blocks).reshape(-1, dim)).reshape(len(blocks), -1, dim)


def _array(values: Any) -> np.ndarray:
    import torch

    tensor = torch.as_tensor(values).detach().cpu()
    return (tensor.float() if tensor.is_floating_point() else tensor).numpy()


def _frames(images: Any, name: str) -> np.ndarray:
    """uint8 (B, T, H, W, 3), from frames that the script left alone or gave ImageNet normalisation."""
    array = _array(images)
    if array.ndim == 5 and array.shape[2] == 3 and array.shape[-1] != 3:
        array = np.moveaxis(array, 2, -1)
    if array.ndim != 5 or array.shape[-1] != 3:
        raise Error(f"{name} must have shape (B, T, 3, H, W); got {array.shape}.")
    if array.dtype == np.uint8:
        return array
    levels = array * np.float32(255 * np.array(PIXEL_STD)) + np.float32(255 * np.array(PIXEL_MEAN))
    whole = levels.round()
    # Scaled any other way, pixels overflow, or stay within ±1 and fall between the levels.
    within_one = -1 <= array.min() <= array.max() <= 1
    if not -64 <= levels.min() <= levels.max() <= 320 or (within_one and abs(levels - whole).max() > 0.45):
        raise Error(f"{name} does not have ImageNet normalisation. Use that transform, or none at all.")
    return whole.clip(0, 255).astype(np.uint8)
