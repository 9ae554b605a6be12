import os
import subprocess
import sys
import textwrap

import numpy as np
import pytest

from tests.oracles.evaluation import WORLDS, noisy_replay
from tests.tasks.support import TASKS, dataset, longest, simulator
from wmrt import Error
from wmrt.evaluate.data import EvaluationData
from wmrt.tasks import get_task
from wmrt.tasks.mujoco_base import MujocoSimulator


def python(code, **variables):
    environment = {key: value for key, value in os.environ.items() if key not in ("MUJOCO_GL", "DISPLAY")}
    command = [sys.executable, "-c", textwrap.dedent(code)]
    done = subprocess.run(command, env=environment | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_names_match_in_any_letter_case_and_a_wrong_one_lists_the_choices():
    assert get_task(" PushT").name == "pusht"
    with pytest.raises(Error, match="Did you mean 'tworoom'"):
        get_task("tworooms")
    with pytest.raises(Error, match="Choose from: standard"):
        get_task("tworoom").simulator("fast")


def test_looking_tasks_up_loads_no_simulator_and_building_one_leaves_swm_importable():
    simulator("pusht")
    python("""
        import sys
        from wmrt.tasks import get_task, task_names
        assert [len(get_task(name).action_low) for name in task_names()[:4]] == [2, 2, 2, 5]
        assert not {"torch", "mujoco", "gymnasium"} & sys.modules.keys()
        get_task("pusht").simulator().render()
        assert not [name for name in sys.modules if name.startswith(("stable_worldmodel", "torch"))]
    """)


@pytest.mark.parametrize("name", TASKS)
def test_steps_and_pictures_are_those_of_swms_own_environment(name):
    import gymnasium

    data, ours = dataset(name), simulator(name, "standard")
    import stable_worldmodel  # noqa: F401  (registers the environments)

    eval_data, row = EvaluationData(data, name), longest(data) + 12
    env = gymnasium.make(WORLDS[name][0], disable_env_checker=True, **WORLDS[name][1]).unwrapped
    env.reset(seed=0)
    state = eval_data.states(row)
    if name in ("tworoom", "pusht"):
        env._set_state(state)
    else:
        env.set_state(data.column("qpos")[row], data.column("qvel")[row])
    ours.restore(state)
    for action in 1.2 * noisy_replay(data, row)[:30]:
        observation, *_, info = env.step(action)
        found = observation if name == "pusht" else info
        pose = np.concatenate(
            [next(found[key] for key in keys if key in found) for keys in eval_data.task.pose_columns]
        )
        np.testing.assert_allclose(ours.step(action)[-1], pose, atol=1e-5)
    assert np.abs(ours.render().astype(int) - env.render()).mean() < 0.01
    env.close()


def test_tworooms_partial_redraw_is_exact_everywhere():
    from stable_worldmodel.envs.two_room import TwoRoomEnv

    env, ours = TwoRoomEnv(), simulator("tworoom")
    env.reset(seed=0)
    for position in np.random.default_rng(0).uniform(14, 210, (40, 2)):
        env._set_state(position)
        ours.restore(position)
        assert np.array_equal(ours.render(), env.render())


@pytest.mark.parametrize("name", TASKS)
def test_an_episode_is_unchanged_by_others_that_run_in_between(name):
    eval_data, sim = EvaluationData(dataset(name), name), simulator(name)
    row = longest(eval_data.dataset) + 20
    (state, other), actions = eval_data.states(row + np.array([0, 20])), noisy_replay(eval_data.dataset, row)

    def run(interrupt):
        sim.restore(state)
        poses = []
        for action in actions[:20]:
            if interrupt:
                episode = sim.suspend()
                sim.restore(other)
                sim.step(-action)
                sim.resume(episode)
            poses.append(sim.step(action).copy())
        return np.concatenate(poses), sim.render()

    for alone, interrupted in zip(run(False), run(True), strict=True):
        assert np.array_equal(alone, interrupted)


def test_the_fast_setting_changes_cubes_picture_and_not_its_physics():
    data = dataset("cube")
    ends, pictures = [], []
    for render in ("standard", "fast"):
        sim = simulator("cube", render)
        sim.restore(EvaluationData(data, "cube").states(np.array(20)))
        ends.append([sim.step(action) for action in data.actions[20:50]])
        pictures.append(sim.render().shape)
    assert np.array_equal(*ends)
    assert pictures == [(224, 224, 3), (128, 128, 3)]


def test_skipping_the_shadow_of_cubes_floor_changes_no_pixel():
    sim = simulator("cube", "standard")
    sim.restore(EvaluationData(dataset("cube"), "cube").states(np.array(20)))
    assert np.array_equal(sim.render(), MujocoSimulator.render(sim))


def test_without_gl_the_physics_runs_and_drawing_names_the_package():
    simulator("reacher")
    said = python("""
        import ctypes.util, wmrt
        ctypes.util.find_library = lambda name: None
        from wmrt.tasks import get_task
        simulator = get_task("reacher").simulator()
        print(simulator.step([1, 1]).shape)
        try:
            simulator.render()
        except wmrt.Error as error:
            print(error)
    """)
    assert "(2, 2)" in said and "apt install libegl1" in said


def test_training_can_follow_drawing_in_one_process():
    simulator("reacher")
    python("""
        from wmrt.tasks import get_task
        get_task("reacher").simulator("fast").render()
        import torch._dynamo  # as any optimiser does
    """)


def test_a_missing_simulator_library_names_the_extra():
    said = python("""
        import sys, wmrt
        sys.modules["pymunk"] = None
        from wmrt.tasks import get_task
        try:
            get_task("pusht").simulator()
        except wmrt.Error as error:
            print(error)
    """)
    assert "pymunk" in said and "wmrt[sim]" in said


def test_the_docs_own_task_is_found_through_its_entry_point_and_works_in_workers(tmp_path, pytestconfig):
    page = (pytestconfig.rootpath / "docs/evaluation.md").read_text("utf-8")
    (tmp_path / "slider.py").write_text(page.partition("# slider.py\n")[2].partition("```")[0])
    (tmp_path / "slider-1.dist-info").mkdir()
    (tmp_path / "slider-1.dist-info/METADATA").write_text("Name: slider\nVersion: 1\n")
    (tmp_path / "slider-1.dist-info/entry_points.txt").write_text("[wmrt.tasks]\nslider = slider:Slider\n")
    said = python(
        f"""
        from tests.oracles.evaluation import scripted
        from wmrt.data import open_dataset
        from wmrt.data.collect import collect
        from wmrt.evaluate.success import evaluate_success
        data = open_dataset(collect("Slider", 4, {str(tmp_path / "slider.h5")!r}, size=16, workers=2))
        results = evaluate_success(scripted(data, size=16), data, scenarios=30).results
        baselines = results["baselines"]
        print(results["task"], *(baselines[name]["success_ex_noop"] for name in ("replay", "zero")))
        """,
        PYTHONPATH=os.pathsep.join([str(tmp_path), str(pytestconfig.rootpath)]),
    )
    assert said.split() == ["slider", "1.0", "0.0"]
