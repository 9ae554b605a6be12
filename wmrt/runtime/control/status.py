"""The values of `Controller.status`."""

from enum import StrEnum


class Status(StrEnum):
    """Whether a robot follows a plan, or why it holds. Each member equals its string."""

    MOVING = "moving"
    ARRIVED = "arrived"
    UNFAMILIAR = "unfamiliar"
    LATE = "late"
    FAILED = "failed"
    STOPPED = "stopped"

    def __repr__(self) -> str:
        return repr(self.value)
