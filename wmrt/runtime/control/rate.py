"""Keeping a real-time loop at or below the rate of the recordings, and detecting its pauses."""

import time
from collections.abc import Callable

JITTER_TOLERANCE = 0.5  # how early a call may be, as a fraction of the time that its steps cover
PAUSE_SECONDS = 2.0  # after this long with no command, the robot is assumed to be at rest


class RateLimiter:
    """Admits control steps at `fps` a second on average, or at any rate if `fps` is None."""

    def __init__(self, fps: float | None, clock: Callable[[], float] | None = None) -> None:
        self._period = 1 / fps if fps else 0.0
        self._clock = clock or time.monotonic
        self._due_time: float | None = None

    def has_paused(self) -> bool:
        """Return whether the next step has been due for more than PAUSE_SECONDS."""
        return self._due_time is not None and self._clock() - self._due_time > PAUSE_SECONDS

    def get_delay(self, step_count: int) -> float:
        """Return the seconds until `step_count` more steps may be issued, or 0 if they may be now."""
        if self._due_time is None:
            return 0.0
        return max(0.0, self._due_time - JITTER_TOLERANCE * step_count * self._period - self._clock())

    def record_steps(self, step_count: int) -> None:
        now = self._clock()
        start_time = now if self._due_time is None else max(now, self._due_time)
        self._due_time = start_time + step_count * self._period
