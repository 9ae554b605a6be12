"""Small datasets, written with h5py alone, whose every value names the row that it came from."""

import h5py
import numpy as np

from wmrt.data.hdf5 import strided_name
from wmrt.data.recording import Recording


def numbered(lengths, size=8):
    """Columns in which frame r spells r in its first two channels, action r is (r, -r), and state r is 2r."""
    rows = np.arange(sum(lengths))
    pixels = np.zeros((len(rows), size, size, 3), np.uint8)
    pixels[..., 0], pixels[..., 1] = (rows % 256)[:, None, None], (rows // 256)[:, None, None]
    action = np.stack([rows, -rows], axis=1).astype(np.float32)
    return {"pixels": pixels, "action": action, "state": 2.0 * rows[:, None]}


def row_of(frames):
    return frames[..., 0, 0, 0].astype(int) + 256 * frames[..., 0, 0, 1].astype(int)


def walks(lengths, size=16, seed=0, speed=1):
    """A bright blob that the actions move: something that a model can learn."""
    rng = np.random.default_rng(seed)
    action = rng.uniform(-speed, speed, (sum(lengths), 2)).astype(np.float32)
    moves = np.split(action, np.cumsum(lengths)[:-1])
    state = np.concatenate([rng.uniform(0.3, 0.7, 2) + 0.04 * (x.cumsum(0) - x) for x in moves])
    grid = np.linspace(0, 1, size)
    y, x = (np.exp(-(((grid - state[:, axis, None]) / 0.2) ** 2)) for axis in (0, 1))
    pixels = (y[:, :, None, None] * x[:, None, :, None] * [255, 200, 100]).astype(np.uint8)
    return {"pixels": pixels, "action": action, "state": state}


def write(path, lengths, columns, attrs=None, **pixel_layout):
    with h5py.File(path, "w") as file:
        file.attrs.update(attrs or {})
        if lengths is not None:
            file["ep_len"], file["ep_offset"] = lengths, np.cumsum(lengths) - lengths
        for name, values in columns.items():
            file.create_dataset(name, data=values, **(pixel_layout if name == "pixels" else {}))
    return path


def write_strided(path, lengths, columns, stride):
    """Write the episodes with a frame only every `stride` steps, as `wmrt collect --stride` does."""
    path.touch()
    with Recording(path, None, None, stride=stride) as recording:
        for end, length in zip(np.cumsum(lengths), lengths, strict=True):
            episode = {name: values[end - length : end] for name, values in columns.items()}
            episode[strided_name("pixels", stride)] = episode.pop("pixels")[::stride]
            recording.add(episode)
    return path
