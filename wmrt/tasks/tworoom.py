"""TwoRoom: a dot crosses a wall through a door."""

from typing import Any

import numpy as np

from wmrt.tasks import upstream
from wmrt.tasks.base import Demonstration, Simulator, Task

POSITION = ("proprio", "pos_agent", "state")
DOT_REACH = 44  # pixels; further out, the dot's opacity is lost in float32 rounding


class TwoRoom(Task):
    name = "tworoom"
    action_low = (-1.0, -1.0)
    action_high = (1.0, 1.0)
    action_types = ("velocity",)
    state_columns = pose_columns = (POSITION,)
    physical_target = POSITION
    factors = ("agent.color", "wall.color", "background.color")
    small_size = 32
    episodes_a_worker = 100

    def build(self, render: str) -> Simulator:
        return _Simulator()

    def distances(self, poses: np.ndarray, goal: np.ndarray) -> dict[str, np.ndarray]:
        return {"agent": np.linalg.norm(poses - goal, axis=-1)}

    def reached(self, poses: np.ndarray, goal: np.ndarray) -> dict[str, np.ndarray]:
        return {"agent": self.distances(poses, goal)["agent"] < 16}


class _Simulator(Simulator):
    def __init__(self) -> None:
        env, self._expert = upstream.load("tworoom", "two_room.env", "two_room.expert_policy")
        self._env = env.TwoRoomEnv()
        self._env.reset(seed=0)
        self._agent = self._env.variation_space["agent"]
        self._room = self._env._render_frame(agent_pos=(-1000.0, -1000.0))
        self._room_pixels = np.ascontiguousarray(self._room.numpy().transpose(1, 2, 0))

    def restore(self, state: np.ndarray) -> None:
        self._env._set_state(state)

    def step(self, action: np.ndarray) -> np.ndarray:
        """The environment's step, without the observation and the report that nobody reads."""
        env = self._env
        move = np.asarray(action, np.float32).clip(-1, 1) * self._agent["speed"].value
        position = env.agent_position.numpy()
        env.agent_position = env._apply_collisions(position, position + move)
        return env.agent_position.numpy()[None]

    def render(self) -> np.ndarray:
        """The environment's picture, redrawn only around the dot."""
        env = self._env
        x, y = position = env.agent_position.tolist()
        box = tuple(slice(max(0, int(at) - DOT_REACH), int(at) + DOT_REACH + 1) for at in (y, x))
        grids = env.grid_y, env.grid_x
        env.grid_y, env.grid_x = (grid[box] for grid in grids)
        try:
            dot = env._gaussian_dot(position, self._agent["radius"].value.item())
        finally:
            env.grid_y, env.grid_x = grids
        patch = env._alpha_blend(self._room[:, *box], dot, self._agent["color"].value)
        frame = self._room_pixels.copy()
        frame[box] = patch.numpy().transpose(1, 2, 0)
        return frame

    def render_varied(self, factor: str, seed: int) -> np.ndarray:
        with upstream.varied(self._env, factor, seed):
            return self._env._render_frame(agent_pos=self._env.agent_position).numpy().transpose(1, 2, 0)

    def sensors(self) -> dict[str, np.ndarray]:
        return dict.fromkeys(POSITION, self._env.agent_position.numpy())

    def suspend(self) -> Any:
        return self._env.agent_position

    def resume(self, episode: Any) -> None:
        self._env.agent_position = episode

    def demonstrate(self, seed: int) -> Demonstration:
        _, info = self._env.reset(seed=seed)
        expert = self._expert.ExpertPolicy(action_noise=2.0, action_repeat_prob=0.05, seed=seed)
        expert.set_env(self._env)
        position, target, arrived = info["state"], info["goal_state"], False
        while True:
            action = expert.get_action({"state": position, "goal_state": target})
            yield {"proprio": position, "state": position}, action
            if arrived:
                return
            position = self.step(action)[0]
            arrived = bool(TwoRoom().reached(position, target)["agent"])
