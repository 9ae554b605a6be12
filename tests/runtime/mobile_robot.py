"""A mobile manipulator with every type of action, and an untrained model that is calibrated on it."""

import threading
from dataclasses import replace
from functools import cache
from tempfile import mkdtemp

import numpy as np

from tests.models import tiny_checkpoint
from tests.runtime.robots import observe
from wmrt import CEM, Controller, Planner, Writer
from wmrt.calibrate import calibrated
from wmrt.data import open_dataset
from wmrt.data.inputs import vector_of
from wmrt.data.split import new_split
from wmrt.export import bundle_of

FPS = 20
SERVO_GAIN = 0.5
ACTION_TYPES = ("position", "position", "position", "position", "velocity", "delta", "force")
# The action dimensions. No input shows the wrist, and the recorded forward speed is never 0.
ARM = [0, 1]
GRIPPER = 2
WRIST = 3
FORWARD = 4
LIFT = 5
MEASURED = [0, 1, 2]
POSITIONS = [0, 1, 2, 3]
RELATIVE = [4, 5, 6]
BLOCKED_GRIPPER = 0.7
STEP_COUNT = 60


class MobileRobot:
    def __init__(self, joints, max_gripper=1.0):
        self.joints = np.array(joints, float)  # the arm's two, and the gripper
        self.max_gripper = max_gripper

    def get_observation(self):
        return {"pixels": observe(self.joints)["pixels"], "state": self.joints.copy()}

    def apply_command(self, command):
        self.joints += SERVO_GAIN * (command[MEASURED] - self.joints)
        self.joints[GRIPPER] = min(self.joints[GRIPPER], self.max_gripper)


@cache
def generate_episodes():
    rng = np.random.default_rng(0)
    episodes = []
    for index in range(24):
        phases = np.arange(STEP_COUNT)[:, None] * rng.uniform(0.04, 0.1, 7) + rng.uniform(0, 7, 7)
        actions = np.sin(phases) * [45, 45, 0.47, 1, 0.15, 0.2, 3] + [0, 0, 0.48, 0, 0.35, 0, 0]
        robot = MobileRobot(actions[0, MEASURED], BLOCKED_GRIPPER if index % 2 else 1.0)
        robot.apply_command(actions[0])
        observations = []
        for action in actions:
            observations.append(robot.get_observation())
            robot.apply_command(action)
        columns = {name: np.array([row[name] for row in observations]) for name in ("pixels", "state")}
        episodes.append(columns | {"action": actions})
    return episodes


@cache
def get_recorded_limits():
    """Return the recordings' largest step, largest tracking error, and bounds, by dimension."""
    actions = np.array([episode["action"] for episode in generate_episodes()])
    states = np.array([episode["state"] for episode in generate_episodes()])
    max_change = abs(np.diff(actions, axis=1)).max((0, 1))
    max_tracking_error = abs(actions[..., MEASURED] - states).max((0, 1))
    return max_change, max_tracking_error, actions.min((0, 1)), actions.max((0, 1))


@cache
def get_bundle():
    path = f"{mkdtemp()}/mobile.h5"
    with Writer(path, fps=FPS) as writer:
        for episode in generate_episodes():
            writer.add(episode)
    dataset = open_dataset(path)
    vectors = (vector_of(dataset, "state", None),)
    checkpoint = tiny_checkpoint(actions=dataset.action_space(), vectors=vectors)
    spec = checkpoint.spec.model_copy(update={"split": new_split(dataset, 0.2, 0), "fps": FPS})
    checkpoint = calibrated(replace(checkpoint, spec=spec), dataset, action_types=ACTION_TYPES)
    return bundle_of(checkpoint).with_control(replan_every=5, history=1)


def change_motion(bundle, **fields):
    return bundle.with_spec(motion=bundle.manifest.spec.motion.model_copy(update=fields))


def convert_to_format_3(bundle):
    """Return `bundle` without the fields that formats 1 to 3 lack."""
    return change_motion(bundle, types=(), max_tracking_error=())


class ScriptedCost:
    """A cost that prefers the largest or smallest actions, and that a test can delay, fail or interrupt."""

    def __init__(self):
        self.direction = 1.0
        self.is_released = threading.Event()
        self.is_released.set()
        self.error = None
        self.callbacks = []

    def __call__(self, path, actions, goal):
        assert self.is_released.wait(60)
        while self.callbacks:
            self.callbacks.pop()()
        if self.error:
            raise self.error
        return -1e3 * self.direction * actions.reshape(len(actions), -1).sum(1)


class ManualClock:
    def __init__(self):
        self.seconds = 0.0

    def __call__(self):
        return self.seconds


@cache
def _load_planner(bundle):
    return Planner(bundle, CEM(samples=8, iterations=1, elites=2, horizon=3), "cpu", 1)


def create_controller(bundle=None, cost=None, **options):
    """Return a controller with a `ManualClock` and a `ScriptedCost`, which `run_steps` finds on it."""
    cost = cost or ScriptedCost()
    clock = ManualClock()
    controller = Controller(_load_planner(bundle or get_bundle()).with_cost(cost), clock=clock, **options)
    controller.test_cost = cost
    controller.test_clock = clock
    return controller


def run_steps(controller, robot, step_count, overrides=None, period=1 / FPS):
    """Run a closed loop in which no background plan is late, and return its commands."""
    commands = []
    for _ in range(step_count):
        controller.test_clock.seconds += period
        commands.append(controller.act(robot.get_observation() | (overrides or {})))
        robot.apply_command(commands[-1])
        if controller.background:
            controller.scheduler.wait_until_idle()
    return np.array(commands)
