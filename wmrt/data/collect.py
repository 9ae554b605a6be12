"""Collecting episodes from a task's simulator and data policy."""

import logging
import re
from collections import defaultdict
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from wmrt.cores import cores
from wmrt.data.dataset import Dataset
from wmrt.data.formats import open_dataset
from wmrt.data.hdf5 import strided_name
from wmrt.data.recording import Recording
from wmrt.data.writer import episode_columns
from wmrt.errors import Error, choose
from wmrt.files import PathLike, atomic, cache_dir, cached_file, expand, owned, writing
from wmrt.images import resize
from wmrt.tasks import Task, get_task
from wmrt.tasks.workers import run_jobs

MAX_EPISODES = 10_000_000
MAX_SIZE = 1024
UNSEEN = 2**40  # seeds from here on give episodes that are in no one's training set
_CACHED = re.compile(r"(.+)-(\d+)-episodes-(\d+)px-(\w+)-seed(\d+)(?:-([a-z]+))?(?:-every(\d+))?\.h5")

Progress = Callable[[int, int], None]

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Recorder:
    """Records episodes of one task. An episode depends only on `seed` and its own number."""

    task: Task
    render: str
    size: int | None  # None records no pixels
    seed: int
    policy: str
    stride: int = 1  # steps from one frame to the next

    def episode(self, number: int) -> dict[str, np.ndarray]:
        """The columns of one episode. Row t's action is taken from it, so the last is NaN."""
        simulator = self.task.simulator(self.render)
        seed = int(np.random.SeedSequence([self.seed, number]).generate_state(1)[0])
        rows: list[dict[str, np.ndarray]] = []
        frames: dict[str, list[np.ndarray]] = defaultdict(list)
        usual = self.policy == self.task.policies[0]
        steps = simulator.demonstrate(seed) if usual else simulator.demonstrate_with(self.policy, seed)
        with closing(steps):
            for row, action in islice(steps, self.task.episode_steps + 1):
                if self.size is not None and len(rows) % self.stride == 0:
                    for index, name in enumerate(self.task.cameras):
                        frame = simulator.render_camera(name) if index else simulator.render()
                        frames[name].append(resize(frame, self.size))
                rows.append({**row, "action": np.asarray(action, np.float32)})
        columns = {name: np.stack([row[name] for row in rows]) for name in rows[0]}
        columns["action"][-1] = np.nan
        cameras = {strided_name(name, self.stride): np.stack(each) for name, each in frames.items()}
        return episode_columns(columns, f"Episode {number}") | cameras

    def episodes(
        self, count: int, workers: int | None, progress: Progress | None
    ) -> Generator[dict, None, None]:
        task = self.task
        if workers is None:
            slow = self.size is not None and self.render != task.renders[-1]
            workers = max(1, min(cores(), count if slow else count // task.episodes_a_worker))
        with closing(run_jobs(Recorder.episode, self, range(count), workers)) as recorded:
            for done, episode in enumerate(recorded, 1):
                yield episode
                if progress:
                    progress(done, count)

    def record(self, count: int, workers: int | None, progress: Progress | None, path: Path) -> None:
        """Fill the empty file at `path`."""
        with (
            Recording(path, self.task.name, self.render, fps=self.task.fps, stride=self.stride) as recording,
            closing(self.episodes(count, workers, progress)) as episodes,
        ):
            for episode in episodes:
                recording.add(episode)

    def record_lerobot(self, count: int, workers: int | None, progress: Progress | None, out: Path) -> None:
        from wmrt.data.lerobot.writing import write

        if not (self.task.fps and self.task.sensors and self.size) or self.size % 2 or self.stride > 1:
            raise Error("A LeRobot folder takes a robot, such as arm, with every frame, at an even --size.")
        if out.exists():
            raise Error(f"{out} exists, and a folder is never replaced. Name another.")
        with writing(out):
            out.parent.mkdir(parents=True, exist_ok=True)
            with TemporaryDirectory(prefix=".", dir=out.parent) as scratch:
                with closing(self.episodes(count, workers, progress)) as episodes:
                    write(Path(scratch, "new"), self.task, episodes)
                Path(scratch, "new").rename(out)


def _policy(task: Task, name: str | None) -> str:
    return choose(f"{task.name} data policy", name or task.policies[0], {x: x for x in task.policies})


def _check(episodes: int, size: int, seed: int, stride: int) -> None:
    limits = (
        ("episodes", episodes, 1, MAX_EPISODES),
        ("size", size, 8, MAX_SIZE),
        ("stride", stride, 1, 256),
    )
    for name, value, low, high in limits:
        if not low <= value <= high:
            raise Error(f"{name} must be from {low} to {high:,}; got {value}.")
    if seed < 0:
        raise Error(f"seed must not be negative; got {seed}.")


def collect(
    task: str,
    episodes: int,
    out: PathLike,
    *,
    size: int = 224,
    pixels: bool = True,
    render: str | None = None,
    policy: str | None = None,
    stride: int = 1,
    format: str = "hdf5",
    seed: int = 0,
    workers: int | None = None,
    overwrite: bool = False,
    progress: Progress | None = None,
) -> Path:
    """Write `episodes` episodes of `task` to `out`, as `hdf5` or `lerobot`.

    Only every `stride`th step is drawn. The workers do not change the data.
    """
    chosen, out = get_task(task), expand(out)
    _check(episodes, size, seed, stride)
    render, policy = chosen.check_render(render), _policy(chosen, policy)
    recorder = Recorder(chosen, render, size if pixels else None, seed, policy, stride if pixels else 1)
    if choose("format", format, {"hdf5": False, "lerobot": True}):
        recorder.record_lerobot(episodes, workers, progress, out)
        return out
    with owned(out):
        if out.is_file() and not overwrite:
            raise Error(f"{out} exists. Name another file, or pass --overwrite.")
        with atomic(out) as temporary:
            recorder.record(episodes, workers, progress, temporary)
    return out


def cached_dataset(
    task: str,
    *,
    size: int | None = None,
    render: str | None = None,
    episodes: int | None = None,
    seed: int = 0,
    pixels: bool = True,
    policy: str | None = None,
    stride: int = 1,
    progress: Progress | None = None,
) -> Path:
    """A small set for `task`, collected when the cache has no sound copy. It is drawn the cheapest way.

    With `pixels` off, the set has the same episodes, and has frames only if they were already collected.
    """
    chosen = get_task(task)
    size, episodes = size or chosen.small_size, episodes or chosen.small_episodes
    _check(episodes, size if pixels else MAX_SIZE, seed, stride)
    render = chosen.check_render(render or chosen.renders[-1])
    policy = _policy(chosen, policy)
    ending = f"seed{seed}" if policy == chosen.policies[-1] else f"seed{seed}-{policy}"
    every = f"-every{stride}" if stride > 1 else ""
    name = f"{chosen.name}-{episodes}-episodes-{size}px-{render}-{ending}{every}.h5"
    if not (pixels := pixels or (cache_dir("data") / name).is_file()):
        name = f"{chosen.name}-{episodes}-episodes-states-{ending}.h5"
    log.info(
        "Using %d episodes of %s, which are collected once into %s.", episodes, chosen.name, cache_dir("data")
    )
    recorder = Recorder(chosen, render, size if pixels else None, seed, policy, stride if pixels else 1)
    return cached_file("data", name, partial(recorder.record, episodes, None, progress))


def reopen(sources: str | Sequence[str]) -> Dataset:
    """The data that a run remembers. A set that wmrt collected for it is collected again if it is gone."""

    def found(source: str) -> PathLike:
        path = Path(source)
        named = _CACHED.fullmatch(path.name) if path.parent.name == "data" else None
        if not named or (path.exists() and path.parent != cache_dir("data").absolute()):
            return source
        task, episodes, size, render, seed, policy, stride = named.groups()
        numbers = {"size": size, "episodes": episodes, "seed": seed, "stride": stride or 1}
        options: dict[str, Any] = {name: int(value) for name, value in numbers.items()}
        return cached_dataset(task, render=render, policy=policy or get_task(task).policies[-1], **options)

    return open_dataset([found(each) for each in ([sources] if isinstance(sources, str) else sources)])
