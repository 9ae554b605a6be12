"""A controller holds still at the goal, on a strange observation, and when a plan is late or fails."""

import threading

import numpy as np
import pytest

from tests.models import tiny_bundle, tiny_checkpoint
from tests.runtime.robots import bundle, create_ticking_clock, largest_jump, observe
from wmrt import CEM, Controller, Error, Planner, Writer
from wmrt.calibrate import calibrated
from wmrt.data import open_dataset
from wmrt.data.inputs import vector_of
from wmrt.export import bundle_of

START, FAR = np.array([20.0, -10, 120]), [-30, 30, 120]
STRANGE = {
    "black": {"pixels": np.zeros((16, 16, 3), np.uint8)},
    "another camera": {"pixels": np.random.default_rng(0).integers(0, 256, (16, 16, 3), np.uint8)},
    "NaN": {"place": [np.nan, 0, 120]},
    "other units": {"place": [2000, -1000, 12000]},
}


def controller(kind="targets", sensed=True, cost=None, **options):
    solver = CEM(samples=12, iterations=2, elites=4)
    planner = Planner(bundle(kind, sensed), solver, "cpu", 1, cost=cost)
    return Controller(planner, clock=create_ticking_clock(), **options)


@pytest.mark.parametrize("goal", [observe(START), observe(START)["pixels"], {"place": [20, np.nan, 120]}])
@pytest.mark.parametrize("kind", ["targets", "steps"])
def test_at_its_goal_it_holds_until_it_is_moved_away(kind, goal):
    (own := controller(kind)).reset(goal)
    actions = [own.act(observe(START)) for _ in range(20)]
    assert own.status == "arrived" and np.ptp(actions, axis=0).max() == 0
    np.testing.assert_allclose(actions[0], START if kind == "targets" else 0, atol=0.2)
    own.act(observe(FAR))
    assert own.status == "moving"


@pytest.mark.parametrize("strange", STRANGE)
@pytest.mark.parametrize("kind", ["targets", "steps"])
def test_a_strange_observation_stops_it_at_once_and_a_sound_one_starts_it(kind, strange):
    (own := controller(kind)).reset(observe(FAR))
    *_, last = (own.act(observe(START)) for _ in range(7))
    for _ in range(8):
        assert np.array_equal(
            own.act(observe(START) | STRANGE[strange]), last if kind == "targets" else [0] * 3
        )
        assert (own.status, own.cause) == ("unfamiliar", *STRANGE[strange])
    own.act(observe(START))
    assert (own.status, own.cause) == ("moving", None)


@pytest.mark.parametrize("every", [1, 5])
def test_a_frozen_camera_stops_it_until_the_frame_changes(every):
    (own := controller()).reset(observe(FAR))
    own.act(seen := observe(START))
    for step in range(1, 20):
        moved = START - [min(step, 15), 0, 0]
        own.act(seen | {"place": moved} if step % every == 0 else None)
        if step >= 10:
            assert (own.status, own.cause) == ("unfamiliar", "pixels")
    held = own.act(seen)  # though the reading is back
    assert all(np.array_equal(own.act(seen), held) for _ in range(6)) and own.status == "unfamiliar"
    own.act(observe(moved))
    assert own.status == "moving"


def test_a_camera_that_is_slower_than_the_loop_and_reuses_its_buffer_has_not_frozen():
    (own := controller()).reset(observe(FAR))
    frame = observe(START)["pixels"]
    for step in range(16):
        place = START - [3 * step, 0, 0]
        if step % 5 == 0:
            frame[:] = observe(place)["pixels"]
        own.act({"pixels": frame, "place": place})
        assert own.status != "unfamiliar"


def test_only_the_row_whose_camera_froze_is_held():
    (own := controller()).reset(observe(FAR))
    for step in range(12):
        now = observe(START - [step, 0, 0])
        own.act({"pixels": [now["pixels"], observe(START)["pixels"]], "place": [now["place"]] * 2})
    assert own.status[0] != "unfamiliar" and own.cause == [None, "pixels"]


def test_a_camera_may_repeat_as_it_did_in_the_recordings(tmp_path):
    with Writer(tmp_path / "lifts.h5") as writer:
        for x in range(-30, 30, 5):  # only the third axis moves, which the camera cannot see
            seen = [observe([x, 0, z]) for z in range(100, 140)]
            columns = {name: [each[name] for each in seen] for name in seen[0]}
            writer.add(columns | {"action": np.add(columns["place"], [0, 0, 1])})
    data = open_dataset(tmp_path / "lifts.h5")
    model = tiny_checkpoint(actions=data.action_space(), vectors=(vector_of(data, "place", None),))
    model = calibrated(model, data, action_types="position")
    own = Controller(Planner(bundle_of(model), CEM(samples=4, iterations=1, elites=2), "cpu"))
    own.reset(observe([20, 0, 120]))
    for z in range(100, 140):
        own.act(observe([0, 0, z]))
        assert own.status != "unfamiliar"


def test_with_no_idea_where_it_stands_it_gives_no_target():
    (own := controller(sensed=False)).reset(observe(FAR))
    with pytest.raises(Error, match="where the robot stands is unknown"):
        own.act(STRANGE["black"])
    assert np.array_equal(own.act(STRANGE["black"], executed=START), START)


def test_it_goes_on_from_what_was_executed_and_stop_holds():
    (own := controller()).reset(observe(FAR))
    own.act(observe(START))
    action = own.act(observe([-18, 28, 110]), executed=[-20, 30, 110])
    assert (abs(action - [-20, 30, 110]) <= largest_jump("targets")).all()
    own.stop()
    assert np.array_equal(own.act(None), action) and own.status == "stopped"


class Gate:
    """A cost that waits to be let through, or fails."""

    def __init__(self):
        self.open, self.broken, self.paths = threading.Event(), False, []

    def __call__(self, path, actions, goal):
        assert self.open.wait(20)
        if self.broken:
            raise RuntimeError("the card fell out")
        return ((path[:, -1] - goal) ** 2).sum(-1)


def test_in_the_background_it_never_waits_and_holds_when_a_plan_is_late_or_fails():
    gate = Gate()
    own = controller(cost=gate, background=True, watch=False)  # the observation never changes
    actions = [START]
    statuses = []

    def run(steps, waiting):
        for _ in range(steps):
            actions.append(own.act(observe(START)))
            statuses.append(own.status)
            if waiting:
                own.scheduler.wait_until_idle()
        return np.array(actions[-steps:])

    own.reset(observe(FAR))
    assert abs(run(3, False) - START).max() < 0.2  # the first plan has not come
    gate.open.set()
    assert np.ptp(run(60, True)[:, 0]) > 1 and set(statuses) == {"moving"}
    gate.open.clear()
    assert np.ptp(run(55, False)[-4:], axis=0).max() == 0 and own.status == "late"
    gate.broken = True
    gate.open.set()
    assert np.ptp(run(8, True), axis=0).max() == 0 and (own.status, own.cause) == (
        "failed",
        "the card fell out",
    )
    gate.broken = False
    run(8, True)
    assert own.status == "moving" and (abs(np.diff(actions, axis=0)) <= largest_jump("targets") + 0.01).all()


def test_a_background_plan_starts_from_the_state_that_is_predicted_for_then(monkeypatch):
    own, starts = controller(background=True, history=1), []
    solve = Planner.solve
    monkeypatch.setattr(
        Planner, "solve", lambda self, *x: starts.append(x[0].seen["latents"]) or solve(self, *x)
    )
    own.reset(observe(FAR))
    own.act(observe(START))
    own.scheduler.wait_until_idle()
    own.act(observe(START))
    own.scheduler.wait_until_idle()
    expected = own.planner.predict(observe(START), own.plan.actions[None, :5])
    np.testing.assert_allclose(starts[1][:, 0], expected, atol=1e-4)


def test_a_bundle_that_cannot_hold_has_no_background():
    with pytest.raises(Error, match="how to hold still"):
        Controller(Planner(tiny_bundle(), backend="cpu"), background=True)


def test_a_goal_that_keeps_moving_does_not_stall_the_background():
    own, actions = controller(background=True), []
    own.reset(observe(FAR))
    for step in range(20):
        own.set_goal(observe([-30, 30 - step, 120]))
        actions.append(own.act(observe(START)))
        own.scheduler.wait_until_idle()
    assert own.status == "moving" and np.ptp(actions, axis=0).max() > 0.5


def test_a_picture_goal_is_moved_by_half_of_the_cameras_present_error():
    goals = []

    def spy(path, actions, goal):
        goals.append(goal[0])
        return path[:, -1, 0]

    own, obs, goal = controller(cost=spy, watch=False), observe(START), observe(FAR)["pixels"]
    own.reset(goal)
    own.act(obs)
    whole, sighted, wanted = map(own.planner.encode, (obs, obs["pixels"], goal))
    assert abs(whole - sighted).max() > 0.01
    np.testing.assert_allclose(goals[0], wanted + (whole - sighted) / 2, atol=1e-5)
