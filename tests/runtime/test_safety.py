"""What the safety filter does on a stop, a hold, a reset, a displaced robot and a loop that runs too fast."""

import signal
import threading

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.models import images, tiny_bundle
from tests.runtime import robots
from tests.runtime.mobile_robot import (
    ARM,
    BLOCKED_GRIPPER,
    FORWARD,
    FPS,
    GRIPPER,
    LIFT,
    MEASURED,
    POSITIONS,
    RELATIVE,
    WRIST,
    MobileRobot,
    change_motion,
    convert_to_format_3,
    create_controller,
    get_bundle,
    get_recorded_limits,
    run_steps,
)
from wmrt import CEM, Controller, Error, Planner, Status
from wmrt.runtime.bundle import Verdict
from wmrt.runtime.control.limits import ActionLimits
from wmrt.spec import ActionSpace

START = [-30.0, -20.0, 0.3]
HOME = [40.0, 35.0, 0.3]
TARGET = np.float32([*START, 0.9, 0.45, 0.15, -2.5])
GOAL = MobileRobot([30, -35, 0.9]).get_observation()
BLACK_FRAME = {"pixels": np.zeros((16, 16, 3), np.uint8)}
MAX_CHANGE, MAX_TRACKING_ERROR, _, _ = get_recorded_limits()
MODES = pytest.mark.parametrize("background", [False, True], ids=["foreground", "background"])


def start_moving(controller, step_count=6):
    """Drive a robot for 1 + `step_count` steps from TARGET, and return it with its last command."""
    robot = MobileRobot(START)
    controller.reset(GOAL)
    robot.apply_command(controller.act(robot.get_observation(), executed=TARGET))
    if controller.background:
        controller.scheduler.wait_until_idle()
    return robot, run_steps(controller, robot, step_count)[-1]


def assert_within_step_limit(commands):
    assert (abs(np.diff(commands, axis=0)) <= MAX_CHANGE + 1e-6).all()


@MODES
def test_stop_repeats_each_position_and_zeroes_all_else_even_outside_the_recorded_range(background):
    controller = create_controller(background=background)
    robot, last_command = start_moving(controller)
    assert last_command[FORWARD] > 0.2 and last_command[WRIST] > 0.4
    controller.stop()
    commands = [
        *run_steps(controller, robot, 12),
        controller.act(None),
        *controller.predict_action_chunk(None),
    ]
    assert_array_equal(commands, [[*last_command[POSITIONS], 0, 0, 0]] * 18)
    assert controller.status is Status.STOPPED and controller.status == "stopped"


def stop_from_thread(controller):
    thread = threading.Thread(target=controller.stop)
    thread.start()
    thread.join()


def stop_from_signal_handler(controller):
    previous_handler = signal.signal(signal.SIGUSR1, lambda *_: controller.stop())
    signal.raise_signal(signal.SIGUSR1)
    signal.signal(signal.SIGUSR1, previous_handler)


@pytest.mark.parametrize("call", ["act", "predict_action_chunk"])
@pytest.mark.parametrize("stop", [stop_from_thread, stop_from_signal_handler])
def test_a_stop_during_planning_holds_from_that_very_call(stop, call):
    controller = create_controller()
    robot, last_command = start_moving(controller, 4)
    controller.test_cost.callbacks.append(lambda: stop(controller))
    commands = np.vstack(
        [getattr(controller, call)(robot.get_observation()), run_steps(controller, robot, 12)]
    )
    assert (commands == [*last_command[POSITIONS], 0, 0, 0]).all() and controller.status == "stopped"
    controller.set_goal(GOAL)
    assert np.ptp(run_steps(controller, robot, 5)[:, ARM], axis=0).all() and controller.status == "moving"


@pytest.mark.parametrize("call", ["reset", "set_goal"])
def test_a_stop_while_a_new_goal_is_encoded_is_not_released_by_that_goal(call, monkeypatch):
    controller = create_controller()
    robot, last_command = start_moving(controller)
    executor = controller.planner.executor
    run_network = executor.run
    with monkeypatch.context() as patch:
        patch.setattr(executor, "run", lambda *arguments: controller.stop() or run_network(*arguments))
        getattr(controller, call)(GOAL)
    assert (run_steps(controller, robot, 6) == [*last_command[POSITIONS], 0, 0, 0]).all()


def test_a_stop_while_a_chunk_is_filtered_discards_the_whole_chunk(monkeypatch):
    controller = create_controller()
    robot, last_command = start_moving(controller, 4)
    limit_action = ActionLimits.limit_action
    monkeypatch.setattr(
        ActionLimits, "limit_action", lambda *arguments: controller.stop() or limit_action(*arguments)
    )
    assert (
        controller.predict_action_chunk(robot.get_observation()) == [*last_command[POSITIONS], 0, 0, 0]
    ).all()


def test_a_stop_before_the_first_observation_holds_every_row_of_a_batch():
    controller = Controller(
        Planner(robots.bundle("targets"), CEM(samples=4, iterations=1, elites=2), "cpu", 1)
    )
    controller.stop()  # a signal may come at any time
    controller.reset(robots.observe([0, 0, 120]))
    controller.stop()
    joints = np.array([[20.0, -10, 120], [-30, 30, 110]])
    observation = {"pixels": [robots.observe(row)["pixels"] for row in joints], "place": joints}
    assert_allclose([controller.act(observation) for _ in range(6)], [joints] * 6, atol=0.01)
    assert controller.status.tolist() == ["stopped", "stopped"]


@pytest.mark.parametrize("has_observation", [False, True])
def test_a_stop_with_an_unknown_target_is_an_error_until_the_target_is_given(has_observation):
    controller = create_controller()  # no observation shows the wrist
    observation = MobileRobot(START).get_observation() if has_observation else None
    controller.reset(GOAL)
    controller.stop()
    with pytest.raises(Error, match="present target is unknown"):
        controller.act(observation)
    assert_array_equal(controller.act(observation, executed=TARGET), [*TARGET[POSITIONS], 0, 0, 0])


def test_a_robot_with_no_position_stops_with_no_observation():
    controller = Controller(Planner(robots.bundle("steps"), backend="cpu"))
    controller.reset(robots.observe([0, 0, 120]))
    controller.stop()
    assert_array_equal(controller.act(None), [0, 0, 0])


def test_a_stop_on_a_bundle_with_no_prior_is_an_error():
    controller = Controller(Planner(tiny_bundle(), CEM(samples=4, iterations=1, elites=2), "cpu", 1))
    observation, goal = images(2)
    controller.reset(goal)
    controller.act(observation)
    controller.stop()
    with pytest.raises(Error, match="no action prior"):
        controller.act(observation)


def test_a_bundle_with_unknown_action_types_runs_only_unwatched_and_cannot_stop():
    bundle = change_motion(get_bundle(), can_hold=False, types=("unknown",) * 7)
    for options in ({}, {"background": True, "watch": False}):
        with pytest.raises(Error, match="--action-types"):
            create_controller(bundle, **options)
    controller = create_controller(bundle, watch=False)
    robot, _ = start_moving(controller)
    controller.stop()
    with pytest.raises(Error, match="--action-types"):
        controller.act(robot.get_observation())


@pytest.mark.parametrize("tightening", [1.0, 0.4])
def test_a_hold_slows_each_speed_to_zero_within_the_step_limit(tightening):
    bundle = change_motion(get_bundle(), max_change=tuple(tightening * MAX_CHANGE))
    controller = create_controller(bundle)
    robot, last_command = start_moving(controller, 1)
    commands = np.vstack([last_command, run_steps(controller, robot, 90, BLACK_FRAME)])
    assert controller.status == "unfamiliar" and (commands[:, POSITIONS] == last_command[POSITIONS]).all()
    changes = abs(np.diff(commands[:, RELATIVE], axis=0))
    assert_allclose(changes.max(0), tightening * MAX_CHANGE[RELATIVE], rtol=2e-3)
    assert (np.diff(abs(commands[:, RELATIVE]), axis=0) <= 0).all() and not commands[-1, RELATIVE].any()


def test_a_speed_rises_from_zero_into_its_recorded_range_within_the_step_limit():
    controller = create_controller()
    controller.reset(GOAL)
    speeds = run_steps(controller, MobileRobot(START), 20)[:, FORWARD]
    assert (abs(np.diff([0, *speeds])) <= MAX_CHANGE[FORWARD]).all() and speeds[-1] >= 0.2


@pytest.mark.parametrize(
    ("values", "max_change", "expected"),
    [((0, 1, 2), 1, [1, 0, 0]), ((1, 2), 1, [1, 0, 0]), ((2,), 0, [0, 0, 0])],
    ids=["with 0", "without 0", "constant"],
)
def test_a_discrete_speed_slows_through_its_recorded_values(values, max_change, expected):
    space = ActionSpace(
        mean=(1,) * 3, std=(1,) * 3, low=(values[0],) * 3, high=(2,) * 3, values=(values,) * 3
    )
    limits = ActionLimits(
        change_motion(robots.bundle("steps").with_spec(actions=space), max_change=(max_change,) * 3)
    )
    commands = [np.float32([2, 2, 2])]
    for _ in expected:
        commands.append(limits.compute_hold_command(commands[-1]))
    assert [command[0] for command in commands[1:]] == expected


@MODES
@pytest.mark.parametrize("is_homed", [False, True], ids=["in place", "homed"])
def test_a_reset_keeps_a_grip(is_homed, background):
    controller = create_controller(background=background)
    robot = MobileRobot([*START[:2], BLOCKED_GRIPPER], BLOCKED_GRIPPER)
    controller.reset(robot.get_observation())
    last_command = controller.act(robot.get_observation(), executed=[*START[:2], 0.94, 0.9, 0, 0, 0])
    if is_homed:
        robot.joints[ARM] = HOME[:2]
    controller.reset(GOAL)
    (command,) = run_steps(controller, robot, 1)
    assert (abs(command - last_command) <= MAX_CHANGE)[[GRIPPER, WRIST]].all() and command[GRIPPER] > 0.89
    assert (abs(command - robot.joints[[0, 1, 2, 0, 0, 0, 0]]) <= MAX_CHANGE)[ARM].all()


def test_a_reset_in_the_background_does_not_wait_for_a_running_plan():
    controller = create_controller(background=True)
    robot, _ = start_moving(controller, 4)
    has_started = threading.Event()
    may_finish = threading.Event()
    has_finished = threading.Event()
    controller.test_cost.callbacks += [has_finished.set, lambda: may_finish.wait(20), has_started.set]
    controller.test_clock.seconds += 1 / FPS
    controller.reset(GOAL)
    controller.act(robot.get_observation())
    assert has_started.wait(20)
    controller.reset(GOAL)
    controller.act(robot.get_observation())
    assert not has_finished.is_set()
    may_finish.set()


def test_speeds_continue_across_a_reset_but_not_across_a_pause():
    controller = create_controller()
    robot, last_command = start_moving(controller)
    controller.reset(GOAL)
    assert_within_step_limit([last_command, *run_steps(controller, robot, 3)])
    controller.test_clock.seconds += 10
    controller.reset(GOAL)
    assert (abs(run_steps(controller, robot, 1)[0]) <= MAX_CHANGE)[RELATIVE].all()


def test_a_real_time_loop_that_paused_restarts_from_zero_speed():
    controller = create_controller(background=True)
    robot, last_command = start_moving(controller)
    assert_array_equal(run_steps(controller, robot, 1, period=10), [[*last_command[POSITIONS], 0, 0, 0]])


def test_a_simulated_reset_carries_nothing_over():
    controller = create_controller()
    runs = []
    for _ in range(2):
        controller.reset(GOAL, simulated=True)
        runs.append(run_steps(controller, MobileRobot(START), 8))
    assert_array_equal(*runs)


@MODES
@pytest.mark.parametrize("state", ["moving", "stopped", "unfamiliar"])
@pytest.mark.parametrize("is_format_3", [False, True], ids=["format 4", "format 3"])
def test_commands_restart_from_a_robot_that_was_homed_with_no_reset(is_format_3, state, background):
    bundle = convert_to_format_3(get_bundle()) if is_format_3 else get_bundle()
    controller = create_controller(bundle, background=background)
    robot, _ = start_moving(controller)
    if state == "stopped":
        controller.stop()
    robot.joints[ARM] = HOME[:2]
    commands = run_steps(controller, robot, 8, BLACK_FRAME if state == "unfamiliar" else None)
    assert (abs(commands[0, ARM] - HOME[:2]) <= MAX_CHANGE[ARM]).all() and controller.status == state
    assert_within_step_limit(commands)


def test_a_camera_only_robot_that_was_homed_restarts_from_its_estimate_at_a_reset():
    bundle = robots.bundle("targets", False)
    unseen_error = bundle.manifest.spec.motion.max_tracking_error[2]  # the camera cannot see the third axis
    bundle = change_motion(bundle, max_tracking_error=(10, 10, unseen_error))  # as for a trained encoder
    planner = Planner(bundle, CEM(samples=4, iterations=1, elites=2), "cpu", 1)
    goal = robots.observe([0, 0, 120])
    homed = robots.observe([35, 35, 120])
    controller = Controller(planner)
    controller.reset(goal)
    controller.act(robots.observe([-35, -35, 120]), executed=[-35, -35, 130])
    controller.reset(goal)
    command = controller.act(homed)
    estimate = bundle.prior.estimate_positions(planner.encode(homed))
    assert (abs(command - estimate) <= robots.largest_jump("targets"))[:2].all() and command[2] == 130


@pytest.mark.parametrize("watch", [True, False])
@pytest.mark.parametrize("state", [[4000, -3000, 30], [-0.5, -0.3, 17]], ids=["all wild", "one wild"])
def test_a_reading_in_other_units_is_not_taken_for_a_displacement(state, watch):
    controller = create_controller(watch=watch)
    robot, last_command = start_moving(controller)
    assert_within_step_limit([last_command, *run_steps(controller, robot, 6, {"state": state})])


@pytest.mark.parametrize("call", ["act", "predict_action_chunk"])
def test_commands_do_not_run_away_from_a_blocked_joint(call):
    controller = create_controller(watch=False)
    observation = MobileRobot(START).get_observation()
    controller.reset(GOAL)
    commands = np.vstack([getattr(controller, call)(observation) for _ in range(40 if call == "act" else 8)])
    errors = abs(commands[15:, MEASURED] - START)
    assert (errors <= MAX_TRACKING_ERROR + 1e-3).all() and (
        errors[:, ARM] > 0.99 * MAX_TRACKING_ERROR[ARM]
    ).any()


def test_a_reset_does_not_release_a_hold_for_a_frozen_camera():
    controller = create_controller()
    robot = MobileRobot(START)
    frozen_frame = {"pixels": robot.get_observation()["pixels"]}
    controller.reset(GOAL)
    last_command = run_steps(controller, robot, 30, frozen_frame)[-1]
    for restart in (controller.reset, controller.set_goal):
        restart(GOAL)
        assert (run_steps(controller, robot, 8, frozen_frame)[:, POSITIONS] == last_command[POSITIONS]).all()
        assert (controller.status, controller.cause) == ("unfamiliar", "pixels")


@pytest.mark.parametrize(
    "goal", [GOAL | BLACK_FRAME, GOAL | {"state": [1700, -2000, 50]}], ids=["black", "units"]
)
@pytest.mark.parametrize("call", ["reset", "set_goal"])
def test_a_goal_unlike_the_recordings_is_refused_and_does_not_release_a_stop(call, goal):
    controller = create_controller()
    start_moving(controller)
    controller.stop()
    with pytest.raises(Error, match=r"goal\['(pixels|state)'\]"):
        getattr(controller, call)(goal)
    assert controller.status == "stopped"


def test_in_a_simulation_a_refused_goal_stops_only_its_row():
    controller = create_controller()
    goals = {"pixels": [GOAL["pixels"], BLACK_FRAME["pixels"]], "state": [GOAL["state"]] * 2}
    controller.reset(goals, simulated=True)
    controller.act({name: [value] * 2 for name, value in MobileRobot(START).get_observation().items()})
    assert controller.status.tolist() == ["moving", "stopped"]


def test_a_real_time_controller_refuses_a_failed_verdict_unless_it_is_allowed():
    failed = get_bundle().changed(verdict=Verdict(passed=False, failed_checks=("It predicts",)))
    passed = get_bundle().changed(verdict=Verdict(passed=True, failed_checks=()))
    with pytest.raises(Error, match=r"verdict failed \(It predicts\).*allow_failed_verdict=True"):
        create_controller(failed, background=True)
    for controller in (
        create_controller(failed, background=True, allow_failed_verdict=True),
        create_controller(failed),
        create_controller(passed, background=True),
    ):
        _, last_command = start_moving(controller)
        assert (last_command[ARM] != TARGET[ARM]).all()


def test_a_loop_that_is_too_fast_moves_no_faster_than_the_recordings():
    controller = create_controller(background=True, watch=False)
    robot, _ = start_moving(controller, 1)
    commands = run_steps(controller, robot, 80, period=1 / (8 * FPS))
    elapsed_steps = abs(np.subtract.outer(np.arange(80), np.arange(80))) / 8
    changes = np.delete(abs(commands[:, None] - commands) / MAX_CHANGE, LIFT, -1).max(-1)
    assert (changes <= 1 + elapsed_steps).all() and changes.max() > 3
    assert np.count_nonzero(commands[:, LIFT]) in (10, 11)  # a delta that was repeated would add up


def test_chunks_that_are_requested_too_early_repeat_the_last_command():
    controller = create_controller(background=True)
    robot, _ = start_moving(controller, 5)
    controller.test_clock.seconds += 1 / FPS
    chunk = controller.predict_action_chunk(robot.get_observation())
    for command in chunk:
        robot.apply_command(command)
    expected = chunk[-1] * (np.arange(7) != LIFT)
    assert (
        chunk[:, LIFT].all() and (controller.predict_action_chunk(robot.get_observation()) == expected).all()
    )


def test_a_loop_with_jitter_loses_no_step_and_a_simulator_runs_at_any_speed():
    for background, periods in ((True, [0.7 / FPS, 1.3 / FPS]), (False, [0.0])):
        controller = create_controller(background=background)
        robot, _ = start_moving(controller)
        commands = np.vstack([run_steps(controller, robot, 1, period=period) for period in periods * 6])
        assert commands[:, LIFT].all() and np.diff(commands[:, ARM], axis=0).any(1).all()


def test_a_call_that_is_too_early_waits_if_a_speed_might_be_a_delta(monkeypatch):
    controller = create_controller(convert_to_format_3(get_bundle()), background=True)
    robot, _ = start_moving(controller)
    clock = controller.test_clock
    start_seconds = clock.seconds
    monkeypatch.setattr("time.sleep", lambda seconds: setattr(clock, "seconds", clock.seconds + seconds))
    run_steps(controller, robot, 10, period=0)
    assert clock.seconds - start_seconds == pytest.approx(9.5 / FPS)
