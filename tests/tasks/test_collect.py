import shutil

import numpy as np
import pytest

from tests.tasks.support import EPISODES, TASKS, dataset
from wmrt import Error
from wmrt.data import open_dataset
from wmrt.data.collect import Recorder, cached_dataset, collect
from wmrt.evaluate.data import EvaluationData
from wmrt.evaluate.episodes import simulate
from wmrt.tasks import get_task


@pytest.mark.parametrize("name", TASKS)
def test_an_episode_depends_on_its_seed_and_number_alone(name):
    data, task = dataset(name), get_task(name)
    stored = data.actions[data.offsets[1] :][: data.lengths[1]]
    np.random.seed(5)
    recorders = (Recorder(task, task.renders[-1], None, seed, task.policies[0]) for seed in (0, 1))
    again, other = (each.episode(1)["action"] for each in recorders)
    assert np.array_equal(again, stored, equal_nan=True)
    assert not np.array_equal(other[:5], stored[:5])
    assert np.random.random() == np.random.RandomState(5).random()  # the caller's generator is untouched


@pytest.mark.parametrize("name", TASKS)
def test_a_rows_action_leads_to_the_next_row(name):
    eval_data = EvaluationData(dataset(name), name)
    rows = eval_data.dataset.offsets[1] + np.arange(11)
    reached = simulate(eval_data.simulation, eval_data.states(rows[0]), eval_data.dataset.actions[rows[:-1]])
    np.testing.assert_allclose(reached[-1], eval_data.poses(rows[-1]), atol=1e-3)
    assert np.abs(eval_data.poses(rows[-1]) - eval_data.poses(rows[-2])).max() > 5e-3


@pytest.mark.parametrize("name", TASKS)
def test_swm_reads_the_file(name, tmp_path):
    from stable_worldmodel.data import HDF5Dataset

    data = dataset(name)
    clip = HDF5Dataset(path=shutil.copy(data.path, tmp_path), frameskip=5, num_steps=4)[0]
    rows = data.starts(20)[0] + np.arange(20)
    assert np.array_equal(clip["pixels"].permute(0, 2, 3, 1), data.frames(rows[::5]))
    assert np.array_equal(clip["action"].ravel(), data.actions[rows].ravel())
    assert data.find(get_task(name).physical_target)


def test_workers_do_not_change_the_data(tmp_path):
    alone = dataset("reacher")
    path = collect("reacher", EPISODES["reacher"], tmp_path / "a b é.h5", size=32, render="fast", workers=2)
    with open_dataset(path) as shared:
        assert (shared.fingerprint, shared.task, shared.render) == (alone.fingerprint, "reacher", "fast")
        assert np.array_equal(shared.frames(np.arange(shared.rows)), alone.frames(np.arange(alone.rows)))


def test_the_cache_is_reused_and_a_set_without_frames_has_the_same_episodes():
    with_frames, without = dataset("tworoom"), dataset("tworoom", pixels=False)
    written = with_frames.path.stat().st_mtime_ns
    assert cached_dataset("tworoom", size=32, episodes=12).stat().st_mtime_ns == written
    assert without.fingerprint == with_frames.fingerprint and not without.find("pixels")


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"episodes": 0}, "episodes"),
        ({"size": 10**6}, "size"),
        ({"seed": -1}, "seed"),
        ({"workers": 0}, "workers"),
    ],
)
def test_bad_settings_leave_no_file(tmp_path, settings, cause):
    with pytest.raises(Error, match=cause):
        collect("tworoom", **{"episodes": 1, "out": tmp_path / "data.h5"} | settings)
    assert not list(tmp_path.iterdir())


def test_an_existing_file_is_kept(tmp_path):
    (tmp_path / "data.h5").write_text("precious")
    with pytest.raises(Error, match="--overwrite"):
        collect("tworoom", 1, tmp_path / "data.h5")
    assert (tmp_path / "data.h5").read_text() == "precious"
