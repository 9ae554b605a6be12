"""What every dataset format offers: flat columns with a row a step, cut into episodes."""

import hashlib
import logging
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from wmrt.data.columns import DEPTH, Column, has_image_size, image_shape
from wmrt.data.statistics import few_values, finite_rows, glitches, moments
from wmrt.errors import Error, first_line
from wmrt.images import resize
from wmrt.spec import ActionSpace

ACTION = ("action", "actions")
PIXELS = "pixels"
EPISODE = ("ep_idx", "episode_idx")
STEP = "step_idx"

MAX_LOGGED_WARNINGS = 20

Spellings = str | Sequence[str]
DimensionNames = tuple[str, ...]

log = logging.getLogger(__name__)


def plain(name: str) -> str:
    """`privileged/block_0_pos` and `Privileged_block_0_pos` name the same column."""
    return re.sub(r"[/.]", "_", name.strip().lower())


def log_warnings(warnings: Sequence[str]) -> None:
    for warning in warnings[:MAX_LOGGED_WARNINGS]:
        log.warning(warning)
    if len(warnings) > MAX_LOGGED_WARNINGS:
        log.warning("`wmrt inspect --json` lists %d more warnings.", len(warnings) - MAX_LOGGED_WARNINGS)


class Dataset(ABC):
    """Row t holds observation t and the action taken from it. An episode's last action is never used."""

    path: Path
    format: str
    columns: dict[str, Column]
    lengths: np.ndarray  # rows in each episode
    offsets: np.ndarray  # first row of each episode
    task: str | None = None
    render: str | None = None  # the setting that the frames were rendered with, if recorded
    fps: float | None = None  # steps a second, if recorded
    state: str | None = None  # the column of the robot's own sensors, where the format has one
    stride = 1  # only each episode's steps 0, stride, 2 × stride and so on have frames

    def __init__(self, path: Path) -> None:
        self.path, self.sources = path, [str(path.absolute())]  # what opens it again
        self._loaded: dict[str, np.ndarray] = {}
        self._sound: dict[str, np.ndarray] = {}
        self._dimension_names: dict[str, DimensionNames | None] = {}  # by stored column name
        self._camera_errors: dict[str, str] = {}  # why a camera's frames cannot be read
        self.warnings: list[str] = []  # what is damaged or was left out, which `open_dataset` logs

    @abstractmethod
    def _read_column(self, name: str) -> np.ndarray: ...

    @abstractmethod
    def _read_frames(self, name: str, rows: np.ndarray, out: np.ndarray) -> None:
        """Fill `out`, (len(rows), H, W, 3) and contiguous. Several threads may call this at once."""

    @abstractmethod
    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[type, tuple[Path], dict[str, str | None]]:
        """Another process opens the file for itself."""
        return type(self), (self.path,), {"task": self.task}

    @property
    def rows(self) -> int:
        return int(self.offsets[-1] + self.lengths[-1])

    def find(self, spellings: Spellings) -> str | None:
        """The stored name of the first of `spellings` that this dataset has."""
        stored = {plain(name): name for name in self.columns}
        for name in [spellings] if isinstance(spellings, str) else spellings:
            if name in self.columns:
                return name
            if plain(name) in stored:
                return stored[plain(name)]
        return None

    def require(self, spellings: Spellings) -> str:
        name = self.find(spellings)
        if name is None:
            wanted = repr(spellings) if isinstance(spellings, str) else " or ".join(map(repr, spellings))
            raise Error(f"{self.path} has no column {wanted}. It has: {', '.join(self.columns)}.")
        return name

    def column(self, spellings: Spellings) -> np.ndarray:
        """A whole numeric column, (rows, ...), read once and read-only."""
        name = self.require(spellings)
        if name not in self._loaded:
            if self.holds_images(name) or self.columns[name].dtype == "text":
                kind = "text" if self.columns[name].dtype == "text" else "images"
                raise Error(f"Column {name!r} of {self.path} holds {kind}, and numbers are needed.")
            try:
                values = self._read_column(name)
            except (OSError, ValueError) as error:
                raise Error(f"Cannot read column {name!r} of {self.path}: {first_line(error)}") from error
            values.flags.writeable = False
            self._loaded[name] = values
        return self._loaded[name]

    def get_dimension_names(self, column: str) -> DimensionNames | None:
        """Return the name of each dimension of `vectors(column)`.

        Args:
            column: A column's name. "action" means `actions`, under whichever name they are stored.

        Returns:
            One name for each flattened dimension, or None if the dataset stores none for `column`.

        Raises:
            Error: The dataset has no such column.
        """
        return self._dimension_names.get(self.require(ACTION if column == ACTION[0] else column))

    def vectors(self, spellings: Spellings) -> np.ndarray:
        """A float32 copy of a column, (rows, width)."""
        values = self.column(spellings)
        if len(values) < self.rows:
            raise Error(
                f"Column {self.find(spellings)!r} of {self.path} has {len(values):,} rows, "
                f"and its episodes cover {self.rows:,}."
            )
        return values[: self.rows].reshape(self.rows, -1).astype(np.float32)

    @cached_property
    def actions(self) -> np.ndarray:
        """(rows, action_dim). Each episode's last one is NaN, whatever the file holds there."""
        actions = self.vectors(ACTION)
        actions[self.offsets + self.lengths - 1] = np.nan
        actions.flags.writeable = False
        return actions

    def _without_glitches(self, values: np.ndarray, what: str) -> np.ndarray:
        """(rows, width) `values` with NaN for the few that are wild. The user is told where those are."""
        wild = glitches(values)
        if not wild.any():
            return values
        rows, dims = np.nonzero(wild)
        places = (
            f"{values[row, dim]:g} in row {row} (step {step} of episode {episode}, dimension {dim})"
            for row, dim, episode, step in zip(rows[:5], dims, *self.locate(rows), strict=False)
        )
        more = f", and {len(rows) - 5:,} more" if len(rows) > 5 else ""
        log.warning(
            "Leaving out %s of %s that lie far from all others: %s%s.",
            what,
            self.path,
            "; ".join(places),
            more,
        )
        return np.where(wild, np.float32("nan"), values)

    @cached_property
    def sound_actions(self) -> np.ndarray:
        """`actions`, with NaN for each glitch too, and where the next row is not an action's result."""
        actions = self._without_glitches(self.actions, "actions")
        if len(rows := self._find_interrupted_rows()):
            actions = actions.copy()
            actions[rows] = np.nan
        return actions

    def _find_interrupted_rows(self) -> np.ndarray:
        """Return the rows after which some steps of their episode are missing."""
        return np.empty(0, np.int64)

    def sound_vectors(self, spellings: Spellings) -> np.ndarray:
        """`vectors`, with NaN for each glitch."""
        name = self.require(spellings)
        if name not in self._sound:
            self._sound[name] = self._without_glitches(self.vectors(name), f"values in column {name!r}")
        return self._sound[name]

    @cached_property
    def episode_ids(self) -> np.ndarray:
        """A 64-bit name for each episode, from its actions, which no copy or conversion changes."""
        actions = np.nan_to_num(self.actions) + np.float32(0)  # so that −0 is 0
        episodes = (actions[at : at + rows] for at, rows in zip(self.offsets, self.lengths, strict=True))
        return np.frombuffer(b"".join(hashlib.sha256(each.data).digest()[:8] for each in episodes), "<u8")

    @cached_property
    def fingerprint(self) -> str:
        """Names the episodes and their order, whatever the file's name, format or image size."""
        digest = hashlib.sha256(self.lengths.tobytes())
        if self.find(ACTION):
            digest.update(np.nan_to_num(self.actions).data)
        return digest.hexdigest()[:16]

    @cached_property
    def cameras(self) -> list[str]:
        """The columns that hold pictures, with `pixels` first, other than the `excluded_cameras`."""
        pixels = self.find(PIXELS)
        found = [
            name for name, each in self.columns.items() if each.dtype == "uint8" and image_shape(each.shape)
        ]
        ordered = dict.fromkeys([pixels, *found] if pixels else found)
        return [name for name in ordered if name not in self.excluded_cameras]

    @cached_property
    def excluded_cameras(self) -> dict[str, str]:
        """The reason for each camera whose frames cannot be used."""
        reason = (
            "It holds depth images, or others of over 8 bits a pixel. Store them as uint8, at a fixed scale."
        )
        depth = {name: reason for name, column in self.columns.items() if column.dtype == DEPTH}
        return self._camera_errors | depth

    def holds_images(self, name: str) -> bool:
        """Return whether the column whose stored name is `name` holds images, usable or not."""
        shape = self.columns[name].shape
        is_camera = name in self.cameras or name in self.excluded_cameras
        return is_camera or (len(shape) > 2 and has_image_size(shape))

    def select_inputs(self, names: Sequence[str]) -> "Dataset":
        """Return this dataset with every episode that is intact in the inputs `names`.

        Args:
            names: A model's cameras and sensors. Empty for the default inputs.

        Returns:
            `self`, unless some episodes lack the frames of a camera.
        """
        return self

    def _camera(self, camera: str | None) -> str:
        return self.require(camera or next(iter([*self.cameras, *self.excluded_cameras]), PIXELS))

    def camera_shape(self, camera: str | None = None) -> tuple[int, int, int]:
        """(H, W, 3) of a camera's stored frames, or an error that says why they cannot be used."""
        name = self._camera(camera)
        if name in self.excluded_cameras:
            raise Error(f"The camera {name!r} of {self.path} cannot be used. {self.excluded_cameras[name]}")
        row, dtype = self.columns[name]
        where = f"The frames in column {name!r} of {self.path}"
        if dtype == "text":
            raise Error(f"{where} are strings, and not pictures in a format such as JPEG or PNG.")
        if dtype != "uint8":
            raise Error(f"{where} are {dtype}, whose range is unknown. Store them as uint8, from 0 to 255.")
        if not (shape := image_shape(row)):
            raise Error(f"{where} have shape {row}; (H, W, 3), grey or RGBA is needed.")
        return shape

    def prepare(self, camera: str, size: int) -> bool:
        """Get ready to read many frames at `size`. Returns whether that is now about as quick as memory."""
        return False

    def frames(
        self,
        rows: ArrayLike,
        size: int | None = None,
        out: np.ndarray | None = None,
        camera: str | None = None,
    ) -> np.ndarray:
        """uint8 RGB frames, (*rows.shape, H, W, 3), resized to `size` if given. `out` must be contiguous."""
        rows = np.asarray(rows, np.int64)
        if rows.size and not 0 <= rows.min() <= rows.max() < self.rows:
            raise Error(f"{self.path} has rows 0 to {self.rows - 1}; got {rows.min()} to {rows.max()}.")
        if self.stride > 1 and (self.locate(rows)[1] % self.stride).any():
            self.require_frameskip(1)
        stored = self.camera_shape(camera)
        shape = stored if size is None else (size, size, 3)
        out = np.empty((*rows.shape, *shape), np.uint8) if out is None else out
        try:
            self._fill_frames(self._camera(camera), rows.ravel(), size, out.reshape(-1, *shape))
        except (OSError, ValueError) as error:
            raise Error(f"Cannot read the frames of {self.path}: {first_line(error)}") from error
        return out

    def _fill_frames(self, camera: str, rows: np.ndarray, size: int | None, out: np.ndarray) -> None:
        stored = self.camera_shape(camera)
        if size is None or out.shape[1:] == stored:
            self._read_frames(camera, rows, out)
            return
        full = np.empty((min(len(rows), 32), *stored), np.uint8)
        for start in range(0, len(rows), 32):
            some = rows[start : start + 32]
            self._read_frames(camera, some, full[: len(some)])
            out[start : start + 32] = resize(full[: len(some)], size)

    def starts(self, span: int = 0, episodes: ArrayLike | None = None) -> np.ndarray:
        """Every row of `episodes` (default: all) that `span` more rows of the same episode follow."""
        chosen = slice(None) if episodes is None else np.asarray(episodes, np.int64)
        counts = np.maximum(self.lengths[chosen] - span, 0)
        return np.arange(counts.sum()) + np.repeat(self.offsets[chosen] - (counts.cumsum() - counts), counts)

    def pictured(self, span: int = 0, episodes: ArrayLike | None = None) -> np.ndarray:
        """Those of `starts` that have a frame."""
        rows = self.starts(span, episodes)
        return rows if self.stride == 1 else rows[self.locate(rows)[1] % self.stride == 0]

    @cached_property
    def _pictured(self) -> np.ndarray:
        return self.pictured()

    def require_frameskip(self, frameskip: int) -> None:
        if frameskip % self.stride:
            raise Error(
                f"{self.path} has a frame only every {self.stride} steps, and this needs one every "
                f"{frameskip}. Collect with --stride 1."
            )

    def frame_numbers(self, rows: np.ndarray) -> np.ndarray:
        """The place of each row's frame, where only the frames that exist are stored."""
        return rows if self.stride == 1 else np.searchsorted(self._pictured, rows)

    def locate(self, rows: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        """The episode and the step of each row."""
        episodes = np.searchsorted(self.offsets, np.asarray(rows), side="right") - 1
        return episodes, np.asarray(rows) - self.offsets[episodes]

    def action_space(
        self, episodes: ArrayLike | None = None, bounds: tuple[ArrayLike, ArrayLike] | None = None
    ) -> ActionSpace:
        """Statistics of the sound actions of `episodes`. `bounds`, (low, high), default to their range."""
        actions = finite_rows(self.sound_actions[self.starts(1, episodes)], f"actions in {self.path}")
        low, high = (actions.min(0), actions.max(0)) if bounds is None else map(np.asarray, bounds)
        if low.size not in (1, actions.shape[1]):
            raise Error(
                f"The actions in {self.path} have {actions.shape[1]} dimensions, "
                f"and the task's have {low.size}. Name the task that the data came from."
            )
        mean, std = moments(actions)
        low, high = (np.broadcast_to(bound, mean.shape) for bound in (low, high))
        values = tuple(few_values(each) for each in actions.clip(low, high).T)
        sizes = {"mean": mean, "std": std, "low": low, "high": high}
        return ActionSpace(
            **{key: x.tolist() for key, x in sizes.items()}, values=values if any(values) else ()
        )
