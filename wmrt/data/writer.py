"""Writing episodes to an HDF5 file that wmrt and stable-worldmodel both read."""

from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from wmrt import signals
from wmrt.data.columns import image_shape
from wmrt.data.dataset import PIXELS
from wmrt.data.recording import FILLED_IN, Recording
from wmrt.errors import Error, first_line
from wmrt.files import PathLike, atomic, expand, owned, writing
from wmrt.images import check_frames


class Writer:
    """Records a dataset. Once `add` has returned, its episode is in the file, whatever happens next.

    with Writer("data.h5") as writer:
        writer.add({"pixels": frames, "action": actions, "state": states})

    A file that exists is refused, unless `append` continues it or `overwrite` replaces it. It is replaced
    only when the first new episode is whole.
    """

    def __init__(
        self,
        path: PathLike,
        *,
        task: str | None = None,
        render: str | None = None,
        fps: float | None = None,
        compress: bool = True,
        append: bool = False,
        overwrite: bool = False,
    ) -> None:
        if append and overwrite:
            raise Error("Pass append or overwrite, not both.")
        if fps is not None and not 0 < fps < np.inf:
            raise Error(f"fps must be a positive number of steps a second; got {fps!r}.")
        self._path, self._append, self._overwrite = expand(path), append, overwrite
        self._open = partial(Recording, task=task, render=render, fps=fps, compress=compress)
        self._recording: Recording | None = None
        self._owner: ExitStack | None = None
        self.episodes = 0  # in the file

    def __enter__(self) -> Self:
        with ExitStack() as owner:
            owner.enter_context(owned(self._path))
            owner.callback(self._close)
            self.episodes = 0
            if self._path.exists() and self._append:
                with writing(self._path):
                    self._recording = self._open(self._path)
                self.episodes = self._recording.episodes
            elif self._path.exists() and not self._overwrite:
                raise Error(f"{self._path} exists. Name another file, or pass append=True or overwrite=True.")
            self._owner = owner.pop_all()
        return self

    def __exit__(self, failure: type[BaseException] | None, *details: object) -> None:
        assert self._owner is not None
        owner, self._owner = self._owner, None
        owner.close()
        if not failure and not self.episodes:
            raise Error(f"No episode was added, so {self._path} was not written.")

    def _close(self) -> None:
        recording, self._recording = self._recording, None
        if recording:
            recording.close()

    def add(self, episode: Mapping[str, ArrayLike]) -> None:
        """Append an episode: each column has a row a step, and row t's action is taken from frame t.

        A camera is uint8 (T, H, W, 3). `action` may have T rows or T - 1, since the last is never used.
        After an error, the earlier episodes are intact and more can be added.
        """
        if self._owner is None:
            raise Error("Use the Writer in a `with` block.")
        columns = episode_columns(episode, f"Episode {self.episodes}")
        with signals.deferred(), writing(self._path):
            if self.episodes:
                self._extend(columns)
            else:
                with atomic(self._path) as temporary, self._open(temporary) as first:
                    first.add(columns)
            self.episodes += 1

    def _extend(self, columns: Mapping[str, np.ndarray]) -> None:
        self._recording = self._recording or self._open(self._path)
        try:
            self._recording.add(columns)
        except BaseException:
            self._close()  # HDF5's own picture of the file may be ahead of the disk's
            raise


def episode_columns(episode: Mapping[str, ArrayLike], where: str) -> dict[str, np.ndarray]:
    """An episode as it is stored, or an error that says what is wrong with it."""
    if "action" not in episode:
        raise Error(f"{where} has no 'action' column.")
    columns = {}
    for name, given in episode.items():
        try:
            values = np.asarray(given)
        except ValueError as error:
            raise Error(f"{where}: {name!r} is not an array: {first_line(error)}") from error
        if name == PIXELS and not (values.dtype == np.uint8 and image_shape(values.shape[1:])):
            check_frames(values, PIXELS, ranks=(4,))
        if name in FILLED_IN:
            raise Error(f"{where}: leave out {name!r}, which the Writer fills in.")
        if values.dtype.kind not in "biuf" or not values.ndim or not values.size:
            raise Error(f"{where}: {name!r} must hold numbers, a row a step.")
        stored = name.replace("/", "_")  # stable-worldmodel cannot read HDF5 groups
        if stored in columns:
            raise Error(f"{where}: two columns would be stored as {stored!r}. Rename one.")
        columns[stored] = values
    actions = columns["action"].astype(np.float32).reshape(len(columns["action"]), -1)
    length = max(map(len, columns.values()))
    if len(actions) == length - 1:
        actions = np.pad(actions, ((0, 1), (0, 0)), constant_values=np.nan)
    columns["action"] = actions
    for name, values in columns.items():
        if len(values) != length:
            raise Error(f"{where}: {name!r} has {len(values)} rows, and another column has {length}.")
    return columns
