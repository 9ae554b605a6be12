"""Several datasets as one."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from wmrt.data.dataset import ACTION, EPISODE, STEP, Dataset, DimensionNames, plain
from wmrt.errors import Error
from wmrt.tasks import simulated


class JoinedDataset(Dataset):
    """The episodes of each part in turn, with the columns that all of them have.

    Where parts name the dimensions of a column, those are aligned by name.
    """

    format = "joined"

    def __init__(self, parts: Sequence[Dataset], order: Mapping[str, DimensionNames] | None = None) -> None:
        """`order` has a model's dimension names by column. The default is the first part that has names."""
        super().__init__(Path(" + ".join(part.path.name for part in parts)))
        first = parts[0]
        self._parts = parts
        self._order = dict(order or {})
        self.sources = [source for part in parts for source in part.sources]
        self.warnings = [warning for part in parts for warning in part.warnings]
        self._starts = np.cumsum([0, *(part.rows for part in parts)])
        self.lengths = np.concatenate([part.lengths for part in parts])
        self.offsets = np.concatenate([x.offsets + at for x, at in zip(parts, self._starts, strict=False)])
        self.task = self._agreed("task", [simulated(part.task) for part in parts])
        self.render = self._agreed("render setting", [part.render for part in parts])
        self.fps = self._agreed("frame rate", [part.fps for part in parts])
        self.stride = math.lcm(*(part.stride for part in parts))
        self._names: dict[str, list[str]] = {}  # each column's name in each part
        for name in (each for each in first.columns if each not in (*EPISODE, STEP)):
            names = [self._find_counterpart(name, part) for part in parts]
            if all(names):
                self._names[name] = [each for each in names if each]
        self.columns = {name: first.columns[name] for name in self._names}
        self.state = first.state if first.state in self.columns else None
        for name in self.columns:
            declared = [self._order.get(name)]
            for part, stored_name in self._get_sources(name):
                declared.append(part.get_dimension_names(stored_name))
                if reason := part.excluded_cameras.get(stored_name):
                    self._camera_errors.setdefault(name, reason)
            self._dimension_names[name] = next(filter(None, declared), None)

    def _find_counterpart(self, name: str, part: Dataset) -> str | None:
        """Return the name in `part` of the first part's column `name`."""
        first = self._parts[0]
        if name == first.find(ACTION):
            return part.find(ACTION)
        if part.find(name) in part.excluded_cameras:
            return part.find(name)
        if first.cameras == [name] and max(len(each.cameras) for each in self._parts) == 1:
            return next(iter(part.cameras), None)  # one camera, under any name
        return part.find(name) or (part.state if name == first.state else None)

    def _get_sources(self, name: str) -> list[tuple[Dataset, str]]:
        return list(zip(self._parts, self._names[name], strict=True))

    def _agreed(self, fact: str, values: list[Any]) -> Any:
        said = {value: part.path for part, value in zip(self._parts, values, strict=True) if value}
        if len(said) > 1:
            each = ", ".join(f"{path} has {value}" for value, path in said.items())
            raise Error(f"Datasets that are used together must have the same {fact}: {each}.")
        return next(iter(said), None)

    def __reduce__(self) -> Any:
        return type(self), (self._parts, self._order)

    def select_inputs(self, names: Sequence[str]) -> Dataset:
        parts = [part.select_inputs(names) for part in self._parts]
        return self if parts == list(self._parts) else JoinedDataset(parts, self._order)

    @cached_property
    def episode_ids(self) -> np.ndarray:
        """Those of the parts, which aligning their dimensions does not change."""
        return np.concatenate([part.episode_ids for part in self._parts])

    def _find_interrupted_rows(self) -> np.ndarray:
        pairs = zip(self._parts, self._starts, strict=False)
        return np.concatenate([part._find_interrupted_rows() + start for part, start in pairs])

    def require(self, spellings: str | Sequence[str]) -> str:
        for part in self._parts if self.find(spellings) is None else ():
            part.require(spellings)  # so that the error names the part that lacks it
        return super().require(spellings)

    def _read_column(self, name: str) -> np.ndarray:
        columns = []
        for part, stored_name in self._get_sources(name):
            values = part.column(stored_name)[: part.rows].reshape(part.rows, -1)
            columns.append(values[:, self._get_permutation(name, part, stored_name)])
        if len({each.shape[1] for each in columns}) > 1:
            raise ValueError(f"its rows have {' and '.join(str(each.shape[1]) for each in columns)} values.")
        return np.concatenate(columns).reshape(-1, *self.columns[name].shape)

    def _get_permutation(self, name: str, part: Dataset, stored_name: str) -> list[int] | slice:
        """Return the index that puts the dimensions of a column of `part` in this dataset's order."""
        expected = self._dimension_names[name]
        actual = part.get_dimension_names(stored_name)
        if expected is None or actual is None:
            return slice(None)
        expected_keys = [plain(dimension) for dimension in expected]
        actual_keys = [plain(dimension) for dimension in actual]
        if actual_keys == expected_keys:
            return slice(None)
        if sorted(actual_keys) != sorted(expected_keys) or len(set(actual_keys)) < len(actual_keys):
            other = "the model" if name in self._order else "an earlier dataset"
            raise Error(
                f"The dimensions of {stored_name!r} cannot be aligned by name: {part.path} has "
                f"{', '.join(actual)}, and {other} has {', '.join(expected)}. If they are the same "
                "dimensions, give them the same `names` in meta/info.json."
            )
        return [actual_keys.index(key) for key in expected_keys]

    def prepare(self, camera: str, size: int) -> bool:
        quick = [part.prepare(own, size) for part, own in self._get_sources(self._camera(camera))]
        return all(quick)

    def _fill_frames(self, camera: str, rows: np.ndarray, size: int | None, out: np.ndarray) -> None:
        owners = np.searchsorted(self._starts, rows, side="right") - 1
        for index in np.unique(owners).tolist():
            part, own, places = self._parts[index], self._names[camera][index], owners == index
            if size is None and part.camera_shape(own) != out.shape[1:]:
                raise ValueError(f"{part.path} has frames of another size than {self._parts[0].path}.")
            out[places] = part.frames(rows[places] - self._starts[index], size, camera=own)

    def _read_frames(self, name: str, rows: np.ndarray, out: np.ndarray) -> None:
        self._fill_frames(name, rows, None, out)

    def close(self) -> None:
        for part in self._parts:
            part.close()
