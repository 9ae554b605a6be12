"""Reacher: a two-joint arm matches a goal's joint angles."""

from typing import Any

import numpy as np

from wmrt.tasks import mujoco_base
from wmrt.tasks.base import FAST, STANDARD, Demonstration, Simulator, Task


class Reacher(Task):
    name = "reacher"
    action_low = (-1.0, -1.0)
    action_high = (1.0, 1.0)
    action_types = ("force",)
    state_columns = (("qpos",), ("qvel",))
    pose_columns = (("qpos",),)
    physical_target = ("observation",)
    factors = ("agent.color",)
    episode_steps = 200
    renders = (STANDARD, FAST)
    render_change = "Reacher's floor changed in mujoco 3.12; for older data, run: pip install 'mujoco<3.12'"
    small_episodes = 400
    small_size = 32
    appearance_noise = (0.012, 0.008)

    def build(self, render: str) -> Simulator:
        return _Simulator(render)

    def distances(self, poses: np.ndarray, goal: np.ndarray) -> dict[str, np.ndarray]:
        return {"joints": np.linalg.norm(poses - goal, axis=-1)}

    def features(self, states: np.ndarray) -> np.ndarray:
        """The sine and cosine of each joint's angle."""
        return np.c_[np.sin(states[:, :2]), np.cos(states[:, :2])]

    def reached(self, poses: np.ndarray, goal: np.ndarray) -> dict[str, np.ndarray]:
        return {"joints": (np.abs(poses - goal) < 0.05).all(axis=-1)}


class _Simulator(mujoco_base.MujocoSimulator):
    def __init__(self, render: str) -> None:
        (module,) = mujoco_base.load("reacher", "dmcontrol.reacher")
        self._env = module.ReacherDMControlWrapper(task="qpos_match")
        self._env.reset(seed=0)  # compiles the model in its final colours
        self._physics = self._env.env.physics
        super().__init__(self._physics.model.ptr, self._physics.data.ptr, self._env.camera_id, render)

    def step(self, action: np.ndarray) -> np.ndarray:
        """The environment repeats an action, and tests for success after each repeat."""
        self._data.ctrl[:] = action
        poses = np.empty((self._env.action_repeat, self._model.nq))
        for pose in poses:
            self._mujoco.mj_step2(self._model, self._data)  # dm_control's order: the picture is never stale
            self._mujoco.mj_step1(self._model, self._data)
            pose[:] = self._data.qpos
        return poses

    def _painted(self, factor: str) -> tuple[np.ndarray, Any]:
        return self._model.mat_rgba, self._model.material("self").id

    def demonstrate(self, seed: int) -> Demonstration:
        suite = self._env.env
        suite.task.random.seed(seed)
        suite.reset()
        rng = np.random.default_rng(seed)
        while True:
            action = rng.uniform(-1, 1, self._model.nu).astype(np.float32)
            observation = self._env._obs_to_array(suite.task.get_observation(self._physics))
            yield self.sensors() | {"observation": observation}, action
            self.step(action)
