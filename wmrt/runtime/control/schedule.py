"""The replan schedule: when a control loop plans, and with which horizon."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import ceil, gcd
from numbers import Integral
from typing import NamedTuple

from wmrt.errors import Error


class Replan(NamedTuple):
    horizon: int  # blocks to plan
    steps: int  # actions to execute before the next replan
    continues: bool  # whether the previous plan had the same deadline, and so is a warm start


@dataclass(frozen=True)
class Schedule:
    """The first plan sets a deadline, `horizon` blocks away, and later plans shrink to meet it.

    The usual cost is that of a plan's last latent, so replanning with a fixed horizon would postpone the
    arrival indefinitely. At the deadline a new one is set. `every=None` executes each plan whole.
    """

    horizon: int
    frameskip: int
    every: int | None = None

    def __post_init__(self) -> None:
        span = self.plan_steps
        if self.every is not None and not (isinstance(self.every, Integral) and 1 <= self.every <= span):
            raise Error(f"A plan has {span} steps, so replan every 1 to {span}; got {self.every!r}.")

    @property
    def plan_steps(self) -> int:
        """The number of actions in a plan with the full horizon."""
        return self.horizon * self.frameskip

    def at(self, step: int) -> Replan:
        """Return the replan that is due `step` steps after the first."""
        span = self.plan_steps
        remaining = span - step % span
        return Replan(ceil(remaining / self.frameskip), min(self.every or span, remaining), remaining < span)

    def compute_chunk_length(self, history: int) -> int:
        """Return the largest step count whose multiples include every step whose observation a plan reads."""
        length = gcd(self.at(0).steps, self.plan_steps)
        return length if history == 1 else gcd(length, self.frameskip)

    def replans(self, history: int, postponed: bool = False) -> Iterator[tuple[int, Replan]]:
        """Yield every kind of replan that a loop makes, with its frame count, which grows to `history`.

        If deadlines may be `postponed`, any replan may have the full horizon.
        """
        step = 0
        while step < (history - 1 + 2 * self.horizon) * self.frameskip:
            frame_count = min(history, step // self.frameskip + 1)
            yield frame_count, self.at(step)
            if postponed:
                yield frame_count, self.at(step)._replace(horizon=self.horizon)
            step += self.at(step).steps
