"""The input monitor refuses implausible goals, and reports transformed images and frozen inputs."""

from functools import cache

import numpy as np
import pytest

from tests.calibrate.recordings import (
    calibrate,
    integrate,
    make_curves,
    render,
    simulate_servo,
    write_dataset,
)
from tests.models import READOUT
from wmrt import Error
from wmrt.runtime import goals
from wmrt.runtime.control.monitor import InputMonitor

TARGETS = make_curves(0, 2)
JOINTS = simulate_servo(TARGETS)
START = np.array([-0.3, 0.2])
IMAGE_TRANSFORMS = {
    r"BGR instead of RGB\)$": lambda frame: frame[..., ::-1],
    "^the image is upside down": lambda frame: frame[::-1, ::-1],
    "^the image is flipped vertically": lambda frame: frame[::-1],
    "^the image is flipped horizontally": lambda frame: frame[:, ::-1],
    "^the image is rotated by 90° anticlockwise": np.rot90,
    "BGR.*upside down": lambda frame: frame[::-1, ::-1, ::-1],
}


@cache
def get_checkpoint(robot):
    if robot == "arm":
        return calibrate(write_dataset(TARGETS, JOINTS, state=JOINTS), "position")
    if robot == "arm with no camera":
        return calibrate(write_dataset(TARGETS, state=JOINTS), "position")
    if robot == "camera-only arm":
        return calibrate(write_dataset(TARGETS, JOINTS), "position", sensors=())
    if robot == "camera-only base":
        return calibrate(write_dataset(TARGETS, integrate(TARGETS)), "velocity", sensors=())
    assert robot == "base with a bumper"
    velocities = TARGETS.copy()
    velocities[0, 20:50] = [0.5, 0]
    positions = integrate(velocities)
    positions[0, 20:50] = positions[0, 20]  # it pushes against a wall for 30 steps
    bumper = np.zeros_like(positions[..., :1])
    bumper[0, 20:50] = 1
    return calibrate(write_dataset(velocities, positions, state=bumper), "velocity")


class Rig:
    """A monitor, and the observations of a robot whose inputs can be replaced."""

    def __init__(self, robot="arm", is_format_3=False):
        checkpoint = get_checkpoint(robot)
        self.spec = checkpoint.spec
        if is_format_3:
            motion = self.spec.motion.model_copy(update={"types": (), "max_tracking_error": ()})
            familiar = self.spec.familiar.model_copy(update={"transform_margins": (), "stall_steps": ()})
            self.spec = self.spec.model_copy(update={"motion": motion, "familiar": familiar})
        self.monitor = InputMonitor(self.spec, checkpoint.arrays)
        self.step_index = 0

    def make_inputs(self, position, frame=None, state=None):
        inputs = {}
        if self.spec.cameras:
            inputs["frames"] = render(position) if frame is None else frame
        if self.spec.vectors:
            inputs["vectors"] = self.spec.vectors[0].normalise(position if state is None else state)
        return inputs

    def check(self, inputs, command, is_holding=False):
        self.step_index += 1
        return self.monitor.check_observation(inputs, np.array(command), self.step_index, is_holding)

    def find_anomaly(self, get_inputs, command, step_count=150, is_holding=False):
        """Return the first step that has an anomaly, and that anomaly."""
        for step in range(step_count):
            anomaly = self.check(get_inputs(step), command(step), is_holding)
            if anomaly:
                return step, anomaly
        return None, None


def sway(step):
    return START + 0.3 * np.sin(step / 10)


@pytest.mark.parametrize("is_format_3", [False, True])
@pytest.mark.parametrize("robot", ["arm", "camera-only arm"])
def test_new_episodes_and_their_goals_are_familiar(robot, is_format_3):
    rig = Rig(robot, is_format_3)
    targets = make_curves(5, 2)[:4]
    for episode_targets, joints in zip(targets, simulate_servo(targets), strict=True):
        for command, position in zip(episode_targets, joints[1:], strict=False):
            inputs = rig.make_inputs(position, frame=(0.92 * render(position)).astype(np.uint8))
            assert rig.check(inputs, command) is None
            rig.monitor.check_goal(inputs)


@pytest.mark.parametrize("cause", IMAGE_TRANSFORMS)
def test_a_transformed_image_is_reported_with_its_cause(cause):
    rig = Rig()
    inputs = rig.make_inputs(START, frame=IMAGE_TRANSFORMS[cause](render(START)))
    anomaly = rig.check(inputs, START)
    assert anomaly.format_cause() == f"pixels: {anomaly.likely_cause}"
    with pytest.raises(Error, match=cause.replace("^", "cause is that ").replace("$", r"\.")):
        rig.monitor.check_goal(inputs)


def test_a_format_3_bundle_names_swapped_channels():
    rig = Rig(is_format_3=True)
    assert "BGR" in rig.check(rig.make_inputs(START, frame=render(START)[..., ::-1]), START).likely_cause


def test_a_black_frame_has_no_transform_as_its_cause():
    rig = Rig()
    assert rig.check(rig.make_inputs(START, frame=0 * render(START)), START).format_cause() == "pixels"


def test_implausible_goals_are_refused():
    rig = Rig()
    camera_only = rig.make_inputs(START, state=[99, 99]) | {"sensed": np.zeros(1)}
    rig.monitor.check_goal(camera_only)
    with pytest.raises(Error, match=r"goal\['pixels'\] is unlike the recordings"):
        rig.monitor.check_goal(camera_only | {"frames": np.zeros((16, 16, 3), np.uint8)})
    with pytest.raises(Error, match=r"goal\['state'\] is -17.19 in dimension 0, .*other units"):
        rig.monitor.check_goal(rig.make_inputs(START, state=np.degrees(START)))


def test_a_state_goal_is_checked_in_the_dimensions_that_it_gives():
    rig = Rig()
    normalise = rig.spec.vectors[0].normalise
    rig.monitor.check_goal(goals.StateGoal(goals.SENSORS, normalise([np.nan, 0.5])))
    with pytest.raises(Error, match="is 28 in dimension 1"):
        rig.monitor.check_goal(goals.StateGoal(goals.SENSORS, normalise([np.nan, 28])))


@pytest.mark.parametrize(("bounds", "refused"), [({}, 1000), ({"low": (-1, -1), "high": (1, 1)}, 90)])
def test_a_readout_goal_is_checked(bounds, refused):
    checkpoint = get_checkpoint("camera-only arm")
    spec = checkpoint.spec.model_copy(update={"readout": READOUT.model_copy(update=bounds)})
    monitor = InputMonitor(spec, checkpoint.arrays)
    monitor.check_goal(goals.StateGoal(goals.READOUT, READOUT.normalise([np.nan, 60])))
    with pytest.raises(Error, match=rf"goal\['place'\] is {refused} in dimension 1"):
        monitor.check_goal(goals.StateGoal(goals.READOUT, READOUT.normalise([100, refused])))


@pytest.mark.parametrize(("is_format_3", "limit"), [(False, 20), (True, 100)])
@pytest.mark.parametrize(
    ("robot", "frozen", "name"),
    [
        ("arm", "state", "state"),
        ("arm with no camera", "state", "state"),
        ("camera-only arm", "frame", "pixels"),
        ("camera-only base", "frame", "pixels"),
    ],
)
def test_a_frozen_input_is_reported_until_it_changes(robot, frozen, name, is_format_3, limit):
    rig = Rig(robot, is_format_3)
    replacement = {frozen: START if frozen == "state" else render(START)}
    step, anomaly = rig.find_anomaly(
        lambda step: rig.make_inputs(sway(step), **replacement), lambda step: START + min(step, 2) * 0.4
    )
    assert anomaly.input_name == name
    assert limit <= step <= limit + 10
    rig.monitor.clear_stalls()
    assert rig.check(rig.make_inputs(START + 0.1, **replacement), START, is_holding=True).input_name == name
    assert rig.check(rig.make_inputs(START - 0.1), START, is_holding=True) is None


def test_one_frozen_joint_is_reported():
    rig = Rig()
    step, anomaly = rig.find_anomaly(
        lambda step: rig.make_inputs(sway(step), state=[sway(step)[0], 0.2]), sway
    )
    assert step < 60
    assert (anomaly.input_name, anomaly.reason.endswith("dimension 1")) == ("state", True)


def test_a_camera_that_freezes_while_the_joints_move_is_reported_within_a_few_steps():
    rig = Rig()
    step, anomaly = rig.find_anomaly(lambda step: rig.make_inputs(sway(step), frame=render(START)), sway)
    assert (step, anomaly.input_name) == (5, "pixels")


@pytest.mark.parametrize("robot", ["arm", "camera-only base"])
def test_a_blocked_robot_with_noisy_inputs_is_reported_and_may_try_again(robot):
    rig = Rig(robot)
    rng = np.random.default_rng(0)

    def get_inputs(step):
        frame = render(START) + rng.integers(0, 3, (16, 16, 3), np.uint8)
        return rig.make_inputs(START + rng.normal(0, 5e-4, 2), frame=frame)

    assert rig.find_anomaly(get_inputs, lambda step: [0.5, 0.5])[0] < 30
    assert rig.check(get_inputs(0), [0.5, 0.5], is_holding=True)
    rig.monitor.clear_stalls()
    assert rig.check(get_inputs(0), [-0.5, -0.5]) is None


def test_a_hold_or_a_command_to_stay_may_have_no_effect_for_any_time():
    rig = Rig()
    inputs = rig.make_inputs(START)
    assert rig.find_anomaly(lambda step: inputs, lambda step: START + 0.3, is_holding=True) == (None, None)
    assert rig.find_anomaly(lambda step: inputs, lambda step: START) == (None, None)


def test_what_had_no_effect_in_the_recordings_is_allowed():
    rig = Rig("base with a bumper")
    assert rig.find_anomaly(lambda step: rig.make_inputs(sway(step), state=[0]), sway) == (None, None)
    step, _ = rig.find_anomaly(lambda step: rig.make_inputs(START, state=[1]), lambda step: [0.5, 0])
    assert 45 < step < 70  # twice the recorded push against a wall
