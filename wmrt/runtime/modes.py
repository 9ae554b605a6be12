"""The part of a search that draws from the action prior: it searches the coefficients of its modes."""

from dataclasses import replace

import numpy as np

from wmrt.kernels.device import Modes, Population
from wmrt.kernels.host import limited
from wmrt.runtime.backends.base import Backend
from wmrt.runtime.prior import PULL, REACH, Prior
from wmrt.runtime.solvers import CEM


class ModeSearch:
    """Where the recordings are predictable, the model has seen little else, so the search strays less."""

    def __init__(self, backend: Backend, prior: Prior, solver: CEM, state: Population) -> None:
        self._device, self._limits = backend.device, prior.limits()
        self._span = span = prior.span(solver.horizon, solver.colour().tobytes())
        (count, plan), (envs, *self._plan_shape), empty = (
            span.basis.shape,
            state.mean.shape,
            backend.device.empty,
        )
        spread = prior.motion.spread if solver.proposal else 1.0
        self.std = min(solver.initial_std, spread)
        self.penalty = PULL * prior.spec.architecture.latent_dim / (count * spread**2)
        self.bounds = np.full((2, count), [[-REACH], [REACH]], np.float32)
        self.drawn = replace(
            state,
            past=empty((envs, 0, count)),
            colour=backend.upload(np.ones((1, 1), np.float32)),
            mean=empty((envs, 1, count)),
            std=empty((envs, 1, count)),
            elites=backend.upload(np.zeros((envs, state.elites.shape[1], 1, count), np.float32)),
            actions=empty((len(state.actions), 1, count)),
        )
        self.buffers = Modes(
            basis=backend.upload(span.basis),
            inverse=backend.upload(span.inverse),
            limits=backend.upload(self._limits),
            base=empty((envs, plan)),
            last=empty((envs, prior.spec.actions.dim)),
            proposed=state.mean,
            centre=backend.upload(np.zeros((envs, count), np.float32)),
            mean=self.drawn.mean,
            draws=self.drawn.actions,
            actions=state.actions,
            costs=state.costs,
        )

    def pose(self, last: np.ndarray, warm: np.ndarray) -> np.ndarray:
        """Go on from the `last` two actions. Returns the `warm` plans as coefficients."""
        self._base, self._last = self._span.mean(last), last[:, 1]
        self._device.write(self.buffers.base, self._base)
        self._device.write(self.buffers.last, self._last)
        return self._span.coefficients(warm.reshape(*warm.shape[:2], self._base.shape[1]), self._base)[
            :, :, None
        ]

    def plans(self, elites: np.ndarray, costs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The elites as blocks of actions, and the best one's cost without the penalty."""
        draws = np.ascontiguousarray(elites[:, :, 0])
        steps = (draws @ self._span.basis + self._base[:, None]).reshape(
            *draws.shape[:2], -1, self._last.shape[1]
        )
        plans = limited(steps, self._last[:, None], self._limits).reshape(*draws.shape[:2], *self._plan_shape)
        strayed = np.square(draws[:, 0] - self._device.read(self.buffers.centre)).sum(-1)
        return plans, costs - self.penalty * strayed
