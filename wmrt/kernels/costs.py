"""The built-in costs as arrays: the twins of cost.cu's kernels. They run on NumPy, and on torch for Adam."""

from collections.abc import Callable
from typing import Any, NamedTuple

Array = Any
LAST, MEAN, NEAREST = range(3)  # which points of the path a distance counts


class Rollouts(NamedTuple):
    """Candidates, with any leading axes that broadcast together. Actions and states are normalised."""

    path: Array  # (..., T, D): the predicted latents
    goal: Array  # (..., D)
    actions: Array  # (..., H − 1 + T, A): the past blocks, then the planned ones
    states: Array  # (..., T, W): read out from the path
    start: Array  # (..., W): read out from the present latent
    values: Array = None  # (..., T): the blocks from each point of the path to the goal
    start_value: Array = None  # (...): and from the present latent


class Term(NamedTuple):
    """One launch of a kernel, which adds `weight` times its cost to each row's."""

    kernel: str
    weight: float
    mode: int
    table: Array  # (rows, width) of constants


def _distance(xp: Any, points: Array, target: Array, scale: Array, mode: int) -> Array:
    gaps = points[..., -1, :] - target if mode == LAST else points - target[..., None, :]
    squares = xp.square(gaps if scale is None else gaps * scale).sum(-1)
    if mode == LAST:
        return squares
    return xp.amin(squares, -1) if mode == NEAREST else squares.mean(-1)


def goal_cost(xp: Any, rollouts: Rollouts, mode: int, table: Array) -> Array:
    return _distance(xp, rollouts.path, rollouts.goal, None, mode)


def target_cost(xp: Any, rollouts: Rollouts, mode: int, table: Array) -> Array:
    """`table` has the target, and a scale that is 0 for a dimension that does not count."""
    return _distance(xp, rollouts.states, table[0], table[1], mode)


def value_cost(xp: Any, rollouts: Rollouts, mode: int, table: Array) -> Array:
    """`table` has the value up to which the goal's distance counts, then the pace and a lag's weight."""
    (reach, pace, weight), start = table[0], rollouts.start_value
    due = start[..., None] - pace * xp.ones_like(rollouts.values).cumsum(-1)
    lag = (rollouts.values - due).clip(0).mean(-1)
    return xp.where(start <= reach, goal_cost(xp, rollouts, mode, table), weight * lag)


def _steps(rollouts: Rollouts, dim: int) -> tuple[Array, int]:
    """Every action, (..., steps, dim), and how many of them are planned."""
    actions = rollouts.actions
    return actions.reshape(*actions.shape[:-2], -1, dim), rollouts.path.shape[-2] * actions.shape[-1] // dim


def effort_cost(xp: Any, rollouts: Rollouts, mode: int, table: Array) -> Array:
    """`table` has the action that takes no effort."""
    steps, planned = _steps(rollouts, table.shape[1])
    return xp.square(steps[..., -planned:, :] - table[0]).mean((-2, -1))


def smooth_cost(xp: Any, rollouts: Rollouts, mode: int, table: Array) -> Array:
    """The change from the last past action counts too. `table` gives only the width of an action."""
    steps, planned = _steps(rollouts, table.shape[1])
    changes = (steps[..., 1:, :] - steps[..., :-1, :])[..., -planned:, :]
    return xp.square(changes).sum((-2, -1)) / (planned * table.shape[1])


def keep_out_cost(xp: Any, rollouts: Rollouts, mode: int, table: Array) -> Array:
    """The depth in the box of `table`, summed over `mode` points from each state to the next."""
    states = rollouts.states
    start = xp.broadcast_to(rollouts.start[..., None, :], states[..., :1, :].shape)
    before, total = xp.concatenate([start, states[..., :-1, :]], -2), 0
    for point in range(1, mode + 1):
        places = before + (states - before) * (point / mode)
        depths = xp.amin(xp.minimum(places - table[0], table[1] - places), -1)
        total = total + depths.clip(0).sum(-1)
    return total


def keep_in_cost(xp: Any, rollouts: Rollouts, mode: int, table: Array) -> Array:
    """How far the states go beyond the box of `table`, or beyond a start that lies outside it, summed."""
    states, start = rollouts.states, rollouts.start[..., None, :]
    beyond = xp.maximum(xp.minimum(table[0], start) - states, states - xp.maximum(table[1], start))
    return beyond.clip(0).sum((-2, -1))


TWINS: dict[str, Callable[[Any, Rollouts, int, Array], Array]] = {
    each.__name__: each
    for each in (goal_cost, value_cost, target_cost, effort_cost, smooth_cost, keep_out_cost, keep_in_cost)
}
