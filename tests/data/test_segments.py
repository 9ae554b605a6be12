"""A used episode is recognised however it is cut, and an independent one is not."""

import numpy as np
import pytest

from tests.data.episodes import write
from wmrt.data import open_dataset
from wmrt.data.split import by_content, new_split, unused, with_used
from wmrt.spec import Split

HOMING = np.random.default_rng(0).normal(size=(40, 3))
GENERATORS = {
    "continuous": lambda rng: rng.normal(size=(200, 3)),
    "saturated": lambda rng: rng.normal(scale=2, size=(200, 2)).clip(-1, 1),
    "encoder ticks": lambda rng: rng.normal(size=(200, 3)).cumsum(0).round(),
    "keyboard": lambda rng: rng.integers(-1, 2, (200, 2)),
    "shared homing": lambda rng: np.r_[HOMING, rng.normal(size=(120, 3)), HOMING],
}
CUTS = {
    "last row": lambda actions: actions[:-1],
    "first row": lambda actions: actions[1:],
    "30 rows": lambda actions: actions[83:113],
    "middle removed": lambda actions: np.r_[actions[:70], actions[130:]],
    "extended": lambda actions: np.r_[actions[60:100], np.full((300, actions.shape[1]), 0.5)],
    "dimensions reversed": lambda actions: actions[5:, ::-1],
}


@pytest.fixture
def make_dataset(tmp_path):
    def make(episodes):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.h5"
        lengths = [len(actions) for actions in episodes]
        return open_dataset(write(path, lengths, {"action": np.concatenate(episodes)}))

    return make


def generate_episodes(kind, count=20):
    rng = np.random.default_rng(1)
    return [GENERATORS[kind](rng) for _ in range(count)]


@pytest.mark.parametrize("kind", GENERATORS)
def test_each_cut_of_a_training_episode_is_used_and_no_cut_of_a_held_out_one(make_dataset, kind):
    episodes = generate_episodes(kind)
    split = new_split(make_dataset(episodes), 0.5, 0)
    assert len(split.held_out) == 10
    for name, cut in CUTS.items():
        is_unused = unused(split, make_dataset([cut(actions) for actions in episodes]))
        assert tuple(np.flatnonzero(is_unused)) == split.held_out, name


def test_subsampled_and_short_episodes_of_continuous_actions_are_recognised(make_dataset):
    episodes = generate_episodes("continuous", 4)
    split = with_used(None, make_dataset([episodes[0], episodes[1][50:56]]), np.arange(2))
    dataset = make_dataset([episodes[0][1::2], episodes[1][53:55], episodes[1], episodes[2]])
    assert unused(split, dataset).tolist() == [False, False, False, True]


@pytest.mark.parametrize("kind", ["continuous", "keyboard"])
def test_no_cut_of_a_training_episode_is_held_out_from_the_same_dataset(make_dataset, kind):
    episodes = generate_episodes(kind)
    dataset = make_dataset([*episodes, *(actions[20:120] for actions in episodes)])
    split = new_split(dataset, 0.5, 0)
    held_out = np.array(split.held_out)
    assert len(held_out) and set(held_out[held_out < 20] + 20) == set(held_out[held_out >= 20])
    assert np.array_equal(np.flatnonzero(unused(split, dataset)), held_out)


def test_a_split_of_an_earlier_format_is_stored_as_before(make_dataset):
    dataset = make_dataset(generate_episodes("continuous", 3))
    split = by_content(Split(dataset=dataset.fingerprint, held_out=(1,)), dataset)
    assert unused(split, dataset).tolist() == [False, True, False]
    assert list(split.model_dump()) == ["dataset", "held_out", "used", "by_content"]


def test_stored_segments_stay_recognisable(make_dataset):
    """Bundles hold these hashes, so the hash function is part of the file format."""
    dataset = make_dataset(
        [np.arange(6).reshape(3, 2), np.array([0, 0, 0, 1, 0, 0, 1, 0]).repeat(2).reshape(8, 2)]
    )
    assert new_split(dataset, 0, 0).segments == "j/adMF+PIwYSpfJyWKLBIFLk2rYCC8QgY/XX+Fo8vas="
