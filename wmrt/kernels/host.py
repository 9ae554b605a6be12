"""The solver's steps in NumPy. An environment's arithmetic never depends on the others'."""

from typing import Any

import numpy as np

from wmrt.kernels.costs import TWINS, Array, Rollouts, Term
from wmrt.kernels.device import Modes, Population


def normals(keys: np.ndarray, iteration: int, count: int) -> np.ndarray:
    """(N, count) standard normals, each row a function of its (seed, scenario, replan) and `iteration`.

    Each 64-bit word of Philox 4x64-10 gives two, by Box–Muller on the top 24 bits of its halves.
    """
    words = np.empty((len(keys), (count + 1) // 2), np.uint64)
    for row, key in zip(words, keys, strict=True):
        counter = np.array([0, iteration, key[2], 0], np.uint64)
        row[:] = np.random.Philox(key=key[:2], counter=counter).random_raw(len(row))
    high, low = ((words >> 40).astype(np.float32), (words >> 8 & 0xFFFFFF).astype(np.float32))
    radius = np.sqrt(-2 * np.log((high + 1) * 2.0**-24))
    angle = low * np.float32(2 * np.pi * 2.0**-24)
    return np.stack([radius * np.cos(angle), radius * np.sin(angle)], -1).reshape(len(keys), -1)[:, :count]


def confine(blocks: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """The nearest (..., A) blocks that `bounds` allows: see `Device.sample`."""
    blocks = blocks.clip(*bounds[:2])
    if len(bounds) == 2:
        return blocks
    nearest, least = blocks, np.full(blocks.shape, np.inf, np.float32)
    for values in bounds[2:]:
        closer = abs(blocks - values) < least  # false for NaN
        nearest, least = np.where(closer, values, nearest), np.where(closer, abs(blocks - values), least)
    return nearest


def limited(plans: Array, last: Array, limits: Array, xp: Any = np) -> Array:
    """Plans, (..., steps, dim), as `Device.limit` leaves them, in NumPy or in torch."""
    change, values = limits[0], limits[3:]
    low, high = xp.minimum(limits[1], last), xp.maximum(limits[2], last)
    plans, steps = plans.clip(low[..., None, :], high[..., None, :]), []
    changes = abs(plans[..., 1:, :] - plans[..., :-1, :]), abs(plans[..., 0, :] - last)
    if not len(values) and all((each <= change).all() for each in changes):
        return plans
    for step in xp.moveaxis(plans, -2, 0):
        nearest = value = xp.minimum(xp.maximum(step, last - change), last + change)
        least = xp.full_like(value, np.inf)
        for allowed in values:
            gap = abs(value - allowed) + 1e6 * abs(allowed - last) * (abs(allowed - last) > change)
            nearest, least = xp.where(gap < least, allowed, nearest), xp.fmin(gap, least)
        steps.append(last := nearest)
    return xp.stack(steps, -2)


def _planned(modes: Modes, samples: int) -> np.ndarray:
    """A view of the candidates' own actions, (samples, N, P)."""
    envs, plan = modes.base.shape
    return modes.actions[: samples * envs].reshape(samples, envs, -1)[..., -plan:]


def _slots(state: Population, buffer: np.ndarray, samples: int | None = None) -> np.ndarray:
    """A view of rows as (samples, N, ...)."""
    envs = len(state.keys)
    return buffer.reshape(len(buffer) // envs, envs, *buffer.shape[1:])[:samples]


def _weighted(elites: np.ndarray, costs: np.ndarray, temperature: float) -> np.ndarray:
    """The best has a weight of 1 whatever its cost, and one whose cost is NaN has none."""
    with np.errstate(all="ignore"):
        weights = np.nan_to_num(np.exp((costs[:, :1] - costs) / np.float32(temperature)))
    weights[:, 0] = 1
    return (weights[..., None, None] * elites).sum(1) / weights.sum(1)[:, None, None]


class Host:
    def empty(self, shape: tuple[int, ...], dtype: type = np.float32) -> np.ndarray:
        return np.empty(shape, dtype)

    def write(self, buffer: np.ndarray, array: np.ndarray) -> None:
        buffer[...] = array

    def read(self, buffer: np.ndarray) -> np.ndarray:
        return buffer.copy()

    def spread(self, state: Population) -> None:
        _slots(state, state.observed)[:] = state.latents[:, :-1]
        _slots(state, state.actions)[:, :, : state.past.shape[1]] = state.past
        _slots(state, state.goals)[:] = state.latents[:, -1:]
        state.present[:], state.goal[:] = state.latents[:, -2], state.latents[:, -1]

    def sample(
        self,
        state: Population,
        samples: int,
        iteration: int,
        with_mean: bool,
        kept: int,
        rescale: bool,
        bounds: np.ndarray,
    ) -> None:
        envs, horizon, width = state.mean.shape
        noise = normals(state.keys, iteration, samples * width * horizon).reshape(envs, -1, horizon)
        if state.colour[0, 1:].any():
            noise = noise @ state.colour
        if rescale and horizon > 1:
            noise = noise / np.maximum(noise.std(-1, ddof=1, keepdims=True), 1e-8)
        candidates = (
            noise.reshape(envs, samples, width, horizon).transpose(1, 0, 3, 2) * state.std + state.mean
        )
        candidates[:with_mean] = state.mean
        candidates[with_mean : with_mean + kept] = state.elites[:, :kept].swapaxes(0, 1)
        _slots(state, state.actions, samples)[:, :, -horizon:] = confine(candidates, bounds)
        state.costs[: samples * envs] = 0

    def project(self, modes: Modes, reach: float) -> None:
        gaps = modes.proposed.reshape(len(modes.base), 1, -1) - modes.base[:, None]
        modes.mean[:] = (gaps @ modes.inverse).clip(-reach, reach)
        modes.centre[:] = modes.mean[:, 0]

    def expand(self, modes: Modes, samples: int, penalty: float) -> None:
        draws = modes.draws[: samples * len(modes.base)].reshape(samples, len(modes.base), -1)
        by_env = np.ascontiguousarray(draws.swapaxes(0, 1))  # so that a product is the same in any batch
        _planned(modes, samples)[:] = (by_env @ modes.basis).swapaxes(0, 1) + modes.base
        modes.costs[: samples * len(modes.base)] = penalty * np.square(draws - modes.centre).sum(-1).ravel()

    def limit(self, modes: Modes, samples: int) -> None:
        planned = _planned(modes, samples)
        steps = planned.reshape(*planned.shape[:2], -1, modes.last.shape[1])
        planned[:] = limited(steps, modes.last, modes.limits).reshape(planned.shape)

    def cost(self, state: Population, samples: int, term: Term) -> None:
        buffers = state.path, state.actions, state.states, state.values
        path, actions, states, values = (_slots(state, each, samples) for each in buffers)
        rollouts = Rollouts(
            path, state.latents[:, -1], actions, states, state.seen_states[:, -2], values, state.start_values
        )
        with np.errstate(all="ignore"):  # a cost that is not finite ranks last
            costs = TWINS[term.kernel](np, rollouts, term.mode, term.table)
            _slots(state, state.costs, samples)[:] += np.float32(term.weight) * costs

    def refit(
        self, state: Population, samples: int, elites: int, momentum: float, temperature: float
    ) -> None:
        envs, horizon, _ = state.mean.shape
        costs = _slots(state, state.costs, samples)
        chosen = costs.T.argsort(kind="stable")[:, :elites], np.arange(envs)[:, None]
        state.elite_costs[:, :elites] = costs[chosen]
        state.elites[:, :elites] = _slots(state, state.actions)[:, :, -horizon:][chosen]
        best = state.elites[:, :elites]
        centre = _weighted(best, state.elite_costs[:, :elites], temperature) if temperature else best.mean(1)
        state.mean[:] = momentum * state.mean + (1 - momentum) * centre
        if elites > 1 and not temperature:
            state.std[:] = momentum * state.std + (1 - momentum) * best.std(1, ddof=1)
