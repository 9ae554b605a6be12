"""A position target starts from its own sensor, or from none."""

import numpy as np
import pytest

from tests.calibrate.recordings import calibrate, make_curves, simulate_servo, write_dataset

COMMON = make_curves(0, 1, -60, 60)
TWINS = COMMON + make_curves(1, 2)
# The faster servo correlates best with both targets.
TWIN_JOINTS = simulate_servo(TWINS, np.array([0.7, 0.2]))


def get_first_targets(checkpoint, readings):
    """Return the targets that hold a robot at `readings`, with NaN where no sensor gives one."""
    spec = checkpoint.spec
    joints = spec.vectors[0].normalise(np.array(readings))[checkpoint.arrays["prior.follows"]]
    gains, offsets = checkpoint.arrays["prior.scale"]
    return np.where(spec.motion.sensed, spec.actions.denormalise(gains * joints + offsets), np.nan)


@pytest.mark.parametrize("order", [[0, 1], [1, 0]])
def test_joints_that_moved_together_are_not_swapped(order):
    checkpoint = calibrate(write_dataset(TWINS, state=TWIN_JOINTS[..., order]), "position")
    np.testing.assert_allclose(
        get_first_targets(checkpoint, np.array([-15, 15])[order]), [-15, 15], atol=1e-3
    )


def test_a_target_without_a_sensor_does_not_borrow_another_joints():
    checkpoint = calibrate(write_dataset(TWINS, state=TWIN_JOINTS[..., 1:]), "position")
    np.testing.assert_allclose(get_first_targets(checkpoint, [15]), [np.nan, 15], atol=1e-3)
    assert checkpoint.spec.motion.max_tracking_error[0] > 1  # of the estimate from the latent


def test_joints_that_statistics_cannot_tell_apart_are_matched_only_by_name():
    targets = COMMON.repeat(2, -1)
    joints = simulate_servo(targets, np.array([0.7, 0.2]))
    assert calibrate(write_dataset(targets, state=joints), "position").spec.motion.sensed == (False, False)
    state = np.concatenate([np.gradient(joints, axis=1), joints], -1)
    names = {"action": "left.pos right.pos", "state": "right.vel left.vel right.pos left.pos"}
    checkpoint = calibrate(write_dataset(targets, names=names, state=state))
    np.testing.assert_allclose(get_first_targets(checkpoint, [0, 0, 15, -15]), [-15, 15], atol=1e-3)


def test_sag_and_friction_do_not_move_the_first_target_from_the_measured_joint():
    rng = np.random.default_rng(0)
    joints = rng.uniform(-0.9, -0.6, (16, 1, 1)) + 0.002 * make_curves(2, 1)
    targets = 1.16 * joints + 0.14 + rng.normal(0, 0.015, (16, 1, 1))
    dataset = write_dataset(targets, names={"action": "shoulder", "state": "shoulder"}, state=joints)
    checkpoint = calibrate(dataset)
    np.testing.assert_allclose(get_first_targets(checkpoint, [-0.6]), [-0.6], atol=1e-5)
    largest_error = abs(targets - joints)[:, :-1].max()
    assert checkpoint.spec.motion.max_tracking_error == pytest.approx([largest_error], rel=1e-4)


def test_a_sensor_in_other_units_is_converted():
    targets = make_curves(3, 2, -60, 60)
    joints = simulate_servo(targets, 0.8) * [-np.pi / 180, 1] + [0, 20]
    checkpoint = calibrate(write_dataset(targets, state=joints), "position")
    np.testing.assert_allclose(get_first_targets(checkpoint, [-np.pi / 6, 50]), [30, 30], atol=0.5)
