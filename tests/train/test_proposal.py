import numpy as np
import pytest
import torch

from tests.data.episodes import walks, write, write_strided
from tests.models import tiny_checkpoint
from tests.train.runs import assert_same_weights, tiny_train
from wmrt import Error, Planner
from wmrt.calibrate.latents import Encoding
from wmrt.data import open_dataset
from wmrt.export import bundle_of
from wmrt.interop.writing import write_swm
from wmrt.model.checkpoint import Checkpoint
from wmrt.runtime.solvers import CEM
from wmrt.spec import ActionSpace, ProposalSize, Spec
from wmrt.train import train, train_proposal, train_readout, train_value
from wmrt.train.proposal import PairSampler


@pytest.fixture(scope="module")
def many_walks(tmp_path_factory):
    """On a few dozen random walks, a head learns their noise by heart."""
    return write(tmp_path_factory.mktemp("walks") / "walks.h5", [40] * 400, walks([40] * 400))


@pytest.fixture(scope="module")
def world_model(many_walks, tmp_path_factory):
    settings = {"steps": 150, "batch_size": 16, "psg.weight": 2.0, "run.save_every": 150}
    return tiny_train("lewm", many_walks, tmp_path_factory.mktemp("model"), settings).checkpoint


@pytest.fixture(scope="module")
def fitted(world_model, tmp_path_factory):
    return train_proposal(world_model, out=tmp_path_factory.mktemp("fitted"), steps=300).checkpoint


@pytest.mark.parametrize(("horizon", "distance"), [(5, 25), (2, 10), (5, 35), (5, 12)])
def test_the_proposal_alone_nears_goals_of_held_out_episodes(fitted, many_walks, horizon, distance):
    checkpoint, dataset = Checkpoint.load(fitted), open_dataset(many_walks)
    rows = dataset.starts(distance, checkpoint.spec.split.held_out)
    planner = Planner(bundle_of(checkpoint), CEM(proposal=True, iterations=0, horizon=horizon), backend="cpu")
    moved = 0.04 * planner.plan(dataset.frames(rows), dataset.frames(rows + distance)).actions.sum(axis=1)
    wanted = dataset.column("state")[rows + distance] - dataset.column("state")[rows]
    assert np.linalg.norm(moved - wanted, axis=1).mean() < 0.6 * np.linalg.norm(wanted, axis=1).mean()


def test_the_world_model_stays_frozen_and_its_file_untouched(world_model, fitted):
    assert_same_weights(world_model.parent, fitted.parent)
    with pytest.raises(Error, match="never overwritten"):
        train_proposal(world_model, out=world_model.parent)
    with pytest.raises(Error, match="not its proposal's"):
        train("lewm", out=fitted.parent, resume=True)


def test_an_imported_model_gets_a_head_that_never_saw_the_recorded_episodes(walks_file, tmp_path):
    source = write_swm(tiny_checkpoint(), tmp_path / "swm")
    first = Checkpoint.load(train_proposal(source, data=walks_file, out=tmp_path / "a", steps=5).checkpoint)
    assert len(first.spec.split.held_out) == 4
    columns = walks([40] * 40)
    for episode in first.spec.split.held_out:
        for values in columns.values():
            values[40 * episode : 40 * (episode + 1)] = 77
    spoilt = write(tmp_path / "spoilt.h5", [40] * 40, columns)
    second = Checkpoint.load(train_proposal(source, data=spoilt, out=tmp_path / "b", steps=5).checkpoint)
    torch.testing.assert_close(first.proposal.state_dict(), second.proposal.state_dict(), rtol=0, atol=0)


def test_an_imported_model_with_no_data_gets_heads_from_collected_episodes(tmp_path):
    source = write_swm(tiny_checkpoint(task="tworoom"), tmp_path / "swm")
    first = train_proposal(source, episodes=6, out=tmp_path / "a", steps=2).checkpoint
    checkpoint = Checkpoint.load(first)
    dataset = open_dataset(checkpoint.training["data"])
    assert checkpoint.proposal and (len(dataset.lengths), dataset.camera_shape()) == (6, (16, 16, 3))
    assert Checkpoint.load(train_readout(first, out=tmp_path / "b", steps=2).checkpoint).spec.readout
    assert Checkpoint.load(train_value(first, out=tmp_path / "value", steps=2).checkpoint).value
    with pytest.raises(Error, match="--episodes is for an imported model with no --data"):
        train_proposal(first, episodes=8, out=tmp_path / "c")
    with pytest.raises(Error, match="Pass --data"):
        train_proposal(write_swm(tiny_checkpoint(), tmp_path / "no-task"), out=tmp_path / "d")


def test_latents_between_sparse_frames_are_predicted_and_meet_the_next_frame(world_model, tmp_path):
    checkpoint = Checkpoint.load(world_model)
    columns = walks([38] * 3, seed=5)
    dense = open_dataset(write(tmp_path / "dense.h5", [38] * 3, columns))
    sparse = open_dataset(write_strided(tmp_path / "sparse.h5", [38] * 3, columns, 15))
    encoding = Encoding(checkpoint, sparse, torch.device("cpu"))
    rows = encoding.get_latent_rows(0, np.arange(3))
    assert np.array_equal(dense.locate(rows)[1], np.tile(np.arange(0, 38, 5), 3))

    expected = Encoding(checkpoint, dense, torch.device("cpu")).latents(rows)
    latents = encoding.latents(rows)
    has_frame = np.isin(rows, sparse.pictured())
    np.testing.assert_allclose(latents[has_frame], expected[has_frame], atol=1e-5)
    np.testing.assert_allclose(encoding.latents(rows[[10, 1]]), latents[[10, 1]], atol=1e-5)

    actions = checkpoint.spec.actions.normalise(columns["action"][:45]).reshape(3, 1, 3, 10)
    with torch.no_grad():
        middle, tail = (
            checkpoint.model.path(torch.tensor(expected[None, [3 * index]]), torch.tensor(actions[index]))[0]
            for index in (1, 2)
        )
    drift = expected[6] - middle[2].numpy()
    np.testing.assert_allclose(latents[4:6], middle[:2].numpy() + np.outer([1 / 3, 2 / 3], drift), atol=1e-4)
    np.testing.assert_allclose(latents[7], tail[0], atol=1e-4)  # no later frame corrects it


def test_unsuitable_data_is_refused(world_model, tmp_path):
    other = write(tmp_path / "other.h5", [40] * 4, walks([40] * 4))
    with pytest.raises(Error, match="not the data that this model was trained on"):
        train_proposal(world_model, data=other, out=tmp_path)
    with pytest.raises(Error, match=r"No episode has the 41 steps"):
        train_proposal(world_model, horizon=8, out=tmp_path)
    wide = write(tmp_path / "wide.h5", [40], walks([40]) | {"action": np.ones((40, 3))})
    with pytest.raises(Error, match="have 3 dimensions, and the model's have 2"):
        train_proposal(write_swm(tiny_checkpoint(), tmp_path / "swm"), data=wide, out=tmp_path)


@pytest.mark.parametrize("task", [None, "tworoom"])
def test_pairs_hold_the_actions_toward_the_goal_and_stay_inside_an_episode(task):
    rows, length = np.arange(600), 60
    actions = (rows[:, None] + 1.0) * [1, -1]
    actions[(rows % length == length - 1) | (rows == 100)] = np.nan
    unscaled = ActionSpace(mean=(0, 0), std=(1, 1), low=(-1, -1), high=(1, 1))
    spec = Spec(actions=unscaled, frameskip=2, task=task, proposal=ProposalSize(horizon=3))
    latents = torch.tensor(rows[:, None]).float()
    rest = np.zeros((600, 2)) if task else None
    pairs = PairSampler(latents, actions, length - 1 - rows % length, spec, 0, rest).draw(1000)
    kinds = set()
    for (start,), (goal,), blocks, values, counted in zip(*(x.tolist() for x in pairs), strict=True):
        steps, distance = 2 * blocks, int(goal - start)
        assert start // length == goal // length and distance >= 0
        expected = [start + 1 + step for step in range(min(steps, distance))]
        expected += [0] * (steps - len(expected)) if task else []
        assert np.array(values)[np.array(counted)][::2].tolist() == expected
        assert np.isfinite(values).all()
        kinds.add(np.sign(distance - steps))
    assert kinds == {-1, 0, 1}
