"""Where a dataset's episodes start and end, as each format's reader sets it."""

import numpy as np

from wmrt.data.dataset import EPISODE, STEP, Dataset
from wmrt.errors import Error


def set_episodes(dataset: Dataset, lengths: np.ndarray, offsets: np.ndarray, rows: int) -> None:
    """Validate each episode's length and first row against the file's `rows`, and store them."""
    lengths, offsets = lengths.astype(np.int64).ravel(), offsets.astype(np.int64).ravel()
    if not len(lengths):
        raise Error(f"{dataset.path} holds no episodes.")
    if len(lengths) != len(offsets):
        raise Error(f"{dataset.path} has {len(lengths)} values of ep_len and {len(offsets)} of ep_offset.")
    ends = offsets + lengths
    faulty = (lengths < 1) | (offsets < np.r_[0, ends[:-1]]) | (ends > rows)
    if faulty.any():
        at = faulty.argmax()
        raise Error(
            f"Episode {at} of {dataset.path} (ep_offset {offsets[at]}, ep_len {lengths[at]}) is empty, "
            f"overlaps the one before it, or runs past the file's {rows:,} rows."
        )
    dataset.lengths = lengths
    dataset.offsets = offsets


def set_episodes_from_index(dataset: Dataset) -> None:
    """Find the episodes from a column that gives each row's."""
    index = dataset.column(EPISODE).ravel()
    offsets = np.flatnonzero(np.r_[True, index[1:] != index[:-1]][: len(index)])
    set_episodes(dataset, np.diff(offsets, append=len(index)), offsets, len(index))
    ordered = len(np.unique(index[offsets])) == len(offsets)
    if ordered and dataset.find(STEP):
        ordered = (np.diff(dataset.column(STEP).ravel())[dataset.starts(1)] == 1).all()
    if not ordered:
        raise Error(
            f"The rows of {dataset.path} are out of order, or some are missing. "
            "Each episode's steps must be consecutive: sort by episode, then by step."
        )
