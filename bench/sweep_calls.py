"""The Python calls of sweep.py.

Each case sets itself up and returns the call to time. Libraries are imported late, so that a case's memory is
its own.
"""

import os
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module
from itertools import count
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

import wmrt
from bench.sweep_inputs import SIZES, frames

Call = Callable[[], object]


class Case(NamedTuple):
    wmrt: Callable[[], Call]
    swm: Callable[[], Call] | None = None


def planner(model: str, solver: Any = None) -> Any:
    return wmrt.Planner.load(f"{model}.wmrt", solver, "cpu")


def import_swm() -> None:
    for name in (
        "stable_worldmodel.wm.utils",
        "transformers.models.vit.modeling_vit",
        "hydra.utils",
        "tests.oracles.swm",
    ):
        import_module(name)


def swm_model(model: str) -> Any:
    from stable_worldmodel.wm.utils import load_pretrained

    return load_pretrained(str(Path(f"{model}-swm").absolute())).eval().requires_grad_(False)


def plan(model: str, name: str = "cem", envs: int = 1, **changes: int) -> Case:
    sizes = {"samples": 100, "iterations": 3, "elites": 10} | changes
    size = SIZES[model][0]

    def ours() -> Call:
        from wmrt.runtime.solvers import make_solver

        loaded = planner(model, make_solver(name, **sizes))
        loaded.prepare(envs)
        return partial(loaded.plan, *frames(size, 2, envs))

    def theirs() -> Call:
        from tests.oracles.swm import swm_planner

        loaded = swm_model(model)
        swm_planner(loaded, name, samples=4, iterations=1, elites=2)(*frames(size, 2))
        return partial(swm_planner(loaded, name, **sizes), *frames(size, 2, envs))

    return Case(ours, theirs)


def descend(model: str, samples: int) -> Case:
    def ours() -> Call:
        call = partial(
            planner(model, wmrt.Adam(samples=samples, iterations=3)).plan, *frames(SIZES[model][0], 2)
        )
        call()
        return call

    def theirs() -> Call:
        import torch
        from stable_worldmodel.solver import GradientSolver

        solver = GradientSolver(swm_model(model), 3, num_samples=samples, optimizer_cls=torch.optim.AdamW)
        call = solving(solver, model, 1)
        call()
        return call

    return Case(ours, theirs)


def solving(solver: Any, model: str, envs: int) -> Call:
    """A solver's call as SWM's policy makes it, with pixels that are already normalised."""
    import torch
    from gymnasium.spaces import Box

    from tests.oracles.swm import swm_pixels

    size, dim = SIZES[model]
    config = SimpleNamespace(horizon=5, action_block=5)
    solver.configure(action_space=Box(-3, 3, (envs, dim)), n_envs=envs, config=config)
    pixels, goal = swm_pixels(frames(size, 2, envs, 1))
    return lambda: solver.solve({"pixels": pixels, "goal": goal, "action": torch.zeros(envs, 1, dim)})


def adapter(model: str, envs: int) -> Case:
    def ours() -> Call:
        loaded = planner(model, wmrt.SwmCEM(samples=32, iterations=3))
        loaded.prepare(envs)
        return solving(wmrt.swm.Solver(loaded, {}), model, envs)

    def theirs() -> Call:
        from stable_worldmodel.solver import CEMSolver

        return solving(CEMSolver(swm_model(model), num_samples=32, n_steps=3), model, envs)

    return Case(ours, theirs)


def costs(model: str, samples: int, history: int = 1) -> Case:
    size, dim = SIZES[model]
    shape, past = (samples, 5 * (history + 4), dim), 5 * (history - 1)

    def ours() -> Call:
        loaded, (*earlier, obs, goal) = planner(model), frames(size, history + 1)
        actions = np.random.default_rng(0).normal(size=shape)
        seen = {"history": earlier, "past_actions": actions[0, :past]} if earlier else {}
        loaded.costs(obs, goal, actions[:1, past:], **seen)
        return partial(loaded.costs, obs, goal, actions[:, past:], **seen)

    def theirs() -> Call:
        from tests.oracles.swm import swm_costs

        score = partial(swm_costs, swm_model(model), frames(size, history), frames(size))
        blocks = np.random.default_rng(0).normal(size=shape).reshape(samples, -1, 5 * dim)
        score(blocks[:1])
        return partial(score, blocks)

    return Case(ours, theirs)


def encode(model: str, images: int) -> Case:
    def warmed(function: Callable[[np.ndarray], object]) -> Call:
        function(frames(SIZES[model][0], 1))
        return partial(function, frames(SIZES[model][0], images))

    def theirs() -> Call:
        from tests.oracles.swm import swm_pixels

        loaded = swm_model(model)
        return warmed(lambda batch: loaded.encode({"pixels": swm_pixels(batch[:, None])}))

    return Case(lambda: warmed(planner(model).encode), theirs)


def load(model: str, prepared: bool = True) -> Case:
    def ours() -> Call:
        import_module("wmrt.runtime.backends.cpu")
        return (lambda: planner(model).prepare()) if prepared else partial(planner, model)

    return Case(ours, lambda: partial(swm_model, model))


def start(model: str) -> Case:
    """From a new interpreter to a first small plan."""

    def fresh(side: str) -> Call:
        code = f"from bench.sweep_calls import plan; plan({model!r}, samples=32, iterations=1).{side}()()"
        path = {"PYTHONPATH": str(Path(__file__).parents[1])}
        return partial(subprocess.run, [sys.executable, "-c", code], env=os.environ | path, check=True)

    return Case(partial(fresh, "wmrt"), partial(fresh, "swm"))


def control(model: str, solver: Any = None) -> Case:
    def ours() -> Call:
        controller, (obs, goal) = wmrt.Controller(planner(model, solver), replan_every=5), frames(480, 2)
        controller.prepare()
        return lambda: (controller.reset(goal), [controller.act(obs) for _ in range(50)])

    return Case(ours)


def write(episodes: int, steps: int, size: int) -> Case:
    def filling(open_writer: Callable[[str], Any], method: str) -> Call:
        from wmrt.images import resize

        episode = {"pixels": resize(frames(4, steps), size), "action": np.zeros((steps, 2), np.float32)}
        names = (f"out-{os.getpid()}-{index}.h5" for index in count())

        def call() -> None:
            with open_writer(next(names)) as writer:
                for _ in range(episodes):
                    getattr(writer, method)(episode)

        return call

    def theirs() -> Call:
        from stable_worldmodel.data.format import get_format

        return filling(get_format("hdf5").open_writer, "write_episode")

    return Case(lambda: filling(wmrt.Writer, "add"), theirs)


def collect(episodes: int) -> Case:
    def ours() -> Call:
        from wmrt.data.collect import collect
        from wmrt.tasks import get_task

        get_task("tworoom").simulator()
        return partial(collect, "tworoom", episodes, f"out-{os.getpid()}.h5", overwrite=True)

    def theirs() -> Call:
        from stable_worldmodel import World
        from stable_worldmodel.envs.two_room import ExpertPolicy

        world = World("swm/TwoRoom-v1", min(episodes, 4), (224, 224), max_episode_steps=100)
        world.set_policy(ExpertPolicy(action_noise=2.0, action_repeat_prob=0.05))
        return partial(world.collect, f"out-{os.getpid()}.h5", episodes, 0, format="hdf5")

    return Case(ours, theirs)


CASES = {
    "start Python, load and plan: published, 32 × 1": start("published"),
    "load: wide": load("wide"),
    "load: published": load("published"),
    "load: published, with no graph prepared": load("published", prepared=False),
    "plan: published, horizon 1": plan("published", horizon=1),
    "plan: published, horizon 12": plan("published", horizon=12),
    "plan: published, 32 samples": plan("published", samples=32),
    "plan: published, 2,048 samples × 1": plan("published", samples=2048, iterations=1),
    "plan: published, swm-icem": plan("published", "swm-icem"),
    "plan: wide, 1 environment, 32 samples": plan("wide", samples=32),
    "plan: wide, 256 environments, 32 samples": plan("wide", envs=256, samples=32),
    "plan: wide, mppi": plan("wide", "mppi"),
    "plan: wide, horizon 12": plan("wide", horizon=12),
    "plan: wide, horizon 48": plan("wide", horizon=48),
    "plan: published, adam 32 × 3": descend("published", 32),
    "plan: wide, adam 512 × 3": descend("wide", 512),
    "swm.Solver: published, 1 environment": adapter("published", 1),
    "swm.Solver: wide, 64 environments": adapter("wide", 64),
    "costs: published, 1 candidate": costs("published", 1),
    "costs: wide, 5 frames, 32 candidates": costs("wide", 32, 5),
    "costs: wide, 5 frames, 2,048 candidates": costs("wide", 2048, 5),
    "encode: published, 1 image": encode("published", 1),
    "encode: published, 64 images": encode("published", 64),
    "encode: wide, 1,024 images": encode("wide", 1024),
    "Controller: 50 steps at 480 px, small": control("shipped"),
    "Controller: 50 steps, published, 32 × 1": control("published", wmrt.CEM(samples=32, iterations=1)),
    "Writer: 10 episodes of 200 steps, 224 px": write(10, 200, 224),
    "Writer: 1,000 episodes of 20 steps, 32 px": write(1000, 20, 32),
    "collect: 2 episodes, 224 px": collect(2),
    "collect: 40 episodes, 224 px": collect(40),
}
