"""The recent observations and commands of an episode."""

from collections import deque
from dataclasses import dataclass

import numpy as np

from wmrt.runtime.goals import StateGoal
from wmrt.runtime.inputs import Arrays


@dataclass
class Step:
    """One row's observation, which is encoded at most once, and the command that followed it."""

    inputs: Arrays | None = None  # the encoder's; None if the step has no valid observation
    latent: np.ndarray | None = None
    command: np.ndarray | None = None


type EpisodeGoal = Step | StateGoal


class History:
    """The steps that a plan from `frame_count` observations, one block apart, can read."""

    def __init__(self, frame_count: int, frameskip: int) -> None:
        self.frame_count = frame_count
        self._frameskip = frameskip
        self._steps: deque[Step] = deque(maxlen=(frame_count - 1) * frameskip)

    def append(self, step: Step, command: np.ndarray) -> None:
        step.command = command.copy()
        self._steps.append(step)

    def clear(self) -> None:
        self._steps.clear()

    def correct_last_command(self, executed: np.ndarray) -> None:
        if self._steps:
            self._steps[-1].command = executed

    def get_blocks(self) -> tuple[list[Step], list[np.ndarray | None]]:
        """Return the first steps and the commands of the latest blocks that began with an observation."""
        steps = list(self._steps)
        start = len(steps)
        while start >= self._frameskip and steps[start - self._frameskip].inputs:
            start -= self._frameskip
        return steps[start :: self._frameskip], [step.command for step in steps[start:]]
