"""The robots of one controller, one for each row."""

from collections.abc import Sequence

import numpy as np

from wmrt.errors import Error
from wmrt.runtime.control.episode import Episode
from wmrt.runtime.control.robot import Robot, RobotConfig
from wmrt.runtime.control.safety import StopFlag, StopSnapshot

type Rows = int | Sequence[int] | np.ndarray | None  # indices, or a mask; None is all
type BatchShape = tuple[int, ...]  # () for a single robot, or (N,)


class RobotBatch:
    """A row keeps its robot from one episode to the next, unless the number of rows changes."""

    def __init__(self) -> None:
        self.stop_flag = StopFlag()
        self.shape: BatchShape = ()
        self._is_shape_fixed = False
        self._robots: list[Robot] = []

    @property
    def robots(self) -> list[Robot]:
        if not self._robots:
            raise Error("Call reset(goal) first, with no rows.")
        return self._robots

    def select_rows(self, rows: Rows) -> list[int]:
        indices = np.arange(len(self.robots))
        if rows is None:
            return indices.tolist()
        try:
            return indices[np.atleast_1d(rows) if np.size(rows) else []].tolist()
        except IndexError as error:
            raise Error(f"rows must name some of the {len(indices)} rows; got {rows!r:.80}.") from error

    def stop(self, rows: Rows) -> None:
        if rows is None:
            self.stop_flag.set([None])
        elif indices := self.select_rows(rows):
            # A lone row may yet turn out to stand for a whole batch.
            self.stop_flag.set([None] if len(self._robots) == 1 else indices)

    def start_all(
        self, episodes: Sequence[Episode], is_batch: bool, config: RobotConfig, snapshot: StopSnapshot
    ) -> None:
        """Start `episodes`. Unless `is_batch`, there is one, and the first observation sets the row count."""
        self._is_shape_fixed = is_batch
        if is_batch or config.is_simulated or not self._robots:
            self.shape = (len(episodes),) if is_batch else ()
        else:
            episodes = [episodes[0].create_copy() for _ in self._robots]
        if len(episodes) != len(self._robots):
            self._robots = [
                Robot(config, self.stop_flag, row, episode) for row, episode in enumerate(episodes)
            ]
        self.start_rows(range(len(episodes)), episodes, config, snapshot)

    def start_rows(
        self, rows: Sequence[int], episodes: Sequence[Episode], config: RobotConfig, snapshot: StopSnapshot
    ) -> None:
        for row, episode in zip(rows, episodes, strict=True):
            if config.is_simulated or self._robots[row].config.is_simulated:
                self._robots[row] = Robot(config, self.stop_flag, row, episode)
            self._robots[row].start_episode(episode, snapshot)

    def come_to_rest(self) -> None:
        for robot in self._robots:
            robot.come_to_rest()

    def match_shape(self, shape: BatchShape) -> None:
        """Accept observations of `shape`, which must be that of the episode's first."""
        if self._is_shape_fixed and shape != self.shape:
            raise Error("The number of environments changed within an episode. Call reset(goal) first.")
        row_count = shape[0] if shape else 1
        if row_count != len(self.robots):
            self._robots = [self._robots[0].create_peer(row) for row in range(row_count)]
        self.shape = shape
        self._is_shape_fixed = True
