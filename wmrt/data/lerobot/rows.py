"""Finding each episode's rows in the tables, which are trusted over the episode metadata."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from wmrt.data import arrow
from wmrt.data.lerobot.meta import Episode
from wmrt.data.lerobot.storage import Storage, translate_read_errors
from wmrt.errors import Error

_INDEX_COLUMNS = ("episode_index", "frame_index", "timestamp")
# An episode is of no use without these columns, so a damaged page in one counts as a damaged table.
_ESSENTIAL_PREFIXES = ("action", "observation.state", "state")


class TableRows(NamedTuple):
    """The rows that one table has of one episode, in time order."""

    path: Path
    rows: np.ndarray
    frame_indices: np.ndarray | None
    timestamps: np.ndarray | None


class EpisodeRows(NamedTuple):
    """An episode and its rows. It has several `parts` if it continues in another table."""

    episode: Episode
    parts: list[TableRows]

    @property
    def length(self) -> int:
        return sum(len(part.rows) for part in self.parts)

    @property
    def frame_indices(self) -> np.ndarray | None:
        return _concatenate([part.frame_indices for part in self.parts])

    @property
    def timestamps(self) -> np.ndarray | None:
        return _concatenate([part.timestamps for part in self.parts])


def _concatenate(arrays: list[np.ndarray | None]) -> np.ndarray | None:
    present = [array for array in arrays if array is not None]
    return np.concatenate(present) if len(present) == len(arrays) else None


def find_episode_rows(
    storage: Storage, episodes: Sequence[Episode], has_shared_files: bool
) -> tuple[list[EpisodeRows], list[str]]:
    """Scan the tables for the rows of `episodes`.

    Args:
        storage: The dataset's tables.
        episodes: The episodes that the metadata lists.
        has_shared_files: Whether a table holds many episodes. If not, a table is one episode, whatever its
            `episode_index` column says: that is stale in renumbered datasets.

    Returns:
        The episodes that have rows, and a message for each table or episode that is left out.
    """
    owners = {episode.data_path: episode.episode_index for episode in episodes}
    candidates: dict[int, list[TableRows]] = defaultdict(list)
    errors: dict[Path, str] = {}
    for path in storage.list_tables(episodes):
        try:
            for index, part in _scan_table(storage, path, None if has_shared_files else owners[path]):
                candidates[index].append(part)
        except Error as error:
            errors[path] = str(error)
    if not errors and (renumbered := _match_by_position(episodes, candidates)):
        return renumbered, []
    # If the tables have unlisted episodes, they may be numbered differently, and only `length` can tell.
    is_length_required = not candidates.keys() <= {episode.episode_index for episode in episodes}
    found = []
    failures: dict[str, list[int]] = defaultdict(list)
    for episode in episodes:
        parts = candidates.pop(episode.episode_index, [])
        rows = _choose_rows(episode, parts)
        if rows and (rows.length == episode.length or not is_length_required):
            found.append(rows)
        elif parts:
            reason = f"{parts[0].path} has another number of their rows than the listed `length`."
            failures[reason].append(episode.episode_index)
        else:
            reason = errors.get(episode.data_path, f"{episode.data_path} has no rows for them.")
            failures[reason].append(episode.episode_index)
    for index, parts in candidates.items():
        failures[f"{parts[0].path} has their rows, and the episode metadata does not list them."].append(
            index
        )
    unreported = [message for message in errors.values() if message not in failures]
    return found, [*format_failures(failures), *unreported]


def _match_by_position(
    episodes: Sequence[Episode], candidates: dict[int, list[TableRows]]
) -> list[EpisodeRows] | None:
    """Return the episodes of a renumbered dataset, whose `episode_index` column is stale, or else None.

    Its takes have the listed lengths in the order in which they are stored, but not by their index.
    """
    takes = [part for parts in candidates.values() for part in parts]
    takes.sort(key=lambda part: (part.path, part.rows.min()))
    if [len(part.rows) for part in takes] != [episode.length for episode in episodes]:
        return None
    for episode in episodes:
        if [len(part.rows) for part in candidates.get(episode.episode_index, [])] != [episode.length]:
            return [EpisodeRows(listed, [part]) for listed, part in zip(episodes, takes, strict=True)]
    return None


def format_failures(failures: dict[str, list[int]]) -> list[str]:
    """Return a message for each reason in `failures`, which maps it to the affected episode indices."""
    messages = []
    for reason, indices in failures.items():
        runs = np.split(indices, np.flatnonzero(np.diff(indices) != 1) + 1)
        ranges = [f"{run[0]} to {run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
        messages.append(f"Left out episode{'s' if len(indices) > 1 else ''} {', '.join(ranges)}: {reason}")
    return messages


def _scan_table(storage: Storage, path: Path, owner: int | None) -> list[tuple[int, TableRows]]:
    """Return the rows of each take in a table, with its episode index. `owner` owns all rows, if given."""
    names = storage.read_column_names(path)
    table = storage.read_table(
        path, [name for name in names if name in _INDEX_COLUMNS or name.startswith(_ESSENTIAL_PREFIXES)]
    )
    if not len(table):
        return []
    with translate_read_errors(path):
        columns = {
            name: arrow.numbers(table[name]).reshape(len(table)).astype(np.float64)
            for name in _INDEX_COLUMNS
            if name in names
        }
        episode_indices = columns["episode_index"] if owner is None else np.full(len(table), owner)
    frame_indices = columns.get("frame_index")
    timestamps = columns.get("timestamp")
    sort_key = columns.get("frame_index", columns.get("timestamp", np.arange(len(table))))
    grouped = np.argsort(episode_indices, kind="stable")
    grouped = grouped[np.isfinite(episode_indices[grouped])]
    takes = []
    for episode_rows in np.split(grouped, np.flatnonzero(np.diff(episode_indices[grouped])) + 1):
        for rows in _split_takes(episode_rows, sort_key):
            take = TableRows(
                path,
                rows,
                None if frame_indices is None else frame_indices[rows],
                None if timestamps is None else timestamps[rows],
            )
            takes.append((int(episode_indices[rows[0]]), take))
    return takes


def _split_takes(rows: np.ndarray, sort_key: np.ndarray) -> list[np.ndarray]:
    """Return `rows` in time order: as one take, or as several if the episode was recorded again."""
    if not len(rows):
        return []
    keys = sort_key[rows]
    restarts = np.flatnonzero((keys[1:] == keys[0]) & (keys[:-1] > keys[0])) + 1
    return [take[np.argsort(sort_key[take], kind="stable")] for take in np.split(rows, restarts)]


def _choose_rows(episode: Episode, parts: list[TableRows]) -> EpisodeRows | None:
    """Return the last take of the listed length, or else all `parts` if they form one episode."""
    complete = [part for part in parts if len(part.rows) == episode.length]
    if complete:
        listed = [part for part in complete if part.path == episode.data_path]
        return EpisodeRows(episode, (listed or complete)[-1:])
    if not parts:
        return None
    joined = EpisodeRows(episode, parts)
    order = joined.timestamps if joined.frame_indices is None else joined.frame_indices
    is_sequence = len(parts) == 1 if order is None else (np.diff(order) > 0).all()
    return joined if is_sequence or joined.length == episode.length else None
