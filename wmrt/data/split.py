"""Which episodes a model has met. They are known by their content, so that holds in any file."""

import base64

import numpy as np

from wmrt.data.dataset import Dataset
from wmrt.data.segments import SegmentIndex
from wmrt.spec import Split


def split_episodes(episodes: int, held_out: float, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Episodes to train on and to hold out. Any share above 0 holds out one at least, but never all."""
    count = min(max(round(episodes * held_out), held_out > 0), episodes - 1)
    order = np.random.default_rng(seed).permutation(episodes)
    return np.sort(order[count:]), np.sort(order[:count])


def new_split(dataset: Dataset, held_out: float, seed: int) -> Split:
    """Copies of an episode fall on the side of the first. One that overlaps a training episode trains too."""
    ids = dataset.episode_ids
    firsts, drawn = np.unique(ids, return_index=True)[1], split_episodes(len(ids), held_out, seed)[0]
    training = np.intersect1d(firsts, drawn)
    is_training = np.isin(ids, ids[training if len(training) else drawn])
    index = SegmentIndex(dataset)
    while True:
        segments = index.sample_hashes(np.flatnonzero(is_training))
        overlapping = index.find_episodes(segments, np.flatnonzero(~is_training))
        if not len(overlapping):
            break
        is_training[overlapping] = True
    return Split(
        dataset=dataset.fingerprint,
        held_out=tuple(np.flatnonzero(~is_training).tolist()),
        used=_pack(np.unique(ids[is_training])),
        by_content=True,
        segments=_pack(segments),
    )


def unused(split: Split | None, dataset: Dataset) -> np.ndarray:
    """For each episode of `dataset`, whether nothing that `split` records has met it, or a part of it."""
    if split is None:
        return np.ones(len(dataset.lengths), bool)
    is_used = np.isin(dataset.episode_ids, _unpack(by_content(split, dataset).used))
    if split.segments and len(others := np.flatnonzero(~is_used)):
        is_used[SegmentIndex(dataset, others).find_episodes(_unpack(split.segments), others)] = True
    return ~is_used


def is_within(split: Split, dataset: Dataset) -> bool:
    """Whether `dataset` holds every episode that training used, in any order and among any others."""
    split = by_content(split, dataset)
    return split.by_content and bool(np.isin(_unpack(split.used), dataset.episode_ids).all())


def by_content(split: Split, dataset: Dataset) -> Split:
    """A split of format 1 knows episodes by their places in one dataset. Given that, it learns their ids."""
    if split.by_content or split.dataset != dataset.fingerprint:
        return split
    training = np.setdiff1d(np.arange(len(dataset.lengths)), split.held_out)
    return split.model_copy(
        update={"used": _extend(split.used, dataset.episode_ids[training]), "by_content": True}
    )


def with_used(split: Split | None, dataset: Dataset, episodes: np.ndarray) -> Split:
    """Return `split`, or a new one, with `episodes` of `dataset` recorded as used."""
    split = split or Split(dataset="", held_out=())
    used = _extend(split.used, dataset.episode_ids[episodes])
    segments = _extend(split.segments, SegmentIndex(dataset).sample_hashes(episodes))
    return split.model_copy(update={"used": used, "segments": segments})


def _extend(packed: str, ids: np.ndarray) -> str:
    return _pack(np.union1d(_unpack(packed), ids))


def _pack(ids: np.ndarray) -> str:
    return base64.b64encode(np.sort(ids).astype("<u8").tobytes()).decode()


def _unpack(packed: str) -> np.ndarray:
    return np.frombuffer(base64.b64decode(packed), "<u8")
