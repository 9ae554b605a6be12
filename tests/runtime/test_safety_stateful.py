"""In any order of calls and faults, no command breaks a limit, and nothing moves after a stop."""

import numpy as np
import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)

from tests.runtime.mobile_robot import (
    BLOCKED_GRIPPER,
    FPS,
    MEASURED,
    POSITIONS,
    RELATIVE,
    MobileRobot,
    create_controller,
    get_recorded_limits,
)
from wmrt import Error

MAX_CHANGE, MAX_TRACKING_ERROR, LOW, HIGH = get_recorded_limits()
TOLERANCE = 1e-4 * (HIGH - LOW)
POSES = st.tuples(st.integers(-44, 44), st.integers(-44, 44), st.sampled_from([0.1, 0.4, BLOCKED_GRIPPER]))
CALLS = st.sampled_from(["act", "predict_action_chunk"])
BAD_INPUTS = {
    "black frame": {"pixels": np.zeros((16, 16, 3), np.uint8)},
    "NaN": {"state": [np.nan, 0, 0.5]},
    "other units": {"state": [2000, -1500, 30]},
}


class ControlLoop(RuleBasedStateMachine):
    """The oracle knows only the recordings' limits, the robot's joints and the calls that were made."""

    def __init__(self, background):
        super().__init__()
        self.controller = create_controller(background=background)
        self.cost = self.controller.test_cost
        self.is_stopped = False

    @initialize(pose=POSES, goal=POSES, speed=st.sampled_from([0.0, 0.3, 0.45]))
    def start(self, pose, goal, speed):
        self.robot = MobileRobot(pose, BLOCKED_GRIPPER)
        self.last_command = np.float32([*pose, 0.9, speed, 0.3 * speed, -5 * speed])
        self.controller.reset(MobileRobot(goal).get_observation())
        self.controller.remember(self.robot.get_observation(), self.last_command)
        self.run_call("act")

    def teardown(self):
        self.cost.is_released.set()
        if self.controller.background:
            self.controller.scheduler.wait_until_idle()

    @rule(call=st.sampled_from(["reset", "set_goal"]), goal=POSES, direction=st.sampled_from([-1, 1]))
    def change_goal(self, call, goal, direction):
        getattr(self.controller, call)(MobileRobot(goal).get_observation())
        self.cost.direction = direction
        self.is_stopped = False

    @rule(call=st.sampled_from(["reset", "set_goal"]), fault=st.sampled_from(["black frame", "other units"]))
    def give_bad_goal(self, call, fault):
        with pytest.raises(Error):
            getattr(self.controller, call)(self.robot.get_observation() | BAD_INPUTS[fault])

    @rule()
    def stop(self):
        self.controller.stop()
        self.is_stopped = True

    @rule(call=CALLS)
    def stop_during_planning(self, call):
        if self.controller.background:  # there any stop comes while a plan is pending
            self.run_call(call)
            self.stop()
        else:
            self.cost.callbacks.append(self.stop)
            self.run_call(call)
            self.cost.callbacks.clear()

    @rule(call=CALLS, count=st.integers(1, 8))
    def run(self, call, count):
        for _ in range(count):
            self.run_call(call)

    @rule(call=CALLS, fault=st.sampled_from(sorted(BAD_INPUTS)), count=st.integers(1, 3))
    def run_with_bad_observations(self, call, fault, count):
        for _ in range(count):
            previous = self.last_command
            commands = self.run_call(call, BAD_INPUTS[fault])
            assert self.controller.status == ("stopped" if self.is_stopped else "unfamiliar")
            assert (abs(commands[:, RELATIVE]) <= abs(previous[RELATIVE])).all()

    @rule(call=CALLS)
    def give_malformed_observation(self, call):
        with pytest.raises(Error):
            getattr(self.controller, call)({"state": self.robot.joints})

    @precondition(lambda self: self.controller.background)
    @rule(call=CALLS, count=st.integers(1, 12))
    def delay_plans(self, call, count):
        """No plan finishes until `release_plans`, whatever other rules run first."""
        self.cost.is_released.clear()
        self.run(call, count)

    @precondition(lambda self: not self.cost.is_released.is_set())
    @rule()
    def release_plans(self):
        self.cost.is_released.set()
        self.controller.scheduler.wait_until_idle()

    @rule(call=CALLS)
    def run_with_failing_plans(self, call):
        self.cost.error = Error("The plan failed.")
        try:
            self.run_call(call)
        except Error as error:
            assert error is self.cost.error and not self.controller.background
        self.cost.error = None

    @rule(pose=POSES, fraction=st.sampled_from([0.05, 0.2, 1.0]), call=CALLS)
    def move_by_hand(self, pose, fraction, call):
        self.robot.joints += fraction * (pose - self.robot.joints)
        self.run_call(call)

    @rule(count=st.integers(2, 10))
    def block_robot(self, count):
        joints = self.robot.joints.copy()
        for _ in range(count):
            self.run_call("act")
            self.robot.joints = joints.copy()

    def run_call(self, call, overrides=None):
        observation = self.robot.get_observation() | (overrides or {})
        commands = np.atleast_2d(getattr(self.controller, call)(observation))
        assert len(commands) == (1 if call == "act" else 5) and commands.dtype == np.float32
        has_reading = "state" not in (overrides or {})
        for index, command in enumerate(commands):
            self.check_command(command, has_reading and index == 0)
            self.robot.apply_command(command)
            self.last_command = command
        self.controller.test_clock.seconds += len(commands) / FPS
        if self.controller.background and self.cost.is_released.is_set():
            self.controller.scheduler.wait_until_idle()
        assert (self.controller.status == "stopped") == self.is_stopped
        return commands

    def check_command(self, command, is_measured):
        previous = self.last_command
        joints = self.robot.joints
        # A target may leave the step limit only towards a joint that is beyond the tracking error.
        max_change = np.zeros(len(command)) if self.is_stopped else MAX_CHANGE
        low = previous - max_change
        high = previous + max_change
        if is_measured:
            assert (abs(command[MEASURED] - joints) <= MAX_TRACKING_ERROR + TOLERANCE[MEASURED]).all()
            slack = 0.99 * max_change[MEASURED]
            is_remote = abs(previous[MEASURED] - joints) > MAX_TRACKING_ERROR + slack
            low[MEASURED] = np.where(
                is_remote, np.minimum(low[MEASURED], joints - max_change[MEASURED]), low[MEASURED]
            )
            high[MEASURED] = np.where(
                is_remote, np.maximum(high[MEASURED], joints + max_change[MEASURED]), high[MEASURED]
            )
        if self.is_stopped:
            low[RELATIVE] = 0
            high[RELATIVE] = 0
        assert (low - TOLERANCE <= command).all() and (command <= high + TOLERANCE).all()
        assert (np.minimum(LOW, 0) - TOLERANCE <= command)[RELATIVE].all()
        assert (command >= LOW - TOLERANCE)[POSITIONS].all() and (command <= HIGH + TOLERANCE).all()


@pytest.mark.parametrize("background", [False, True], ids=["foreground", "background"])
def test_no_order_of_events_breaks_a_limit_or_a_stop(background):
    run_state_machine_as_test(
        lambda: ControlLoop(background),
        settings=settings(max_examples=20, stateful_step_count=30, phases=[Phase.generate]),
    )
