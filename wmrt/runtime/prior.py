"""The action prior: how the recordings move, as a Gaussian over plans given the last two actions."""

from collections.abc import Mapping
from functools import lru_cache
from itertools import zip_longest
from typing import NamedTuple

import numpy as np

from wmrt.errors import Error
from wmrt.model.regression import Regression
from wmrt.network.ops import scope
from wmrt.spec import Spec

KEPT_VARIANCE = 0.999  # the share that a plan's modes must hold
REACH = 4.0  # of a mode's coefficient, in standard deviations
PULL = 0.0125  # the cost, for each dimension of the latent, of straying as far as the recordings usually do
SENSOR_MARGIN = 2.0  # standard deviations beyond its recorded range, after which a reading is no position
ROUNDING = 0.999  # of the largest change, so that no conversion of units goes past it


def leading_modes(modes: np.ndarray) -> np.ndarray:
    """The fewest orthogonal rows with nearly the covariance `modes.T @ modes`. There is always one."""
    _, sizes, directions = np.linalg.svd(modes, full_matrices=False)
    count = np.searchsorted(np.cumsum(sizes**2), KEPT_VARIANCE * (sizes**2).sum()) + 1
    kept = sizes[:count, None] * directions[:count]
    return kept * np.sign(np.take_along_axis(kept, abs(kept).argmax(1)[:, None], 1))  # LAPACK's signs vary


class Span(NamedTuple):
    """The prior over plans of one length, in normalised actions. A plan is flat: (steps * dim,)."""

    carry: np.ndarray  # (3, steps, dim): the mean's share of the action before last, of the last, and of 1
    basis: np.ndarray  # (K, steps * dim)
    inverse: np.ndarray  # (steps * dim, K)

    def mean(self, last: np.ndarray) -> np.ndarray:
        """The last two actions, (N, 2, dim), to the plans that would usually follow."""
        return ((self.carry[:2] * last[:, :, None]).sum(1) + self.carry[2]).reshape(len(last), -1)

    def coefficients(self, plans: np.ndarray, mean: np.ndarray) -> np.ndarray:
        """Those of the nearest that the prior allows to each of (N, S, steps * dim)."""
        return ((plans - mean[:, None]) @ self.inverse).clip(-REACH, REACH)


class Prior:
    def __init__(self, spec: Spec, arrays: Mapping[str, np.ndarray]) -> None:
        assert spec.motion is not None
        self.spec, self.motion, self._own = spec, spec.motion, scope(arrays, "prior")
        self.absolute, self.span = np.array(self.motion.absolute), lru_cache(32)(self._span)
        self.needs_latent = bool((self.absolute & ~np.array(self.motion.sensed)).any())
        if "modes" not in self._own or self.needs_latent != ("seen.weights" in self._own):
            raise Error("This model's `motion` is not the one that its action prior was fitted for.")
        space = spec.actions
        discrete = [bool(each) for each in space.allowed]
        self.max_change = np.multiply(self.motion.max_change, np.where(discrete, 1 / ROUNDING, ROUNDING))
        self._is_sensed = np.array(self.motion.sensed)
        # One wild reading discredits its whole vector, as when that is in other units.
        column_vectors = np.repeat(np.arange(len(spec.vectors)), [vector.dim for vector in spec.vectors])
        followed_columns = self._own["follows"].astype(int)[self._is_sensed]
        self._checked_columns = np.isin(column_vectors, column_vectors[followed_columns])
        ranges = np.full((2, spec.vector_dim), [[-np.inf], [np.inf]])
        if spec.familiar:
            ranges = np.array([spec.familiar.low, spec.familiar.high])
        self._lowest_readings = ranges[0, self._checked_columns] - SENSOR_MARGIN
        self._highest_readings = ranges[1, self._checked_columns] + SENSOR_MARGIN

    def _span(self, horizon: int, colour: bytes) -> Span:
        """A plan that is longer than the fitted stretch is several, each going on from the one before."""
        steps, fitted = horizon * self.spec.frameskip, self._own["carry"].astype(float)
        parts = np.concatenate([fitted, self._own["modes"]])
        while parts.shape[1] < steps:
            carried = fitted[0] * parts[:, -2:-1] + fitted[1] * parts[:, -1:]
            carried[2] += fitted[2]
            fresh = np.pad(self._own["modes"], ((0, 0), (parts.shape[1], 0), (0, 0)))
            parts = np.concatenate([np.concatenate([parts, carried], 1), fresh])
        basis = leading_modes(parts[3:, :steps].reshape(len(parts) - 3, -1))
        matrix = np.frombuffer(colour, np.float32).reshape(horizon, horizon)
        if matrix[0, 1:].any():  # the solver's coloured noise takes the place of white
            root = (basis / np.linalg.norm(basis, axis=1, keepdims=True).clip(1e-12)).T @ basis
            basis = leading_modes((matrix @ root.reshape(horizon, -1)).reshape(root.shape))
        inverse = basis.T / np.square(basis).sum(1).clip(1e-12)
        return Span(*(np.ascontiguousarray(each, np.float32) for each in (parts[:3, :steps], basis, inverse)))

    def limits(self) -> np.ndarray:
        """Normalised, (3 + L, dim): the largest change, the bounds, then each discrete dimension's values."""
        space = self.spec.actions
        values = np.reshape(list(zip_longest(*space.allowed, fillvalue=np.nan)), (-1, space.dim))
        bounds = space.normalise(np.concatenate([[space.low, space.high], values]))
        return np.concatenate([[self.max_change / space.std], bounds]).astype(np.float32)

    def at_rest(self, vectors: np.ndarray | None, latents: np.ndarray | None) -> np.ndarray:
        """Return the action that a plan from rest continues, from normalised sensors or latents."""
        targets = np.zeros(self.spec.actions.dim)
        if self.needs_latent:
            assert latents is not None
            targets = Regression.of(self._own, "seen")(latents)
        if any(self.motion.sensed):
            assert vectors is not None
            targets = np.where(self.motion.sensed, self._read_sensors(vectors), targets)
        return self.start(self.hold(self.spec.actions.snap(self.spec.actions.denormalise(targets))))

    def measure_positions(self, vectors: np.ndarray | None) -> np.ndarray | None:
        """Return the positions that sensors measure, (action_dim,) in the data's units, with NaN elsewhere.

        Args:
            vectors: One observation's normalised sensors.

        Returns:
            None if no position has a sensor, or if a reading is NaN or far outside its recorded range.
        """
        if vectors is None or not self._is_sensed.any():
            return None
        readings = vectors[self._checked_columns]
        if not ((readings >= self._lowest_readings) & (readings <= self._highest_readings)).all():
            return None
        return np.where(self._is_sensed, self.spec.actions.denormalise(self._read_sensors(vectors)), np.nan)

    def estimate_positions(self, latent: np.ndarray | None) -> np.ndarray:
        """Return the positions that no sensor measures, as estimated from `latent`, with NaN elsewhere."""
        assert latent is not None
        estimate = self.spec.actions.denormalise(Regression.of(self._own, "seen")(latent))
        return np.where(self.absolute & ~self._is_sensed, estimate, np.nan)

    def _read_sensors(self, vectors: np.ndarray) -> np.ndarray:
        gain, offset = self._own["scale"]
        return vectors[..., self._own["follows"].astype(int)] * gain + offset

    def hold(self, last: np.ndarray) -> np.ndarray:
        """Return the action that stays still after `last`: the same positions, and 0 in other dimensions."""
        return np.where(self.absolute, last, np.float32(0))

    def start(self, last: np.ndarray) -> np.ndarray:
        """`last` as plans go on from it. A target may lie out of bounds, but a speed may not."""
        return np.where(self.absolute, last, self.spec.actions.clip(last))

    def allow(self, actions: np.ndarray, last: np.ndarray) -> np.ndarray:
        """Return `actions` within the bounds, or no further outside them than `last`."""
        last = self.start(last)
        inside = self.spec.actions.clip(actions)
        return self.spec.actions.snap(actions.clip(np.minimum(inside, last), np.maximum(inside, last)))
