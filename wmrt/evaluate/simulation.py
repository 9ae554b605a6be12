"""A task's simulator, seen as a dataset saw it. Workers get this, and never the dataset."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from wmrt.data.dataset import plain
from wmrt.errors import Error
from wmrt.evaluate.disturbances import UNCHANGED, Disturbance
from wmrt.images import resize
from wmrt.tasks import Simulator, Task, get_task


def named(observations: np.ndarray) -> dict[str, np.ndarray]:
    """A structured array of observations, as a planner takes them."""
    return {name: observations[name] for name in observations.dtype.names or ()}


@dataclass(frozen=True)
class Simulation:
    """Observations are structured arrays, with a field for each camera and sensor."""

    task_name: str | None  # None for recordings that have no simulator
    render: str
    size: int  # of the frames that it gives
    cameras: dict[str, int]  # by name, the size that its frames were stored at
    sensors: dict[str, int] = field(default_factory=dict)  # by name, the number of values
    disturbance: Disturbance = UNCHANGED

    @cached_property
    def task(self) -> Task:
        if self.task_name is None:
            raise Error("Neither the data nor the model says which task it is from. Name it with --task.")
        return get_task(self.task_name)

    @property
    def simulator(self) -> Simulator:
        return self.task.simulator(self.render)

    @cached_property
    def dtype(self) -> np.dtype:
        frames = [(name, np.uint8, (self.size, self.size, 3)) for name in self.cameras]
        return np.dtype([*frames, *((name, np.float64, (dim,)) for name, dim in self.sensors.items())])

    def _picture(self, camera: str) -> np.ndarray:
        """A lone camera may go by any name."""
        known = {plain(name): name for name in self.task.cameras}
        asked = plain(camera).removeprefix("observation_images_")  # as LeRobot names it
        if len(known) == len(self.cameras) == 1 or asked == next(iter(known)):
            if self.disturbance.factor:
                return self.simulator.render_varied(self.disturbance.factor, self.disturbance.seed)
            return self.simulator.render()
        if asked not in known:
            raise Error(f"{self.task.name} has no camera {camera!r}. It has: {', '.join(known)}.")
        return self.simulator.render_camera(known[asked])

    def readings(self) -> dict[str, np.ndarray]:
        return {plain(name): np.ravel(values) for name, values in self.simulator.sensors().items()}

    def look(self) -> np.ndarray:
        """The present observation. A picture is resized in the same two steps as a stored frame."""
        seen, readings = np.empty((), self.dtype), self.readings() if self.sensors else {}
        for name, stored in self.cameras.items():
            seen[name] = resize(resize(self._picture(name), stored), self.size)
            if self.disturbance.amount:
                seen[name] = self.disturbance.apply(seen[name])
        for name, dim in self.sensors.items():
            if len(readings.get(plain(name), ())) != dim:
                has = ", ".join(f"{each} ({len(values)})" for each, values in readings.items()) or "none"
                raise Error(f"{self.task.name} has no sensor {name!r} of {dim} values. It has: {has}.")
            seen[name] = readings[plain(name)]
        return seen

    def observe(self, views: np.ndarray) -> np.ndarray:
        """`EvaluationData.views` as observations."""
        if views.dtype.names:
            return views
        seen = np.empty(views.shape[:-1], self.dtype)
        for index in np.ndindex(seen.shape):
            self.simulator.restore(views[index])
            seen[index] = self.look()
        return seen
