"""OGBench-Cube: an arm picks up one cube and puts it down."""

from types import SimpleNamespace
from typing import Any

import numpy as np

from wmrt.tasks import mujoco_base, upstream
from wmrt.tasks.base import FAST, STANDARD, Demonstration, Simulator, Task

RECORDED = ("qpos", "qvel", "privileged/block_0_pos", "privileged/block_0_quat", "proprio/effector_pos")
VISUAL_GROUP, COLLISION_GROUP, HIDDEN_GROUP = 2, 3, 5


class Cube(Task):
    name = "cube"
    action_low = (-1.0,) * 5
    action_high = (1.0,) * 5
    action_types = ("delta",)
    state_columns = (("qpos",), ("qvel",))
    pose_columns = (
        ("privileged_block_0_pos", "privileged/block_0_pos"),
        ("proprio_effector_pos", "proprio/effector_pos"),
    )
    physical_target = ("observation",)
    factors = ("cube.color", "light.intensity")
    episode_steps = 200
    renders = (STANDARD, FAST)
    small_episodes = 400
    small_size = 32
    demo_episodes = 500
    appearance_noise = (0.04, 0.03)

    def build(self, render: str) -> Simulator:
        return _Simulator(render)

    def distances(self, poses: np.ndarray, goal: np.ndarray) -> dict[str, np.ndarray]:
        cube, gripper = np.split(poses - goal, 2, axis=-1)
        return {"cube": np.linalg.norm(cube, axis=-1), "gripper": np.linalg.norm(gripper, axis=-1)}

    def features(self, states: np.ndarray) -> np.ndarray:
        """The gripper's place and opening, and the cube's place."""
        return states[:, [12, 13, 14, 17, 19, 20, 21]]

    def reached(self, poses: np.ndarray, goal: np.ndarray) -> dict[str, np.ndarray]:
        return {part: distance <= 0.04 for part, distance in self.distances(poses, goal).items()}


class _Simulator(mujoco_base.MujocoSimulator):
    def __init__(self, render: str) -> None:
        self._module, self._expert = mujoco_base.load("cube", "ogbench.cube_env", "ogbench.expert_policy")
        env = self._env = self._module.CubeEnv(
            env_type="single",
            ob_type="states",
            multiview=False,
            visualize_info=False,
            mode="data_collection",
            terminate_at_goal=False,
        )
        env.spec = SimpleNamespace(id="swm/OGBCube-v0")  # the expert asks
        env.reset()  # the only one: the environment's reset compiles the model again, and ignores its seed
        super().__init__(env.model, env.data, "front_pixels", render)
        self._cube = env.data.joint("object_joint_0").qpos[:3]
        self._gripper = env.data.site_xpos[env._pinch_site_id]
        if render == FAST:
            self._draw_collision_shapes()

    def _draw_collision_shapes(self) -> None:
        """Capsules and convex hulls stand in for the arm's 185,000 triangles. The physics is untouched."""
        model = self._model
        for geom in np.flatnonzero(model.geom_group == COLLISION_GROUP):
            body = model.body(model.geom_bodyid[geom]).name
            if "robotiq" in body:
                model.geom_matid[geom], model.geom_rgba[geom] = -1, self._env._colors["purple"]
            elif "ur5e" not in body:
                model.geom_group[geom] = HIDDEN_GROUP
        self._option.geomgroup[[VISUAL_GROUP, COLLISION_GROUP]] = False, True
        self._option.flags[self._mujoco.mjtVisFlag.mjVIS_CONVEXHULL] = True

    def render(self) -> np.ndarray:
        self._renderer.update_scene(self._data, self._camera, self._option)
        # Nothing is below the floor. As decor it casts no shadow, which saves filling a 4096² shadow map.
        floor = self._renderer.scene.geoms[self._model.geom("floor").id]
        floor.category = self._mujoco.mjtCatBit.mjCAT_DECOR
        return self._renderer.render()

    def step(self, action: np.ndarray) -> np.ndarray:
        self._env.set_control(action)
        self._mujoco.mj_step(self._model, self._data, nstep=self._env._n_steps)
        return np.concatenate((self._cube, self._gripper))[None]

    def _painted(self, factor: str) -> tuple[np.ndarray, Any]:
        if factor == "light.intensity":
            return self._model.light_diffuse, self._model.light("global").id
        return self._model.geom_rgba, self._env._cube_geom_ids_list[0]

    def sensors(self) -> dict[str, np.ndarray]:
        info = self._env.compute_ob_info()
        return {name.replace("/", "_"): info[name] for name in RECORDED}

    def demonstrate(self, seed: int) -> Demonstration:
        env, mujoco = self._env, self._mujoco
        self._module.swm_spaces.reset_variation_space(
            env.variation_space, seed, {}, self._module.DEFAULT_VARIATIONS
        )
        env.np_random = np.random.default_rng(seed)
        mujoco.mj_resetData(self._model, self._data)
        mujoco.mj_forward(self._model, self._data)
        env.initialize_episode()
        expert = self._expert.ExpertPolicy(policy_type="plan_oracle", seed=seed)
        expert.set_env(upstream.pool_of_one(env))
        callers_state = np.random.get_state()  # the oracle draws from NumPy's global generator
        np.random.seed(seed)
        try:
            for step in range(Cube.episode_steps + 1):
                info = {**env.compute_ob_info(), "step_idx": step}
                row: dict[str, np.ndarray] = {
                    name.replace("/", "_"): np.asarray(info[name]) for name in RECORDED
                }
                row["observation"] = env.compute_observation().astype(np.float32)
                action = expert.get_action({name: [[value]] for name, value in info.items()})[0]
                yield row, action
                self.step(action)
                mujoco.mj_rnePostConstraint(self._model, self._data)  # the contact force that is observed
        finally:
            np.random.set_state(callers_state)
