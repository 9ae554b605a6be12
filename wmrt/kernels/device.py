"""What the search loop needs of a CPU or a GPU."""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from wmrt.kernels.costs import Term

# The kernels' own arrays have these sizes.
MAX_SAMPLES = 4096
MAX_HORIZON = 128

Buffer = Any  # has `shape`; `[:rows]` and `reshape` give views


@dataclass(frozen=True)
class Population:
    """The search's buffers, for N environments, H observed frames and T blocks of width A.

    Candidate s of environment n is row s·N + n, so a smaller population is a prefix of the rows.
    """

    keys: Buffer  # (N, 3) uint64: seed, scenario, replan
    latents: Buffer  # (N, H + 1, D): the observed frames', then the goal's
    past: Buffer  # (N, H − 1, A)
    colour: Buffer  # (T, T)
    mean: Buffer  # (N, T, A)
    std: Buffer  # (N, T, A)
    elites: Buffer  # (N, most elites, T, A), best first
    elite_costs: Buffer  # (N, most elites)
    observed: Buffer  # (rows, H, D)
    actions: Buffer  # (rows, H − 1 + T, A)
    path: Buffer  # (rows, T, D)
    states: Buffer  # (rows, T, W), read out from the path; W is 0 if the cost needs none
    seen_states: Buffer  # (N, H + 1, W), read out from `latents`
    goals: Buffer  # (rows, V, D): the goal's, for each point of the path. V is T, or 0 if the cost needs none
    values: Buffer  # (rows, V): the blocks from each point to the goal
    present: Buffer  # (N, D): the last observed latent
    goal: Buffer  # (N, D)
    start_values: Buffer  # (N,): the blocks between those two
    costs: Buffer  # (rows,)


@dataclass(frozen=True)
class Modes:
    """The buffers of a search over the K modes of an action prior. A plan is P floats: steps of d actions.

    `sample` and `refit` then work on a population of one block of width K, whose actions are the `draws`.
    """

    basis: Buffer  # (K, P)
    inverse: Buffer  # (P, K)
    limits: Buffer  # (3 + L, d): the largest change, then rows as in `sample`'s bounds
    base: Buffer  # (N, P): the prior's mean
    last: Buffer  # (N, d): the action before the plan
    proposed: Buffer  # (N, T, A)
    centre: Buffer  # (N, K): the proposal's coefficients, or zeros
    mean: Buffer  # (N, 1, K)
    draws: Buffer  # (rows, 1, K)
    actions: Buffer  # as in `Population`
    costs: Buffer


class Device(Protocol):
    def empty(self, shape: tuple[int, ...], dtype: type = np.float32) -> Buffer: ...

    def write(self, buffer: Buffer, array: np.ndarray) -> None: ...

    def read(self, buffer: Buffer) -> np.ndarray: ...

    def spread(self, state: Population) -> None:
        """Give every row its environment's latents and past actions, and set `present` and `goal`."""

    def sample(
        self,
        state: Population,
        samples: int,
        iteration: int,
        with_mean: bool,
        kept: int,
        rescale: bool,
        bounds: Buffer,
    ) -> None:
        """Fill the slots with the mean, the `kept` best elites, then draws, and clear their costs.

        They are clamped between the first two rows of `bounds`, (2 + L, A). A dimension that has values in
        the other rows, and not NaN, goes to the nearest of them.
        """

    def project(self, modes: Modes, reach: float) -> None:
        """Set the centre and the mean to the proposal's coefficients, each within `reach` of 0."""

    def expand(self, modes: Modes, samples: int, penalty: float) -> None:
        """Turn draws into actions. Each cost starts as `penalty` × its squared distance from the centre."""

    def limit(self, modes: Modes, samples: int) -> None:
        """Keep each action within the largest change of the one before, and within the bounds.

        A plan that starts outside them goes no further out. A discrete dimension takes the nearest value
        that it can reach.
        """

    def cost(self, state: Population, samples: int, term: Term) -> None:
        """Add a term, whose table is a buffer, to each row's cost."""

    def refit(
        self, state: Population, samples: int, elites: int, momentum: float, temperature: float
    ) -> None:
        """Keep the best candidates, and fit the mean and std to them. Ties go to the lower slot, NaN last.

        One elite has no spread, and leaves the std as it is. So does a `temperature` above 0, which is MPPI's
        update: it weights the elites in the mean by the softmax of −cost / temperature.
        """
