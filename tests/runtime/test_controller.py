import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.models import MANY, images, tiny_bundle
from wmrt import CEM, ICEM, Adam, Controller, Error, Planner
from wmrt.runtime import executor
from wmrt.runtime.control.schedule import Schedule

SOLVERS = {
    "cem": CEM(samples=8, iterations=2, elites=2),
    "icem": ICEM(samples=16, iterations=2, elites=6),
    "proposal": CEM(samples=8, iterations=1, elites=2, proposal=True),
    "the proposal alone": CEM(iterations=0, proposal=True),
    "adam": Adam(samples=2, iterations=1),
}
GOAL = images(seed=1)


def planner(solver="icem"):
    return Planner(tiny_bundle(proposal=True), SOLVERS[solver], "cpu", threads=1)


def drive(controller, frames, goal=GOAL, **counters):
    controller.reset(goal, **counters)
    return np.array([controller.act(frame) for frame in frames])


@given(st.integers(1, 8), st.integers(1, 6), st.data())
def test_plans_shrink_to_a_deadline_that_stays_put(horizon, frameskip, data):
    span = horizon * frameskip
    every = data.draw(st.integers(1, span))
    schedule, step = Schedule(horizon, frameskip, every), 0
    for deadline in (span, 2 * span, 3 * span):
        assert schedule.at(step) == (horizon, every, False)
        step += every
        while step < deadline:
            leg = schedule.at(step)
            assert deadline <= step + leg.horizon * frameskip < deadline + frameskip
            assert leg.continues and 1 <= leg.steps <= every
            step += leg.steps
        assert step == deadline


def test_by_default_each_plan_is_executed_whole_and_the_next_sees_the_window():
    own, frames = planner(), images(30)
    taken = drive(Controller(own), frames, seed=3)
    second = own.plan(frames[25], GOAL, 3, replan=1, history=frames[[15, 20]], past_actions=taken[15:25])
    assert np.array_equal(taken[:25], own.plan(frames[0], GOAL, 3).actions)
    assert np.array_equal(taken[25:], second.actions[:5])


def test_a_replan_within_a_block_gets_the_history_and_what_is_left_of_the_last_plan():
    own, frames = planner(), images(14)
    taken = drive(Controller(own, replan_every=7), frames)
    shorter = own.with_solver(ICEM(samples=16, iterations=2, elites=6, horizon=4))
    seen = {"replan": 1, "history": frames[[2]], "past_actions": taken[2:7]}
    warm = shorter.plan(frames[7], GOAL, **seen, warm_start=own.plan(frames[0], GOAL).elites[:, 7:])
    assert np.array_equal(taken[7:], warm.actions[:7])
    assert not np.array_equal(taken[7:], shorter.plan(frames[7], GOAL, **seen).actions[:7])


@pytest.mark.parametrize("solver", SOLVERS)
def test_a_batch_acts_as_its_rows_do_alone_and_a_reset_forgets_all(solver):
    controller, frames, goals = Controller(planner(solver), replan_every=10), images(27, 2), images(2, seed=2)
    together = drive(controller, frames, goals, seed=[4, 5])
    assert together.shape == (27, 2, 2) and abs(together).max() <= 1
    for row in range(2):
        alone = drive(controller, frames[:, row], goals[row], seed=4 + row)
        np.testing.assert_allclose(together[:, row], alone, atol=1e-5 * (solver == "adam"))


def test_the_caller_may_reuse_its_buffers():
    controller, frames = Controller(planner(), replan_every=5), images(12)
    expected, buffer = drive(controller, frames), GOAL.copy()
    controller.reset(buffer)
    for frame, action in zip(frames, expected, strict=True):
        buffer[:] = frame
        given = controller.act(buffer)
        assert np.array_equal(given, action)
        given[:] = 0


@pytest.mark.parametrize("every", [None, 1, 5, 7])
def test_after_prepare_no_step_builds_anything(every, monkeypatch):
    controller = Controller(planner(), every)
    controller.prepare(envs=2)
    monkeypatch.setattr(executor, "Search", lambda *_: pytest.fail("a search was built in the loop"))
    assert drive(controller, images(55, 2)).shape == (55, 2, 2)


def test_a_refused_observation_leaves_the_episode_as_it_was():
    controller, frames = Controller(planner(), replan_every=5), images(7)
    expected = drive(controller, frames)
    drive(controller, frames[:5])
    for wrong, cause in ((images(2), "number of environments"), (frames[5] / 255, "uint8")):
        with pytest.raises(Error, match=cause):
            controller.act(wrong)
    assert np.array_equal([controller.act(frame) for frame in frames[5:]], expected[5:])


def test_bad_use_is_refused():
    own = planner()
    with pytest.raises(Error, match=r"reset\(goal\)"):
        Controller(own).act(GOAL)
    for every in (0, 26, 2.5, "5"):
        with pytest.raises(Error, match="every 1 to 25"):
            Controller(own, replan_every=every)
    for history in (0, 4, 1.5):
        with pytest.raises(Error, match="window, 3"):
            Controller(own, history=history)


def test_rows_reset_stop_and_go_on_separately():
    frames, goals = images(30, 3), images(3, seed=2)
    controller, taken = Controller(planner(), replan_every=5), []
    controller.reset(goals, seed=[4, 5, 6], simulated=True)
    for step, frame in enumerate(frames):
        if step == 7:
            controller.reset(GOAL, seed=9, rows=1, simulated=True)
            controller.stop([False, False, True])
        taken.append(controller.act(frame))
    taken, alone = np.array(taken), Controller(planner(), replan_every=5)
    assert np.array_equal(taken[:, 0], drive(alone, frames[:, 0], goals[0], seed=4))
    assert np.array_equal(taken[7:, 1], drive(alone, frames[7:, 1], seed=9))
    assert controller.status.tolist() == ["moving", "moving", "stopped"]
    with pytest.raises(Error, match="some of the 3 rows"):
        controller.reset(GOAL, rows=3)


def test_the_history_holds_what_was_executed_and_outlives_the_goal():
    own, frames, other = planner("cem"), images(8), images(seed=5)
    controller, executed = Controller(own, history=2), np.linspace(-1, 1, 14).reshape(7, 2)
    controller.reset(GOAL)
    for step in range(7):
        controller.act(frames[step], executed[step - 1] if step else None)
    controller.set_goal(other)
    controller.act(frames[7], executed=executed[6])
    expected = own.plan(frames[7], other, replan=1, history=frames[[2]], past_actions=executed[2:])
    assert np.array_equal(controller.plan.actions, expected.actions)


def test_a_replan_encodes_each_camera_once(monkeypatch):
    own, encoded = Planner(tiny_bundle(**MANY), SOLVERS["cem"], "cpu", 1), []
    run, obs = own.executor.backend.run, {"front": GOAL, "wrist": GOAL, "joints": np.zeros(3)}

    def counting(network, *arrays):
        encoded.extend([arrays[0].shape[:2]] if network.kind == "encoder" else [])
        return run(network, *arrays)

    controller = Controller(own, replan_every=5)
    controller.reset(obs)
    monkeypatch.setattr(own.executor.backend, "run", counting)
    for _ in range(40):
        controller.act(obs if controller.needs_observation() else None)
    assert encoded == [(1, 2)] * 8
    assert not any(key[2].encodes for key in own.executor._graphs)  # nor does any search
