"""What a task provides: plain facts and success tests (`Task`), and physics and pictures (`Simulator`)."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Generator
from typing import Any, ClassVar

import numpy as np

from wmrt.errors import choose
from wmrt.spec import ActionType

Spellings = tuple[str, ...]  # the names that one column goes by in different files
Demonstration = Generator[tuple[dict[str, np.ndarray], np.ndarray], None, None]  # rows and their actions

STANDARD = "standard"
FAST = "fast"

_per_thread = threading.local()


class Simulator(ABC):
    """One environment. It knows no goal and never ends an episode: the caller judges the poses."""

    @abstractmethod
    def restore(self, state: np.ndarray) -> None:
        """Go to a stored state (the task's `state_columns`, joined), with no trace of earlier use."""

    @abstractmethod
    def step(self, action: np.ndarray) -> np.ndarray:
        """Act, and return the poses passed, (K, pose_dim): K is 1 unless success counts within a step."""

    @abstractmethod
    def render(self) -> np.ndarray:
        """The present picture of the task's first camera, uint8 (H, W, 3)."""

    def render_camera(self, name: str) -> np.ndarray:
        """Likewise, of another of the task's `cameras`."""
        raise NotImplementedError(f"{type(self).__name__} must draw the camera {name!r}")

    def render_varied(self, factor: str, seed: int) -> np.ndarray:
        """`render`, with the value of one of the task's `factors` that `seed` draws."""
        raise NotImplementedError(f"{type(self).__name__} must vary {factor!r}")

    def sensors(self) -> dict[str, np.ndarray]:
        """The present value of each column that a model may take as an input."""
        return {}

    @abstractmethod
    def suspend(self) -> Any:
        """Put the episode aside, so that the simulator can serve others until `resume`."""

    @abstractmethod
    def resume(self, episode: Any) -> None:
        """Continue a suspended episode exactly."""

    @abstractmethod
    def demonstrate(self, seed: int) -> Demonstration:
        """Run the data policy from a random start: yield each row and the action that is taken next.

        The caller may render between rows, and stops after the task's `episode_steps`.
        """

    def demonstrate_with(self, policy: str, seed: int) -> Demonstration:
        """Likewise, with another of the task's `policies` than its first."""
        raise NotImplementedError(f"{type(self).__name__} must run the data policy {policy!r}")


class Task(ABC):
    """A task. A pose is the `pose_columns` joined: the part of the state that success is judged on."""

    name: ClassVar[str]
    action_low: ClassVar[tuple[float, ...]]
    action_high: ClassVar[tuple[float, ...]]
    state_columns: ClassVar[tuple[Spellings, ...]]
    pose_columns: ClassVar[tuple[Spellings, ...]]
    physical_target: ClassVar[Spellings]  # the column that PhyLatent grounds latents in
    cameras: ClassVar[tuple[str, ...]] = ("pixels",)
    sensors: ClassVar[
        tuple[str, ...]
    ] = ()  # the columns that its robot would read, which `fit` takes as inputs
    factors: ClassVar[tuple[str, ...]] = ()  # stable-worldmodel's factors of variation that change only looks
    policies: ClassVar[tuple[str, ...]] = ("usual",)  # that collect data. The first is the default
    action_types: ClassVar[tuple[ActionType, ...]] = ()  # one for all action dimensions, or one for each
    absolute_actions: ClassVar[bool] = False  # with no `action_types`: whether all are positions, or none is
    fps: ClassVar[float | None] = None
    episode_steps: ClassVar[int] = 100

    renders: ClassVar[tuple[str, ...]] = (STANDARD,)  # the last is the cheapest
    render_change: ClassVar[str] = ""  # a known reason why stored frames differ from today's
    small_episodes: ClassVar[int] = 500  # the set that is collected when the user names none
    small_size: ClassVar[int] = 64
    demo_episodes: ClassVar[int] = 1000
    episodes_a_worker: ClassVar[int] = 16  # to collect fewer, starting a process costs more than it saves
    # The brightness and colour offsets of the invariance test, on normalised pixels.
    appearance_noise: ClassVar[tuple[float, float]] = (0.03, 0.02)

    @abstractmethod
    def build(self, render: str) -> Simulator:
        """A new simulator that draws with one of `renders`."""

    @abstractmethod
    def distances(self, poses: np.ndarray, goal: np.ndarray) -> dict[str, np.ndarray]:
        """How far `poses`, (..., pose_dim), are from `goal`, for each part of the scene."""

    @abstractmethod
    def reached(self, poses: np.ndarray, goal: np.ndarray) -> dict[str, np.ndarray]:
        """Whether `poses` are at `goal`, for each part. The first part is the task's main metric."""

    def features(self, states: np.ndarray) -> np.ndarray:
        """Rows of `physical_target` as smooth functions of what a picture shows."""
        return states

    def rest(self, state: np.ndarray) -> np.ndarray:
        """The action that does nothing at a stored state."""
        return np.zeros(len(self.action_low))

    def clip(self, actions: np.ndarray) -> np.ndarray:
        return actions.clip(self.action_low, self.action_high).astype(np.float32)

    def check_render(self, render: str | None) -> str:
        """`render` as one of `renders`. Data that records none was drawn the standard way."""
        return choose(
            f"{self.name} render setting", render or STANDARD, {each: each for each in self.renders}
        )

    def simulator(self, render: str | None = None) -> Simulator:
        """This thread's simulator, built once: one can take 300 MB, and a GL context has one thread."""
        built = vars(_per_thread)
        key = f"{self.name} {self.check_render(render)}"
        if key not in built:
            built[key] = self.build(self.check_render(render))
        return built[key]
