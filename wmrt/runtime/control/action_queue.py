"""The actions of the current plan that have not been executed, and the time until the next replan."""

from math import ceil

import numpy as np

from wmrt.runtime.control.schedule import Replan, Schedule


class ActionQueue:
    """It holds the plan together with its runners-up, which warm-start the next replan."""

    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule
        self._remaining_elites: np.ndarray | None = None  # (K, steps, action_dim)
        self._executed_steps = 0  # since the robot last held, or its deadline was postponed
        self._steps_until_replan = 0

    @property
    def has_plan(self) -> bool:
        return self._remaining_elites is not None

    @property
    def steps_until_replan(self) -> int:
        return self._steps_until_replan

    def clear(self, steps_until_replan: int = 0) -> None:
        self._remaining_elites = None
        self._executed_steps = 0
        self._steps_until_replan = steps_until_replan

    def load(self, elites: np.ndarray, restarts_deadline: bool) -> None:
        """Queue a plan's `elites`, (K, steps, action_dim)."""
        if restarts_deadline:
            self._executed_steps = 0
        self._remaining_elites = elites
        self._steps_until_replan = self.get_replan().steps

    def pop(self, step_count: int) -> np.ndarray | None:
        """Advance by `step_count` steps, and return their actions, or None if there is no plan."""
        self._steps_until_replan = max(0, self._steps_until_replan - step_count)
        elites = self._remaining_elites
        if elites is None:
            return None
        self._remaining_elites = elites[:, step_count:]
        self._executed_steps += step_count
        return elites[0, :step_count]

    def get_replan(self, delay_steps: int = 0) -> Replan:
        """Return the replan for a plan that starts in `delay_steps` steps."""
        return self.schedule.at(self._executed_steps + delay_steps)

    def split_at(self, delay_steps: int) -> tuple[np.ndarray | None, np.ndarray | None]:
        """Return the next `delay_steps` actions, and the warm start of a plan that follows them."""
        elites = self._remaining_elites
        if elites is None:
            return None, None
        warm_start = elites[:, delay_steps:] if self.get_replan(delay_steps).continues else None
        return elites[0, :delay_steps], warm_start

    def commit(self, latency_budget_steps: int) -> int:
        """Set and return the steps to execute while the next plan is computed. They are whole blocks."""
        if not self.has_plan:
            return 0
        frameskip = self.schedule.frameskip
        step_count = frameskip * ceil(max(latency_budget_steps, self._steps_until_replan) / frameskip)
        steps_to_deadline = self.schedule.plan_steps - self._executed_steps % self.schedule.plan_steps
        if steps_to_deadline < 2 * step_count:  # the next plan must also outlast the latency of its successor
            step_count = steps_to_deadline
        self._steps_until_replan = step_count
        return step_count

    def needs_observation(self, frame_count: int) -> bool:
        """Return whether a replan from `frame_count` observations will read the one of the present step."""
        delay_steps = self._steps_until_replan
        if not self.has_plan:
            return delay_steps == 0
        frameskip = self.schedule.frameskip
        while delay_steps < frame_count * frameskip:
            if delay_steps % frameskip == 0:
                return True
            delay_steps += self.get_replan(delay_steps).steps
        return False
