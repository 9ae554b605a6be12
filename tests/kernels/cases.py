"""Each CUDA kernel against its NumPy form. As a program, it is what the sanitizers run:

python -m tests.kernels.cases gpu | asan | asan-overrun
"""

import sys
from dataclasses import fields, replace
from typing import NamedTuple

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

from tests.kernels.host_driver import HostDriver
from wmrt.kernels.costs import LAST, MEAN, NEAREST, Term
from wmrt.kernels.cuda import Cuda
from wmrt.kernels.device import Modes, Population
from wmrt.kernels.driver import Driver
from wmrt.kernels.host import Host
from wmrt.runtime.solvers import CEM


class Case(NamedTuple):
    envs: int = 1
    samples: int = 300
    elites: int = 30
    horizon: int = 5
    width: int = 10
    latent_dim: int = 192
    history: int = 1
    with_mean: bool = True
    kept: int = 0
    exponent: float = 0.0
    rescale: bool = False
    spare: int = 0  # rows beyond the population, as in iCEM's later rounds
    state_dim: int = 2


CASES = [
    Case(),
    Case(
        envs=3,
        samples=67,
        elites=9,
        width=25,
        latent_dim=33,
        history=3,
        kept=5,
        exponent=2,
        rescale=True,
        spare=4,
        state_dim=37,
    ),
    Case(envs=2, samples=2, elites=2, horizon=1, width=1, latent_dim=1, with_mean=False, rescale=True),
    Case(samples=4096, elites=600, horizon=2, width=1, latent_dim=3, exponent=1),
    Case(envs=2, samples=5, elites=1, horizon=128, width=3, latent_dim=1000, history=2, kept=1, exponent=2),
]


def population(case, rng):
    envs, plan, rows = case.envs, (case.horizon, case.width), case.envs * (case.samples + case.spare)

    def normal(*shape):
        return rng.standard_normal(shape, np.float32)

    return Population(
        keys=rng.integers(0, 2**64, (envs, 3), np.uint64),
        latents=normal(envs, case.history + 1, case.latent_dim),
        past=normal(envs, case.history - 1, case.width),
        colour=CEM(horizon=case.horizon, noise_exponent=case.exponent).colour(),
        mean=normal(envs, *plan),
        std=abs(normal(envs, *plan)),
        elites=normal(envs, case.elites + 1, *plan),
        elite_costs=normal(envs, case.elites + 1),
        observed=normal(rows, case.history, case.latent_dim),
        actions=normal(rows, case.history - 1 + case.horizon, case.width),
        path=normal(rows, case.horizon, case.latent_dim),
        states=normal(rows, case.horizon, case.state_dim),
        seen_states=normal(envs, case.history + 1, case.state_dim),
        goals=normal(rows, case.horizon, case.latent_dim),
        values=normal(rows, case.horizon),
        present=normal(envs, case.latent_dim),
        goal=normal(envs, case.latent_dim),
        start_values=normal(envs),
        costs=normal(rows),
    )


def modes_of(case, state, bounds, rng):
    """Some environments start out of bounds. A block is five actions, where its width allows."""
    envs, plan, count = case.envs, case.horizon * case.width, 1 + case.state_dim
    dim = case.width // 5 if case.width % 5 == 0 else case.width

    def normal(*shape):
        return rng.standard_normal(shape, np.float32)

    limits = np.concatenate([0.2 + rng.random((1, dim), np.float32), bounds[:, :dim]])
    buffers = (normal(envs, plan), normal(envs, dim), state.mean, normal(envs, count), normal(envs, 1, count))
    draws = normal(len(state.costs), 1, count)
    return Modes(
        normal(count, plan), normal(plan, count) / plan, limits, *buffers, draws, state.actions, state.costs
    )


def terms(case, rng):
    """Every cost kernel, in every mode."""
    action = rng.standard_normal((1, case.width // 5 if case.width % 5 == 0 else case.width), np.float32)
    target = rng.standard_normal((2, case.state_dim), np.float32)
    box = np.float32([[-3], [3]]) * (0.5 + rng.random((2, case.state_dim), np.float32))
    box[0, 0] = -1e30
    every = [
        *(Term("goal_cost", 1.5, mode, action) for mode in (LAST, MEAN, NEAREST)),
        *(Term("target_cost", 2, mode, target) for mode in (LAST, MEAN, NEAREST)),
        *(Term("value_cost", 3, LAST, np.float32([[reach, 0.3, 2]])) for reach in (-9, 0, 9)),
        Term("effort_cost", 0.7, 0, action),
        Term("smooth_cost", -3, 0, action),
        *(Term("keep_out_cost", 4, points, box) for points in (1, 5)),
        Term("keep_in_cost", 4, 0, box / 4),
    ]
    return every if case.samples < 300 else every[:1]  # the host runs large cases slowly


def compare(driver, case, seed=0, overrun=False):
    rng, cuda = np.random.default_rng(seed), Cuda(driver)
    expected = population(case, rng)
    bounds = np.stack([-1 - rng.random(case.width), 1 + rng.random(case.width)]).astype(np.float32)
    bounds[:, 0] = -np.inf, np.inf
    if case.width > 2:  # two discrete dimensions, with three values and with one
        bounds = np.pad(bounds, ((0, 3), (0, 0)), constant_values=np.nan)
        bounds[2:, 1], bounds[2, 2] = (-1, 0.25, 1), 0.5

    def upload(array):
        buffer = cuda.empty(array.shape, array.dtype.type)
        cuda.write(buffer, array)
        return buffer

    def both(step, *arguments, exact=(), expected=expected):
        state = replace(expected, **{x.name: upload(getattr(expected, x.name)) for x in fields(expected)})
        if overrun:
            state = replace(state, costs=cuda.empty((len(state.costs) - 1,)))
        uploaded = [upload(each) if each is bounds else each for each in arguments]
        uploaded = [x._replace(table=upload(x.table)) if isinstance(x, Term) else x for x in uploaded]
        getattr(cuda, step)(state, *uploaded)
        getattr(Host(), step)(expected, *arguments)
        for name in (each.name for each in fields(expected) if not overrun):
            found, right = cuda.read(getattr(state, name)), getattr(expected, name)
            if name in exact:
                assert_array_equal(found, right, f"{step}: {name}")
            assert_allclose(found, right, 1e-4, 1e-4, err_msg=f"{step}: {name}")

    both("spread", exact=("observed", "actions"))
    both("sample", case.samples, 17, case.with_mean, case.kept, case.rescale, bounds)
    modes = modes_of(case, expected, bounds, rng)
    both("project", 1.5, expected=modes)
    both("expand", case.samples, 0.3, expected=modes)
    both("limit", case.samples, expected=modes)
    for term in terms(case, rng):
        expected.costs[:] = rng.standard_normal(len(expected.costs))  # each adds to what is there
        both("cost", case.samples, term)
    for temperature in (0.0, 0.5):
        both("refit", case.samples, case.elites, 0.1, temperature, exact=("elites", "elite_costs"))
    expected.path[::2, 0, 0] = expected.states[::2, 0, 0] = np.nan
    for term in terms(case, rng):
        expected.costs[:] = 0
        both("cost", case.samples, term)
    awkward = np.array([np.nan, -np.nan, np.inf, 0.0, -0.0, 1.5, 1.5, -2.0, np.nan, np.nan], np.float32)
    expected.costs[:] = rng.choice(awkward, len(expected.costs))
    for temperature in (0.0, 0.5):
        both("refit", case.samples, case.elites, 0.0, temperature, exact=("elites", "elite_costs"))


if __name__ == "__main__":
    driver = Driver() if sys.argv[1] == "gpu" else HostDriver(flags=("-fsanitize=address", "-g"))
    for case in CASES:
        compare(driver, case, overrun=sys.argv[1] == "asan-overrun")
    print(f"{len(CASES)} cases agree")
