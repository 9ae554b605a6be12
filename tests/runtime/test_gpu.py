"""Every GPU backend, on a real card."""

from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import wmrt
from tests.models import MANY, images, plain_costs, tiny_bundle, tiny_checkpoint
from tests.runtime import robots
from tests.runtime.lockstep import SOLVERS, assert_same_search
from tests.runtime.test_costs import EVERY, last_distance
from tests.runtime.test_inputs import cameras, observation
from wmrt.cli.plan import SHIPPED
from wmrt.costs import StepsToGoal
from wmrt.runtime.backends import BACKENDS, why_unavailable
from wmrt.runtime.bundle import Bundle
from wmrt.runtime.parity import measure
from wmrt.spec import Architecture

pytestmark = pytest.mark.gpu
RUNNERS = [(name, each) for name, entry in BACKENDS.items() if name != "cpu" for each in entry.precisions]
PUBLISHED = Architecture().model_dump()


@cache
def planner_for(bundle, name, precision):
    if reason := why_unavailable(name, precision):
        pytest.skip(f"{name}: {reason}")
    return wmrt.Planner(bundle, backend=name, precision=precision)


@pytest.fixture(params=RUNNERS, ids="-".join)
def planner(request):
    return planner_for(tiny_bundle(proposal=True), *request.param)


def test_costs_are_the_plain_models(planner):
    rng, (*frames, goal) = np.random.default_rng(0), images(4)
    actions = rng.uniform(-1, 1, (77, 10 + 20, 2))
    actions[:, :10] = actions[0, :10]
    found = planner.costs(frames[2], goal, actions[:, 10:], history=frames[:2], past_actions=actions[0, :10])
    right = plain_costs(tiny_checkpoint(proposal=True), np.stack(frames), goal, actions)
    assert_allclose(found, right, 1e-4 if planner.precision == "fp32" else 1e-2)


def test_each_round_is_the_cpus(planner):
    with planner.executor.backend.active():
        for solver in SOLVERS:
            assert_same_search(
                planner.executor.backend, solver, 1e-4 if planner.precision == "fp32" else 2e-2
            )


@pytest.mark.parametrize("runner", RUNNERS, ids="-".join)
def test_several_inputs_and_every_cost_give_the_cpus_costs(runner):
    bundle, obs, goal = (
        tiny_bundle(proposal=True, readout=True, value=9, **MANY),
        observation(2),
        cameras(observation(seed=1)),
    )
    for cost in (EVERY + StepsToGoal(), EVERY + last_distance):
        plan = planner_for(bundle, *runner).with_solver(SOLVERS[-1]).with_cost(cost).plan(obs, goal)
        right = wmrt.Planner(bundle, backend="cpu", cost=cost).costs(obs, goal, plan.actions[:, None])
        assert_allclose(plan.cost, right[:, 0], 2e-2)


def test_one_graph_serves_every_seed_and_goal_from_any_thread(planner):
    planner, (obs, goal) = planner.with_solver(wmrt.ICEM(iterations=6, proposal=True)), images(2, 3)
    first = planner.plan(obs, goal, 1)
    searches = dict(planner.executor._graphs)
    with ThreadPoolExecutor(3) as pool:
        again, reseeded, swapped = pool.map(planner.plan, (obs, obs, goal), (goal, goal, obs), (1, 2, 1))
    assert planner.executor._graphs == searches
    assert planner.backend == "onnx-cuda" or list(searches.values())[-1].launch
    assert_array_equal(again.actions, first.actions)
    assert not np.allclose(reseeded.actions, first.actions) and not np.allclose(swapped.cost, first.cost)
    cpu = wmrt.Planner(planner.bundle, backend="cpu")
    assert_allclose(cpu.costs(goal, obs, swapped.actions[:, None])[:, 0], swapped.cost, 2e-2)


@pytest.mark.parametrize("runner", RUNNERS, ids="-".join)
def test_a_trained_model_keeps_its_costs_and_elites(runner):
    backend = planner_for(Bundle.load(SHIPPED), *runner).executor.backend
    with backend.active():
        parity = measure(backend)
    assert parity.error < 0.01 and parity.overlap >= 27 / 30


@pytest.mark.parametrize("runner", [each for each in RUNNERS if each[1] == "fp16"], ids="-".join)
def test_the_published_size_at_few_and_many_rows(runner):
    planner, (obs, goal) = planner_for(tiny_bundle(**PUBLISHED), *runner), images(2, size=224)
    actions = np.random.default_rng(0).uniform(-1, 1, (150, 25, 2))
    right = plain_costs(tiny_checkpoint(**PUBLISHED), obs[None], goal, actions)
    for copies in (1, 101):
        assert_allclose(
            planner.costs(obs, goal, np.tile(actions, (copies, 1, 1))), np.tile(right, copies), 1e-2
        )


def test_the_default_is_the_first_backend_that_serves_the_card():
    assert wmrt.Planner(tiny_bundle(proposal=True)).backend == next(
        name for name in BACKENDS if not why_unavailable(name)
    )
    assert wmrt.Planner(tiny_bundle(width=24)).backend not in ("triton", "cpu")


def test_adam_and_the_controller_run_on_the_gpu():
    planner, (obs, goal) = wmrt.Planner(tiny_bundle(proposal=True)), images(2, 2)
    still = planner.costs(obs, goal, np.broadcast_to(planner.spec.actions.mean, (2, 1, 25, 2)))[:, 0]
    assert (planner.with_solver(wmrt.Adam(samples=8)).plan(obs, goal).cost < still).all()
    controller = wmrt.Controller(planner.with_solver(wmrt.ICEM(samples=64, elites=8, iterations=3)), 5)
    controller.reset(goal)
    assert all(abs(controller.act(obs)).max() <= 1 for _ in range(30))


@pytest.mark.parametrize("kind", ["targets", "mixed"])
def test_a_search_of_the_action_prior_is_the_cpus(planner, kind):
    """One round, so that no swapped elite can lead the two apart."""
    own, solver = robots.bundle(kind), wmrt.ICEM(samples=20, iterations=1, elites=4, proposal=True)
    obs, goal = robots.observe([20, -10, 120]), robots.observe([-30, 30, 105])
    found = planner_for(own, planner.backend, "fp32").with_solver(solver).plan(obs, goal)
    assert_allclose(found.actions, wmrt.Planner(own, solver, "cpu").plan(obs, goal).actions, atol=0.02)
