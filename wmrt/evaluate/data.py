"""A model, a dataset and a simulator, checked against each other before anything is measured."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from hashlib import sha256
from itertools import chain, count
from typing import Any

import numpy as np

from wmrt.data import Dataset, Source, open_dataset
from wmrt.data.collect import UNSEEN, cached_dataset
from wmrt.data.dataset import PIXELS, plain
from wmrt.data.inputs import align_dataset, camera_columns
from wmrt.data.pictures import spread_rows
from wmrt.data.split import by_content, unused
from wmrt.errors import Error
from wmrt.evaluate.simulation import Simulation
from wmrt.spec import Spec
from wmrt.tasks import Task, get_task, simulated
from wmrt.tasks.base import STANDARD, Spellings

LEAST_UNUSED = 0.05  # of a collected set's episodes; with fewer, another set is collected


class EvaluationData:
    """`data` read as episodes of one task. With no `data`, a small set is collected and cached."""

    def __init__(
        self,
        data: Source | None,
        task: str | None,
        *specs: Spec,
        policies: Sequence[Any] = (),
        allow_trained: bool = False,
        fingerprint: str | None = None,
        times: int = 1,
    ) -> None:
        """With no `data`, the set has `times` the task's usual episodes, or is the one with `fingerprint`.

        `policies` are those that have no spec.
        """
        self._known = not policies  # what they were trained on
        self.specs, self.allow_trained, spec = specs, allow_trained, next(iter(specs), None)
        sizes = {each.architecture.image_size for each in specs}
        sizes |= {getattr(each, "image_size", 0) for each in policies}
        if len(sizes) > 1 and any(getattr(each, "image_size", 0) for each in policies):
            raise Error("These policies differ in image size. Evaluate each apart, then use wmrt compare.")
        size = max(sizes, default=0) or 224
        named = {"--task": task} | {
            f"{'the' if not i else 'another'} model": x.task for i, x in enumerate(specs)
        }
        if data is None and spec and not _agreed(named):
            raise Error("The model names no task. Pass --data, or --task.")
        self.dataset = open_dataset(
            data or self._collected(_agreed(named) or "tworoom", size, fingerprint, times)
        )
        if spec:
            self.dataset = align_dataset(self.dataset, spec)
        self.task_name = _agreed(named | {"the data": simulated(self.dataset.task)})
        render = self.dataset.render if self.dataset.cameras or not spec else spec.render
        self.simulation = Simulation(self.task_name, render or STANDARD, size, {})
        self._check_action_sizes()
        self._choose_inputs(policies, shared_size=len(sizes) == 1 and 0 not in sizes)

    def _choose_inputs(self, policies: Sequence[Any], shared_size: bool) -> None:
        """Frames are the stored ones, unless those are missing or smaller than a model learnt from."""
        data, specs, size = self.dataset, self.specs, self.simulation.size
        wanted = [list(spec.cameras) for spec in specs]
        sensors = {vector.name: vector.dim for spec in specs for vector in spec.vectors}
        for policy in policies:
            names = getattr(policy, "inputs", None) or self._offered()
            cameras = [x for x in names if data.find(x) in data.cameras or x in (PIXELS, *self.task.cameras)]
            wanted.append(cameras)
            sensors |= {name: data.vectors(name).shape[1] for name in names if name not in cameras}
        learnt = {name: each.size for spec in specs for name, each in spec.pictures.items()}
        self.camera_columns = {
            name: column
            for cameras in (wanted if data.cameras else ())
            for name, column in zip(cameras, camera_columns(data, cameras), strict=True)
        }
        stored = {name: data.camera_shape(column)[0] for name, column in self.camera_columns.items()}
        self.too_small = [name for name, side in stored.items() if side < min(size, learnt.get(name, 0))]
        drawable = self.task_name and all(map(data.find, self.task.state_columns))
        lacking = self.too_small or data.stride > 1
        self.drawn = (any(wanted) and not data.cameras) or bool(lacking and drawable)
        if self.drawn:
            stored = {name: learnt.get(name, size) for cameras in wanted for name in cameras}
        size = size if shared_size else max(stored.values(), default=size)
        self.simulation = replace(self.simulation, size=size, cameras=stored, sensors=sensors)

    def _offered(self) -> list[str]:
        """The task's cameras, and those of its sensors that the data has too."""
        self.simulation.simulator.restore(self.states(self.dataset.offsets[:1])[0])
        readings = self.simulation.readings()
        return [*self.task.cameras, *(name for name in self.dataset.columns if plain(name) in readings)]

    def _collected(self, task: str, size: int, fingerprint: str | None, times: int) -> Dataset:
        """The task's small set, as long as the models are known not to have met some of it."""
        render = (self.specs[0].render or STANDARD) if self.specs else None
        episodes = times * get_task(task).small_episodes
        collect = partial(cached_dataset, task, size=size, render=render, episodes=episodes, pixels=False)
        for policy in get_task(task).policies[1:] if fingerprint else ():
            if (data := open_dataset(collect(policy=policy))).fingerprint == fingerprint:
                return data
            data.close()
        for seed in chain([0] if times == 1 else [], count(UNSEEN + 1000 * times)):
            data = open_dataset(collect(seed=seed))
            # A model of format 1 may have been trained on a longer or shorter set of the usual seed.
            known = seed or all(
                not x.method or not x.split or by_content(x.split, data).by_content for x in self.specs
            )
            usable = known and _unused(self.specs, data).mean() >= LEAST_UNUSED
            if data.fingerprint == fingerprint or (usable and (seed or not fingerprint)):
                return data
            data.close()
        raise AssertionError("the seeds do not end")

    @property
    def task(self) -> Task:
        return self.simulation.task

    def _check_action_sizes(self) -> None:
        found = self.dataset.actions.shape[1]
        if self.task_name and found != (needed := len(self.task.action_low)):
            raise Error(
                f"The actions in {self.dataset.path} have {found} dimensions, and {self.task.name}'s have "
                f"{needed}. Name the task that the data came from."
            )
        for spec in (each for each in self.specs if each.actions.dim != found):
            raise Error(
                f"The model takes actions of {spec.actions.dim} dimensions, and those in "
                f"{self.dataset.path} have {found}. Use the data of the model's own task."
            )

    def episodes(self) -> np.ndarray:
        """The episodes to draw scenarios from: those that no model, head or tuning is known to have met."""
        episodes = np.flatnonzero(_unused(self.specs, self.dataset) | self.allow_trained)
        if not len(episodes):
            raise Error(
                f"Training or tuning has used every episode of {self.dataset.path}, so a figure from them "
                "would be too good. Record or collect others (with another --seed), or pass --allow-trained."
            )
        return episodes

    def standing(self, episodes: np.ndarray) -> str:
        """`held-out` only if every model is known to have met none of `episodes`."""
        splits = [each.split and by_content(each.split, self.dataset) for each in self.specs]
        if not (
            splits
            and self._known
            and all(x and x.by_content for x in splits)
            and _unused(self.specs, self.dataset)[episodes].all()
        ):
            return "all"
        # Nothing is known of what an imported world model trained on.
        return "held-out" if all(each.method for each in self.specs) else "proposal-held-out"

    def trained_on(self, episodes: np.ndarray) -> int:
        return int((~_unused(self.specs, self.dataset)[episodes]).sum())

    def columns(self, columns: Sequence[Spellings], rows: np.ndarray) -> np.ndarray:
        """`columns` at `rows`, joined, (*rows.shape, width)."""
        parts = [self.dataset.column(column)[rows].reshape(*rows.shape, -1) for column in columns]
        for column, part in zip(columns, parts, strict=True):
            if not np.isfinite(part).all():
                name = self.dataset.require(column)
                raise Error(f"Column {name!r} of {self.dataset.path} has NaN where a value is needed.")
        return np.concatenate(parts, axis=-1, dtype=np.float64)

    def known(self, rows: np.ndarray) -> np.ndarray:
        """Those of `rows` whose state and pose have no NaN."""
        names = (*self.task.state_columns, *self.task.pose_columns)
        finite = [np.isfinite(self.dataset.column(x)[rows]).reshape(len(rows), -1).all(1) for x in names]
        return rows[np.all(finite, axis=0)]

    def states(self, rows: np.ndarray) -> np.ndarray:
        return self.columns(self.task.state_columns, rows)

    def poses(self, rows: np.ndarray) -> np.ndarray:
        return self.columns(self.task.pose_columns, rows)

    def views(self, rows: np.ndarray) -> np.ndarray:
        """The stored observations, or the states to draw them from: see `Simulation.observe`."""
        if self.drawn:
            return self.states(rows)
        seen = np.empty(rows.shape, self.simulation.dtype)
        for name, column in self.camera_columns.items():
            seen[name] = self.dataset.frames(rows, self.simulation.size, camera=column)
        for name, dim in self.simulation.sensors.items():
            if (values := self.columns([(name,)], rows)).shape[-1] != dim:
                raise Error(
                    f"{name!r} has {values.shape[-1]} values in {self.dataset.path}, and {dim} in the model."
                )
            seen[name] = values
        return seen

    def noops(self, rows: np.ndarray, goals: np.ndarray) -> dict[str, np.ndarray]:
        """Which starts are already at their goal, for each metric and for `any`."""
        reached = with_both(self.task.reached(self.poses(rows), self.poses(goals)))
        return reached | {"any": np.any(list(reached.values()), axis=0)}

    def distances(self, rows: np.ndarray, goals: np.ndarray) -> tuple[str, np.ndarray]:
        """The task's first measure of distance: its name, and its value from each start to its goal."""
        return next(iter(self.task.distances(self.poses(rows), self.poses(goals)).items()))

    def _contents(self) -> str:
        """Tells apart sets that have the same actions, and other states or pictures."""
        hashed = sha256()
        for camera in self.dataset.cameras:
            hashed.update(self.dataset.frames(spread_rows(self.dataset, 16), camera=camera).data)
        names = (*self.task.state_columns, *self.task.pose_columns) if self.task_name else ()
        for name in filter(self.dataset.find, names):
            hashed.update(self.dataset.vectors(name).data)
        return hashed.hexdigest()[:16]

    def describe(self) -> dict[str, Any]:
        return {
            "file": self.dataset.path.name,
            "fingerprint": self.dataset.fingerprint,
            "contents": self._contents(),
            "episodes": len(self.dataset.lengths),
            "render": self.simulation.render,
            "frame_size": self.dataset.camera_shape()[0] if self.dataset.cameras else None,
        }


def _unused(specs: Sequence[Spec], data: Dataset) -> np.ndarray:
    return np.all([unused(None, data), *(unused(each.split, data) for each in specs)], axis=0)


def with_both(parts: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """A task's metrics: each part's event and, where there are several parts, all of them together."""
    return parts | ({"both": np.all(list(parts.values()), axis=0)} if len(parts) > 1 else {})


def _agreed(names: dict[str, Any]) -> str | None:
    given = {source: name.strip().lower() for source, name in names.items() if name}
    if len(set(given.values())) > 1:
        said = ", ".join(f"{source} says {name}" for source, name in given.items())
        raise Error(f"The tasks differ: {said}. Use a model and data of the same task.")
    return next(iter(given.values()), None)
