"""An action's type is declared, named or beyond doubt. Otherwise it is unknown."""

from dataclasses import replace

import numpy as np
import pytest

from tests.calibrate.recordings import calibrate, integrate, make_curves, simulate_servo, write_dataset
from tests.tasks.gantry import Gantry
from wmrt import Error
from wmrt.calibrate import calibrated
from wmrt.calibrate.action_types import resolve_action_types
from wmrt.model.checkpoint import Checkpoint
from wmrt.train.init import recipe_for, spec_for
from wmrt.train.recipe import Recipe

TARGETS = make_curves(0, 2)
JOINTS = simulate_servo(TARGETS)
OTHER = make_curves(1, 2)


def join(*parts):
    return np.concatenate(parts, -1)


def get_types(dataset, *declaration, **options):
    return " ".join(resolve_action_types(dataset, *declaration, **options).types)


@pytest.fixture(scope="module")
def mobile_arm():
    """Two visible joints, and two base velocities that only a sensor shows."""
    return write_dataset(join(TARGETS, OTHER), JOINTS, state=join(JOINTS, simulate_servo(OTHER)))


@pytest.fixture(scope="module")
def undeclared_model(mobile_arm):
    return calibrate(mobile_arm)


def test_a_measured_velocity_is_not_taken_for_a_position(mobile_arm):
    with pytest.raises(Error, match=r"dimensions 2, 3,.* --action-types position,position,TYPE,TYPE "):
        resolve_action_types(mobile_arm).require_known()


def test_a_model_with_an_unknown_type_cannot_hold_until_it_is_declared(mobile_arm, undeclared_model):
    assert not undeclared_model.spec.motion.can_hold
    declared = calibrated(undeclared_model, mobile_arm, action_types="position,position,velocity,force")
    motion = declared.spec.motion
    assert motion.can_hold
    assert motion.types == ("position", "position", "velocity", "force")
    assert motion.absolute == motion.sensed == (True, True, False, False)


def test_a_target_that_no_input_shows_is_not_taken_for_a_velocity():
    gripper = np.where(OTHER[..., :1] > 0, 0.9, 0)
    dataset = write_dataset(join(TARGETS, OTHER[..., 1:], gripper), JOINTS, state=JOINTS)
    assert get_types(dataset) == "position position unknown unknown"


def test_a_velocity_that_moves_with_a_joint_does_not_take_its_type():
    actions = join(TARGETS, 0.5 * TARGETS[..., :1] + 0.05 * OTHER[..., :1])
    dataset = write_dataset(actions, JOINTS, state=simulate_servo(actions))
    assert resolve_action_types(dataset).types[2] == "unknown"


@pytest.mark.parametrize("measured", ["position", "velocity", "nothing"])
def test_a_speed_that_was_never_zero_is_not_taken_for_a_position(measured):
    speeds = join(make_curves(2, 1, 0.2, 0.5), OTHER[..., :1])
    positions = integrate(speeds)
    sensors = {"position": {"state": positions}, "velocity": {"state": simulate_servo(speeds)}, "nothing": {}}
    forward, sideways = resolve_action_types(write_dataset(speeds, positions, **sensors[measured])).types
    assert forward == "relative" or (forward == "unknown" and measured != "position")
    assert sideways == "relative"


def test_recordings_that_fit_both_types_settle_neither():
    positions = TARGETS[:, :1] * 0.95 ** np.arange(60)[:, None]  # a controller that homes at 0
    assert get_types(write_dataset(-0.05 * positions, positions, state=positions)) == "unknown unknown"
    assert get_types(write_dataset(TARGETS, state=JOINTS)) == "unknown unknown"


@pytest.mark.parametrize("gain", [0.05, 0.5])
def test_random_targets_of_a_slow_servo_are_not_taken_for_deltas(gain):
    targets = np.random.default_rng(0).uniform(-1, 1, TARGETS.shape)
    joints = simulate_servo(targets, gain)
    assert "relative" not in get_types(write_dataset(targets, joints, state=joints))


@pytest.mark.parametrize(
    ("action_names", "state_names", "expected"),
    [
        ("elbow.pos x.vel", "a b", "position velocity"),
        ("delta_pos_x wristTorque", "a b", "delta force"),
        ("base_vx ee_dyaw", "a b", "velocity delta"),
        ("kLeftElbow kLeftWrist", "kLeftElbow kLeftWrist", "position position"),
        ("elbow base", "elbow.pos base.vel", "position velocity"),
        ("elbow left_wheel", "elbow left_wheel", "position unknown"),
        ("elbow wrist", "wrist elbow", "unknown unknown"),
        ("delta_velocity posture", "a b", "unknown unknown"),
    ],
)
def test_names_give_the_types(action_names, state_names, expected):
    dataset = write_dataset(
        TARGETS[:4], names={"action": action_names, "state": state_names}, state=JOINTS[:4]
    )
    assert get_types(dataset) == expected


def test_a_velocity_with_a_sensor_of_its_name_is_not_a_position():
    def get_named_types(names, actions, **sensors):
        columns = {"action": names, "state": names}
        return get_types(write_dataset(actions, names=columns, state=simulate_servo(actions), **sensors))

    assert get_named_types("a gripper", OTHER.clip(0)) == "unknown position"
    assert get_named_types("a b", OTHER, odometry=integrate(OTHER)) == "unknown unknown"
    assert get_named_types("a b", OTHER, visible=integrate(OTHER)) == "relative relative"


def test_a_delta_that_is_named_after_its_coordinate_is_not_a_position():
    names = {"action": "x y.pos", "state": "x y.pos"}
    assert get_types(write_dataset(OTHER, names=names, state=integrate(OTHER))) == "relative unknown"


def test_declarations_come_before_the_task_and_the_task_before_the_names(monkeypatch):
    dataset = write_dataset(TARGETS[:1], names={"action": "a.pos b.pos"}, state=JOINTS[:1])
    assert get_types(dataset, task="reacher") == "force force"
    assert get_types(dataset, " Delta", task="reacher") == "delta delta"
    assert get_types(dataset, None, [1], task="reacher") == "relative position"
    monkeypatch.setattr("wmrt.calibrate.action_types.get_task", lambda name: Gantry())
    assert get_types(dataset, task="gantry") == "relative relative"
    monkeypatch.setattr(Gantry, "absolute_actions", True)
    assert get_types(dataset, task="gantry") == "position position"


@pytest.mark.parametrize(
    ("declaration", "message"),
    [
        (["position,velocity"], "each of the 4 action dimensions; got 2"),
        (["velocty"], "Did you mean 'velocity'"),
        ([None, [4]], "from 0 to 3"),
        (["position", [0]], "Give only one of the two"),
    ],
)
def test_a_bad_declaration_is_refused(mobile_arm, declaration, message):
    with pytest.raises(Error, match=message):
        resolve_action_types(mobile_arm, *declaration)


def test_a_recipe_takes_the_command_lines_form():
    assert Recipe().changed({"data.action_types": "Position, force"}).data.action_types == (
        "position",
        "force",
    )
    with pytest.raises(Error, match=r"data\.action_types.*'position', 'velocity', 'delta' or 'force'"):
        Recipe().changed({"data.action_types": ["speed"]})


def test_fine_tuning_keeps_the_types_unless_others_are_given(undeclared_model):
    def get_declaration(checkpoint, **given):
        data = recipe_for(checkpoint, {"method": "lewm", **given}, None).data
        return data.action_types, data.targets

    spec = undeclared_model.spec
    motion = spec.motion.model_copy(update={"types": ("position",) * 3 + ("force",), "can_hold": True})
    declared = replace(undeclared_model, spec=spec.model_copy(update={"motion": motion}))
    assert get_declaration(declared) == (motion.types, None)
    assert get_declaration(declared, **{"data.targets": []}) == (None, None)

    motion = spec.motion.model_copy(update={"types": (), "can_hold": True})
    format_3 = Checkpoint(spec.model_copy(update={"motion": motion}), undeclared_model.model)
    assert get_declaration(format_3) == (None, None)  # its types were guessed
    assert get_declaration(replace(format_3, training={"recipe": {"data": {"targets": [3]}}})) == (None, (3,))


def test_a_model_keeps_its_dimension_names_and_refuses_another_order():
    def write_named(names):
        return write_dataset(TARGETS[:3], names={"action": names, "state": names}, state=JOINTS[:3])

    spec = calibrate(write_named("pan.pos tilt.pos")).spec
    assert spec.action_names == spec.sensor_names["state"] == ("pan.pos", "tilt.pos")
    unnamed = write_dataset(TARGETS[:3], state=JOINTS[:3])
    assert spec_for(spec, spec, unnamed, Recipe()).action_names == spec.action_names
    with pytest.raises(Error, match=r"Reorder that column as: pan\.pos, tilt\.pos"):
        spec_for(spec, spec, write_named("tilt pan"), Recipe())
