"""Checking what a caller passes to the planner, and putting it in the model's terms."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from wmrt.errors import Error, first_line
from wmrt.images import check_frames, resize
from wmrt.spec import Spec, Vector

Observation = Any  # inputs by name, or a bare array for a model of one input
Arrays = dict[str, np.ndarray]


class Observed(NamedTuple):
    """The encoder's inputs, each with the same `leading` axes. They share no memory with the caller's."""

    arrays: Arrays
    leading: tuple[int, ...]

    def shaped(self, *leading: int) -> Arrays:
        return {
            name: each.reshape(*leading, *each.shape[len(self.leading) :])
            for name, each in self.arrays.items()
        }


def _numbers(values: Any, expected: str) -> np.ndarray:
    try:
        return np.asarray(values, np.float64)
    except (TypeError, ValueError, RuntimeError) as error:
        raise Error(f"{expected}: {first_line(error)}") from error


def finite(values: Any, name: str, dim: int, ranks: Sequence[int], missing: bool = False) -> np.ndarray:
    """Vectors of `dim` numbers, with any of `ranks` axes before that. With `missing`, NaN is allowed."""
    shapes = " or ".join(f"({'N, ' if rank else ''}{'K, ' if rank > 1 else ''}{dim})" for rank in ranks)
    array = _numbers(values, expected := f"{name} must be numbers with shape {shapes}")
    if array.shape[-1:] != (dim,) or array.ndim - 1 not in ranks or not array.size:
        raise Error(f"{expected}; got {array.shape}.")
    if missing:
        return np.where(abs(array) < 1e30, array, np.nan)
    if not (abs(array) < 1e30).all():
        raise Error(f"{name} holds NaN, infinite or huge values.")
    return array


def reading(
    vector: Vector, values: Any, name: str, ranks: Sequence[int], missing: bool = False
) -> np.ndarray:
    values = [values] if vector.dim == 1 and np.isscalar(values) else values
    return vector.normalise(finite(values, name, vector.dim, ranks, missing))


def observe(
    spec: Spec,
    given: Observation,
    name: str,
    ranks: Sequence[int] = (0, 1),
    goal: bool = False,
    allows_nan: bool = False,
) -> Observed:
    """`given`, with any of `ranks` leading axes. Other names are ignored. A `goal` needs only cameras.

    With `allows_nan`, sensors may read NaN.
    """
    sensors = [vector.name for vector in spec.vectors]
    labels = {each: f"{name}[{each!r}]" if isinstance(given, Mapping) else name for each in spec.inputs}
    if not isinstance(given, Mapping):
        if len(spec.cameras if goal and spec.cameras else spec.inputs) > 1:
            raise Error(f"{name} must be a dict of this model's inputs: {', '.join(spec.inputs)}.")
        given = {spec.inputs[0]: given}
    sensed = not (goal and spec.cameras) or any(each in given for each in sensors)
    if missing := [each for each in (spec.inputs if sensed else spec.cameras) if each not in given]:
        alone = (
            " A goal gives all of them, or the cameras alone." if goal and sensors and spec.cameras else ""
        )
        raise Error(
            f"{name} has no {missing[0]!r}. This model's inputs are: {', '.join(spec.inputs)}.{alone}"
        )
    frames = [
        check_frames(given[each], labels[each], tuple(3 + rank for rank in ranks)) for each in spec.cameras
    ]
    readings = [
        reading(x, given[x.name], labels[x.name], ranks, allows_nan) for x in (spec.vectors if sensed else ())
    ]
    leading, *others = {each.shape[:-3] for each in frames} | {each.shape[:-1] for each in readings}
    if others:
        raise Error(f"The inputs in {name} differ in their numbers of rows: {leading} and {others[0]}.")
    arrays = {}
    if frames:
        resized = np.stack([resize(each, spec.architecture.image_size) for each in frames], len(leading))
        arrays["frames"] = resized.reshape(*leading, *spec.frame_shape)
    if sensors:
        arrays["vectors"] = (
            np.concatenate(readings, -1) if sensed else np.zeros((*leading, spec.vector_dim), np.float32)
        )
    if frames and sensors:
        arrays["sensed"] = np.full((*leading, 1), sensed, np.float32)
    return Observed(arrays, leading)


def blocks(spec: Spec, actions: Any, name: str, leading: tuple[int | str, ...]) -> np.ndarray:
    """Actions, (*leading, steps, dim), as normalised blocks. A named axis has any length."""
    dim, frameskip = spec.actions.dim, spec.frameskip
    expected = f"{name} must be numbers with shape ({', '.join(map(str, (*leading, 'steps', dim)))})"
    array = _numbers(actions, expected)
    fits = array.ndim == len(leading) + 2 and array.shape[-1] == dim
    if not fits or any(
        size != got and not (isinstance(size, str) and got)
        for size, got in zip(leading, array.shape, strict=False)
    ):
        raise Error(f"{expected}; got {array.shape}.")
    if array.shape[-2] % frameskip:
        raise Error(f"{name} has {array.shape[-2]} steps; the model takes them {frameskip} at a time.")
    if not (abs(array) < 1e30).all():
        raise Error(f"{name} holds NaN, infinite or huge values.")
    return spec.actions.normalise(array).reshape(
        *array.shape[:-2], array.shape[-2] // frameskip, spec.block_dim
    )


def with_history(
    spec: Spec, obs: Observed, history: Observation, past_actions: Any
) -> tuple[Arrays, np.ndarray]:
    """The observations that the model reads, each (N, H, ...), and the blocks between them, (N, H − 1, A).

    History beyond the model's window has no effect, and is dropped.
    """
    envs = obs.leading[0] if obs.leading else 1
    if (history is None) != (past_actions is None):
        raise Error("Pass history and past_actions together: earlier frames, and the actions taken since.")
    if history is None:
        return obs.shaped(envs, 1), np.empty((envs, 0, spec.block_dim), np.float32)
    earlier = observe(spec, history, "history", [len(obs.leading) + 1])
    past, count = blocks(spec, past_actions, "past_actions", obs.leading), earlier.leading[-1]
    if earlier.leading[:-1] != obs.leading:
        raise Error(f"history has {earlier.leading[0]} rows, and obs has {envs}.")
    if past.shape[-2] != count:
        raise Error(
            f"{count} history frames need {count * spec.frameskip} past actions; "
            f"got {past.shape[-2] * spec.frameskip}."
        )
    first = max(0, count + 1 - spec.architecture.window)
    seen = _followed(earlier.shaped(envs, count), obs.shaped(envs, 1))
    return {name: each[:, first:] for name, each in seen.items()}, past.reshape(envs, count, -1)[:, first:]


def with_goal(spec: Spec, seen: Arrays, goal: Observation, leading: tuple[int, ...]) -> Arrays:
    """`seen` with each environment's goal after its last observation. One goal may serve a whole batch."""
    found = observe(spec, goal, "goal", range(len(leading) + 1), goal=True)
    if found.leading not in ((), leading):
        raise Error(f"goal has {found.leading[0]} images, and obs has {leading[0]}.")
    return _followed(seen, found.shaped(-1, 1))


def _followed(first: Arrays, then: Arrays) -> Arrays:
    return {
        name: np.concatenate([each, np.broadcast_to(then[name], each[:, :1].shape)], 1)
        for name, each in first.items()
    }


def noise_keys(envs: int, **counters: Any) -> np.ndarray:
    """(N, len(counters)) uint64, from one whole number, or one a row, for each counter."""
    keys = np.empty((envs, len(counters)), np.uint64)
    for column, (name, value) in zip(keys.T, counters.items(), strict=True):
        values = np.asarray(value, object)
        whole = all(isinstance(each, int | np.integer) and 0 <= each < 2**64 for each in values.flat)
        if not whole or values.shape not in ((), (envs,)):
            raise Error(f"{name} must be a whole number from 0 to 2**64 − 1, or one for each of {envs} rows.")
        column[:] = values.astype(np.uint64)
    return keys


def warm_blocks(spec: Spec, plans: Any, leading: tuple[int, ...], horizon: int, most: int) -> np.ndarray:
    """At most `most` earlier plans as (N, K, horizon, A): cut short, or continued with the mean action."""
    envs = leading[0] if leading else 1
    if plans is None:
        return np.empty((envs, 0, horizon, spec.block_dim), np.float32)
    plans = _numbers(plans, "warm_start must be numbers")
    if plans.ndim == len(leading) + 3 and plans.shape[-1] == spec.actions.dim:
        whole = np.tile(spec.actions.mean, (*plans.shape[:-2], horizon * spec.frameskip, 1))
        whole[..., : plans.shape[-2], :] = plans[..., : whole.shape[-2], :]
        plans = whole
    normalised = blocks(spec, plans, "warm_start", (*leading, "plans"))
    return normalised.reshape(envs, -1, horizon, spec.block_dim)[:, :most]


def made_up(spec: Spec, rng: np.random.Generator, *leading: int) -> Arrays:
    """Random observations, to time and to try a planner on."""
    shape = (*leading, *spec.frame_shape[-3:])
    frames = {name: rng.integers(0, 256, shape, np.uint8) for name in spec.cameras}
    return frames | {x.name: x.denormalise(rng.standard_normal((*leading, x.dim))) for x in spec.vectors}
