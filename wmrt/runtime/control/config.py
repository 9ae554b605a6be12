"""A controller's settings, and the checks of whether a bundle may run with them."""

from dataclasses import dataclass
from numbers import Integral
from typing import Self

from wmrt.errors import Error
from wmrt.runtime.bundle import Bundle
from wmrt.runtime.control.schedule import Schedule
from wmrt.runtime.planner import Planner


@dataclass(frozen=True)
class ControlConfig:
    """The arguments of `Controller` that determine its actions. None selects the bundle's setting."""

    replan_every: int | None = None
    history: int | None = None
    watch: bool = True

    @classmethod
    def create_published(
        cls, planner: Planner, replan_every: int | None = None, history: int | None = None
    ) -> Self:
        """Return the published protocol's settings: whole plans from one frame, and no holding."""
        plan_steps = planner.solver.horizon * planner.spec.frameskip
        return cls(
            replan_every=plan_steps if replan_every is None else replan_every,
            history=1 if history is None else history,
            watch=False,
        )

    def create_schedule(self, planner: Planner) -> Schedule:
        horizon = planner.solver.horizon
        frameskip = planner.spec.frameskip
        stored_interval = planner.bundle.manifest.control.replan_every
        if self.replan_every is None and stored_interval:
            return Schedule(horizon, frameskip, min(stored_interval, horizon * frameskip))
        return Schedule(horizon, frameskip, self.replan_every)

    def resolve_history(self, planner: Planner) -> int:
        """Return the largest number of observations that a plan reads."""
        window = planner.spec.architecture.window
        if self.history is None:
            return planner.bundle.manifest.control.history or window
        if not (isinstance(self.history, Integral) and 1 <= self.history <= window):
            raise Error(f"history must be from 1 to the model's window, {window}; got {self.history!r}.")
        return self.history


def check_can_hold(bundle: Bundle, operation: str) -> None:
    """Raise an Error that names `operation` unless the bundle knows which command holds the robot still."""
    motion = bundle.manifest.spec.motion
    if motion is None:
        raise Error(
            f"{operation} requires a bundle that knows how to hold still, and this one has no action prior. "
            "Run `wmrt export CKPT --data DATASET`."
        )
    if not motion.can_hold:
        raise Error(
            f"{operation} requires a bundle that knows how to hold still, and this one's action types are "
            "unknown. Run `wmrt export CKPT --data DATASET --action-types TYPES`."
        )


def check_verdict(bundle: Bundle, override: str) -> None:
    """Raise an Error if the bundle failed its offline check. `override` is the option that skips this."""
    verdict = bundle.manifest.verdict
    if verdict is None or verdict.passed:
        return
    raise Error(
        f"This bundle's offline verdict failed ({'; '.join(verdict.failed_checks)}), so it may move a robot "
        f"unpredictably. Fit it again with more data or steps, or pass {override}."
    )
