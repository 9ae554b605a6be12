"""Hashes of short segments of an episode's actions, by which any cut of the episode is recognised.

A token is a run of equal actions. A segment is a few consecutive tokens, enough that no independent episode
has them too: one for continuous actions, and more for a keyboard's, for saturated ones or at a rest pose.
A split stores a sample of its episodes' segments, and every segment of another episode is looked up there.
"""

import math
from functools import cached_property

import numpy as np

from wmrt.data.dataset import Dataset

SAMPLE_STRIDE = 7  # rows between stored segments; a prime, so that subsampled episodes keep some
MAX_SAMPLE_COUNT = 1 << 18  # the stride grows to stay near this, which is 2.8 MB in a spec

SEGMENT_LENGTHS = (1, 2, 4, 8, 16, 32, 64)  # in tokens
MAX_COPY_COUNT = 3  # a segment that occurs more often, such as a homing motion, identifies no episode
MAX_FALSE_MATCH_RATE = 0.005  # the estimated share of independent episodes that may match by chance

_OVERLAP_FACTOR = 4  # a repeat that is this many times a segment's length is a copy, and not chance
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def _mix_bits(values: np.ndarray) -> np.ndarray:
    """Return SplitMix64's output function of uint64 `values`. Splits store its results: never change it."""
    values = values + _MULTIPLIER
    values = (values ^ (values >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> 27)) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> 31)


def _hash_rows(actions: np.ndarray) -> np.ndarray:
    """Return a hash of each float32 row that does not depend on the order of its dimensions."""
    hashes = np.zeros(len(actions), np.uint64)
    for values in actions.T:
        canonical = np.nan_to_num(values) + np.float32(0)  # so that −0 is 0
        hashes += _mix_bits(canonical.view(np.uint32).astype(np.uint64))
    return hashes


class SegmentIndex:
    """The tokens of some episodes of a dataset."""

    def __init__(self, dataset: Dataset, episodes: np.ndarray | None = None) -> None:
        """Index `episodes`, or all of them. Of several copies of an episode, one is hashed."""
        self._episode_ids = dataset.episode_ids
        episodes = np.arange(len(dataset.lengths)) if episodes is None else episodes
        distinct = episodes[np.sort(np.unique(self._episode_ids[episodes], return_index=True)[1])]
        rows = dataset.starts(1, distinct)  # an episode's last action is never used
        row_episodes, steps = dataset.locate(rows)
        row_hashes = _hash_rows(dataset.actions[rows])
        starts = np.flatnonzero((steps == 0) | (row_hashes != np.roll(row_hashes, 1)))
        self._run_lengths = np.diff(starts, append=len(rows))
        self._steps = steps[starts]
        self._episodes = row_episodes[starts]
        self._episode_count = len(distinct)
        episode_ends = np.searchsorted(self._episodes, self._episodes, side="right")
        self._remaining_tokens = episode_ends - np.arange(len(starts))
        stride = max(SAMPLE_STRIDE, math.ceil(len(rows) / MAX_SAMPLE_COUNT))
        is_short = dataset.lengths[self._episodes] < 3 * SAMPLE_STRIDE
        self._strides = np.where(is_short, stride // SAMPLE_STRIDE, stride)
        self._tokens = _mix_bits(_mix_bits(row_hashes[starts]) + self._run_lengths.astype(np.uint64))
        # By segment length. A single token's hash omits its run length, which a cut may change.
        self._hashes = {1: row_hashes[starts]}
        self._counts: dict[int, np.ndarray] = {}

    def _get_hashes(self, length: int) -> np.ndarray:
        """Return the hash of the segment that starts at each token. `length` is a power of 2."""
        if length not in self._hashes:
            halves = self._tokens if length == 2 else self._get_hashes(length // 2)
            self._hashes[length] = _mix_bits(halves) + np.roll(halves, -(length // 2))
        return self._hashes[length]

    def _get_counts(self, length: int) -> np.ndarray:
        """Return how often the segment at each token occurs, or 0 where it would cross its episode's end."""
        if length not in self._counts:
            fits = self._remaining_tokens >= length
            _, inverse, counts = np.unique(
                self._get_hashes(length)[fits], return_inverse=True, return_counts=True
            )
            self._counts[length] = np.zeros(len(fits), np.int32)
            self._counts[length][fits] = counts[inverse]
        return self._counts[length]

    def _estimate_false_match_rate(self, length: int, max_copy_count: int) -> float:
        """Return how many stored segments an independent episode would match, by leaving one out."""
        counts = self._get_counts(length)
        positions = np.flatnonzero((counts > 1) & (counts <= max_copy_count + 1))
        if not len(positions):
            return 0.0
        overlap_length = _OVERLAP_FACTOR * length
        copies_before = np.r_[0, np.cumsum(self._get_counts(overlap_length) > 1)]
        earliest = np.maximum(positions + length - overlap_length, 0)
        by_chance = positions[copies_before[positions + 1] == copies_before[earliest]]
        sampled_copies = (counts[by_chance] - 1) * self._run_lengths[by_chance] / self._strides[by_chance]
        return np.minimum(sampled_copies, 1).sum() / self._episode_count

    @cached_property
    def _sample(self) -> tuple[np.ndarray, np.ndarray]:
        """The episode and the hash of each sampled segment, at the shortest length that identifies it."""
        max_copy_count = min(MAX_COPY_COUNT, max(1, self._episode_count // 2))
        pending = np.flatnonzero(
            -self._steps % self._strides < self._run_lengths
        )  # the tokens of the sampled rows
        episodes = [np.empty(0, np.int64)]
        hashes = [np.empty(0, np.uint64)]
        for length in SEGMENT_LENGTHS:
            pending = pending[self._remaining_tokens[pending] >= length]
            if not len(pending):
                break
            if (
                length == SEGMENT_LENGTHS[-1]
                or self._estimate_false_match_rate(length, max_copy_count) <= MAX_FALSE_MATCH_RATE
            ):
                is_rare = self._get_counts(length)[pending] <= max_copy_count
                episodes.append(self._episodes[pending[is_rare]])
                hashes.append(self._get_hashes(length)[pending[is_rare]])
                pending = pending[~is_rare]
        return np.concatenate(episodes), np.concatenate(hashes)

    def sample_hashes(self, episodes: np.ndarray) -> np.ndarray:
        """Return the sorted hashes of the segments that stand for `episodes`."""
        owners, hashes = self._sample
        return np.unique(hashes[np.isin(self._episode_ids[owners], self._episode_ids[episodes])])

    def find_episodes(self, stored_hashes: np.ndarray, episodes: np.ndarray) -> np.ndarray:
        """Return those of the indexed `episodes` that have one of the sorted `stored_hashes`."""
        ids = self._episode_ids
        tokens = np.flatnonzero(np.isin(ids, ids[episodes])[self._episodes])
        is_found = np.zeros(len(tokens), bool)
        for length in SEGMENT_LENGTHS if len(stored_hashes) else ():
            hashes = self._get_hashes(length)[tokens]
            nearest = stored_hashes.take(np.searchsorted(stored_hashes, hashes), mode="clip")
            is_found |= (nearest == hashes) & (self._remaining_tokens[tokens] >= length)
        return episodes[np.isin(ids[episodes], ids[self._episodes[tokens[is_found]]])]
