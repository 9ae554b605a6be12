"""The dimension names of a LeRobot feature, from the forms that its `names` takes in published datasets."""

import math
from collections.abc import Mapping, Sequence
from itertools import product

from wmrt.data.dataset import DimensionNames


def parse_dimension_names(names: object, shape: tuple[int, ...]) -> DimensionNames | None:
    """Return one name for each value of a flattened row.

    Args:
        names: The feature's `names` in info.json: a list, nested lists, a list for each axis, a dict of
            groups, or a dict from name to index.
        shape: The shape of one row of the column.

    Returns:
        The names in row-major order, or None if `names` does not have one for each value.
    """
    flattened = _flatten_names(names)
    if len(flattened) == math.prod(shape):
        return flattened
    if isinstance(names, list):
        axes = [_flatten_names(axis) for axis in names]
        if len(shape) > 1 and tuple(map(len, axes)) == shape:
            return tuple(".".join(labels) for labels in product(*axes))
    return None


def concatenate_groups(groups: Mapping[str, Sequence[str]]) -> DimensionNames:
    """Return the names of all `groups` in order. If any name repeats, each is prefixed with its group."""
    names = tuple(name for group in groups.values() for name in group)
    if len(set(names)) == len(names):
        return names
    return tuple(f"{key}.{name}" for key, group in groups.items() for name in group)


def _flatten_names(names: object) -> DimensionNames:
    if isinstance(names, str):
        return (names,)
    if isinstance(names, list):
        return tuple(name for item in names for name in _flatten_names(item))
    if not isinstance(names, dict):
        return ()
    if all(isinstance(index, int) for index in names.values()):
        return tuple(sorted(names, key=names.__getitem__))
    return concatenate_groups({key: _flatten_names(group) for key, group in names.items()})
