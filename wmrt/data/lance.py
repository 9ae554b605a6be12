"""Lance datasets, as stable-worldmodel writes them: JPEG frames and lists of floats."""

from pathlib import Path

import lance
import numpy as np

from wmrt.data import arrow
from wmrt.data.boundaries import set_episodes_from_index
from wmrt.data.columns import decode_into
from wmrt.data.dataset import Dataset
from wmrt.errors import Error, first_line
from wmrt.images import convert_to_rgb


class LanceDataset(Dataset):
    format = "lance"

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        try:
            self._table = lance.dataset(path)
            first = self._table.head(1)
        except (OSError, ValueError, RuntimeError) as error:
            raise Error(f"{path} is damaged or not a Lance table: {first_line(error)}") from error
        if not len(first):
            raise Error(f"{path} holds no episodes.")
        self.columns = {name: arrow.describe(first[name]) for name in first.column_names}
        set_episodes_from_index(self)

    def _read_column(self, name: str) -> np.ndarray:
        return arrow.numbers(self._table.to_table(columns=[name]).column(0))

    def _read_frames(self, name: str, rows: np.ndarray, out: np.ndarray) -> None:
        if not len(rows):
            return
        values = self._table.take(rows, columns=[name]).column(0)
        if arrow.holds_lists(values):
            out[:] = [convert_to_rgb(array) for array in arrow.numbers(values)]
        else:
            decode_into(out, rows, values.to_pylist())

    def close(self) -> None:
        """Lance holds no file open."""
