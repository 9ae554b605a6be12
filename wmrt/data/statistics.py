"""Statistics of recorded vectors that a few wild readings cannot move."""

import numpy as np

from wmrt.errors import Error

TAIL = 0.01  # at most this share of a dimension's rows, or else three, can be glitches on each side
LEAST_ROWS = 20
MOST_VALUES = 16  # a dimension with no more distinct values is discrete...
ROWS_A_VALUE = 8  # ...if it has this many rows for each


def finite_rows(values: np.ndarray, what: str) -> np.ndarray:
    """The rows of (rows, width) with no NaN or infinity."""
    finite = values[np.isfinite(values).all(axis=1)]
    if not len(finite):
        raise Error(f"There are no usable {what}: each row has a NaN, or each episode has a single step.")
    return finite


def moments(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Mean and standard deviation of each column. A constant column gets 1, so it z-scores to 0."""
    mean, std = values.mean(axis=0, dtype=np.float64), values.std(axis=0, dtype=np.float64)
    return mean, np.where(std > 1e-7 * np.abs(mean) + 1e-12, std, 1.0)


def few_values(values: np.ndarray) -> tuple[float, ...]:
    """The values of a discrete dimension, such as a button or a gripper. Empty for a continuous one."""
    if len(np.unique(values[:4096])) > MOST_VALUES:
        return ()
    distinct = np.unique(values)
    return tuple(distinct.tolist()) if len(distinct) <= min(MOST_VALUES, len(values) / ROWS_A_VALUE) else ()


def glitches(values: np.ndarray) -> np.ndarray:
    """Which of (rows, width) values are wild.

    A dimension's bulk is all but its two tails. A value is far if an empty stretch of twice the bulk's range
    lies between them. A far value is a glitch unless it looks like a command: see `_is_command`.
    """
    rows, wild = np.flatnonzero(np.isfinite(values).all(axis=1)), np.zeros(values.shape, bool)
    if len(rows) < LEAST_ROWS:
        return wild
    finite, tail = values[rows].astype(np.float64), max(3, int(TAIL * len(rows)))
    ordered = np.sort(finite, axis=0)
    ranges = ordered[-1 - tail] - ordered[tail]
    for dim, own_range in enumerate(ranges):
        for side in (1, -1):
            outer = side * ordered[::side, dim][-1 - tail :]  # from the bulk's edge outwards
            gaps = np.flatnonzero(np.diff(outer) > 2 * own_range)
            if not len(gaps):
                continue
            beyond = side * finite[:, dim] - outer[0]
            far = np.flatnonzero(beyond > outer[gaps[0]] - outer[0])
            sizes = np.unique(beyond[far])[::-1]
            commands = (x for x in sizes if _is_command(x, beyond[far], rows[far], own_range, ranges.max()))
            wild[rows[far], dim] = beyond[far] > next(commands, 0)
    return wild


def _is_command(size: float, sizes: np.ndarray, rows: np.ndarray, own_range: float, widest: float) -> bool:
    """Whether a value that lies `size` beyond the bulk is real, such as a gripper that seldom closes.

    `sizes` and `rows` are those of all the far values on its side. On the scale of the other dimensions, it
    is real if it recurs or if its dimension is otherwise constant. Up to 500 times that scale, it must recur
    in a constant dimension, or be held for three steps on two occasions.
    """
    alike = rows[(size / 2 <= sizes) & (sizes <= 2 * size)]
    recurs, constant = len(alike) >= 3, own_range == 0
    if size <= 2 * max(widest, 0.5) and (recurs or constant):
        return True
    runs = np.diff(np.flatnonzero(np.r_[True, np.diff(alike) > 1, True]))
    return size <= 500 * max(widest, 1) and ((recurs and constant) or int((runs >= 3).sum()) >= 2)
