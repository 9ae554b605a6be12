"""PushT: a disc pushes a T-shaped block."""

from typing import Any

import numpy as np

from wmrt.tasks import upstream
from wmrt.tasks.base import Demonstration, Simulator, Task

STATE = ("state",)  # agent x, y; block x, y, angle; agent velocity x, y
CENTRE = 45  # pixels along its stem, from the block's origin to its centre of mass
MIDDLE, ROOM = 256, 100  # the arena's centre, and how far from it a block may be pushed any way


class PushT(Task):
    name = "pusht"
    action_low = (-1.0, -1.0)
    action_high = (1.0, 1.0)
    action_types = ("delta",)
    state_columns = pose_columns = (STATE,)
    physical_target = STATE
    policies = ("push", "weak")
    factors = ("agent.color", "block.color", "goal.color", "background.color")
    demo_episodes = 2000
    small_size = 32

    def build(self, render: str) -> Simulator:
        return _Simulator()

    def distances(self, poses: np.ndarray, goal: np.ndarray) -> dict[str, np.ndarray]:
        offset = poses - goal
        turn = np.abs(offset[..., 4])
        return {
            "position": np.linalg.norm(offset[..., :4], axis=-1),
            "angle": np.minimum(turn, 2 * np.pi - turn),
        }

    def reached(self, poses: np.ndarray, goal: np.ndarray) -> dict[str, np.ndarray]:
        distances = self.distances(poses, goal)
        return {"pose": (distances["position"] < 20) & (distances["angle"] < np.pi / 9)}

    def features(self, states: np.ndarray) -> np.ndarray:
        """The agent, the block's centre, and the sine and cosine of its angle."""
        sine, cosine = np.sin(states[:, 4]), np.cos(states[:, 4])
        return np.c_[states[:, :2], states[:, 2:4] + CENTRE * np.c_[-sine, cosine], sine, cosine]


def _waypoint(rng: np.random.Generator, agent: np.ndarray, centre: np.ndarray) -> np.ndarray:
    """On the block or around it. A block near a wall is not pushed on, since it would jam there or leave."""
    outwards, angle = centre - MIDDLE, rng.uniform(0, 2 * np.pi)
    reach = rng.uniform(0, 50) if rng.random() < 0.5 else rng.uniform(70, 130)
    if np.linalg.norm(outwards) > ROOM and (behind := agent - centre) @ outwards < 0:
        way_round = np.sign(behind[0] * outwards[1] - behind[1] * outwards[0])
        angle, reach = np.arctan2(*behind[::-1]) + way_round * rng.uniform(0.6, 1.4), rng.uniform(90, 130)
    return (centre + reach * np.array([np.cos(angle), np.sin(angle)])).clip(15, 497)


class _Simulator(Simulator):
    def __init__(self) -> None:
        env, self._expert = upstream.load("pusht", "pusht.env", "pusht.expert_policy")
        self._env = env.PushT()
        self._env.reset(seed=0)

    def restore(self, state: np.ndarray) -> None:
        self._env.variation_space.reset()
        self._env._setup()  # a new physics space, with no cached contacts
        self._env._set_state(state)

    def step(self, action: np.ndarray) -> np.ndarray:
        return self._env.step(action)[0]["state"][None]

    def render(self) -> np.ndarray:
        return self._env.render()

    def render_varied(self, factor: str, seed: int) -> np.ndarray:
        with upstream.varied(self._env, factor, seed):
            return self.render()

    def sensors(self) -> dict[str, np.ndarray]:
        state = self._env._get_obs()
        return {"state": state, "proprio": state[[0, 1, 5, 6]]}

    def suspend(self) -> Any:
        return self._env.space, self._env.agent, self._env.block

    def resume(self, episode: Any) -> None:
        self._env.space, self._env.agent, self._env.block = episode

    def demonstrate_with(self, policy: str, seed: int) -> Demonstration:
        """`weak`: stable-worldmodel's random actions near the block."""
        observation, _ = self._env.reset(seed=seed)
        policy = self._expert.WeakPolicy(seed=seed)
        policy.env = upstream.pool_of_one(self._env)
        while True:
            action = policy.get_action({})[0]
            yield observation, action
            observation = self._env.step(action)[0]

    def demonstrate(self, seed: int) -> Demonstration:
        """Steer to waypoints on the block and around it, at about a person's speed."""
        observation, _ = self._env.reset(seed=seed)
        rng, block, action = np.random.default_rng(seed), self._env.block, np.zeros(2)
        while True:
            centre = np.array(block.local_to_world(block.center_of_gravity))
            waypoint, speed = _waypoint(rng, observation["state"][:2], centre), rng.uniform(0.15, 0.45)
            for _ in range(rng.integers(6, 16)):
                way = (waypoint - observation["state"][:2]) / 100  # an action of 1 aims 100 px away
                way *= speed / max(speed, float(np.linalg.norm(way)))
                action = ((action + way) / 2 + rng.normal(0, 0.04, 2)).clip(-1, 1).astype(np.float32)
                yield observation, action
                observation = self._env.step(action)[0]
