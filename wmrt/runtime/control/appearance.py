"""How unlike the recordings an image is, and whether a transform of its channels or axes explains that."""

from collections.abc import Mapping

import numpy as np

from wmrt.images import resize

THUMBNAIL_SIZE = 16
GRID_SIZE = 4

_CELL_INDICES = np.arange(GRID_SIZE * GRID_SIZE * 3).reshape(GRID_SIZE, GRID_SIZE, 3)
_CELL_SIZE = THUMBNAIL_SIZE // GRID_SIZE
_PIXEL_CELLS = _CELL_INDICES.repeat(_CELL_SIZE, 0).repeat(_CELL_SIZE, 1).ravel()
_CELL_AVERAGES = np.eye(_CELL_INDICES.size, dtype=np.float32)[_PIXEL_CELLS] / _CELL_SIZE**2

# Each cause, with the order of a descriptor's cells that undoes it.
_SWAPPED_CHANNELS = "the colour channels are swapped (BGR instead of RGB)"
_ORIENTATIONS = {
    "the image is upside down (rotated by 180°)": _CELL_INDICES[::-1, ::-1],
    "the image is flipped vertically": _CELL_INDICES[::-1],
    "the image is flipped horizontally (mirrored)": _CELL_INDICES[:, ::-1],
    "the image is rotated by 90° clockwise": np.rot90(_CELL_INDICES),
    "the image is rotated by 90° anticlockwise": np.rot90(_CELL_INDICES, -1),
}
_TRANSFORMS = {
    _SWAPPED_CHANNELS: _CELL_INDICES[..., ::-1],
    **_ORIENTATIONS,
    **{f"{_SWAPPED_CHANNELS}, and {cause}": cells[..., ::-1] for cause, cells in _ORIENTATIONS.items()},
}
TRANSFORM_CAUSES = tuple(_TRANSFORMS)
# The identity comes first. No transform changes the brightness or the contrast, which follow the cells.
_PERMUTATIONS = np.array(
    [[*cells.ravel(), cells.size, cells.size + 1] for cells in (_CELL_INDICES, *_TRANSFORMS.values())]
)


def make_thumbnails(frames: np.ndarray) -> np.ndarray:
    """Return uint8 `frames`, (..., H, W, 3), as float32 (..., 768)."""
    return resize(frames, THUMBNAIL_SIZE).reshape(*frames.shape[:-3], -1).astype(np.float32)


def compute_descriptors(thumbnails: np.ndarray) -> np.ndarray:
    """Return (..., 50): each cell's colour over the brightness, the log brightness and log contrast."""
    row_size = 3 * THUMBNAIL_SIZE
    cells = thumbnails @ _CELL_AVERAGES + 1
    brightness = cells.sum(-1, keepdims=True) / cells.shape[-1]
    rows = thumbnails.reshape(*thumbnails.shape[:-1], THUMBNAIL_SIZE, row_size)
    edges = abs(thumbnails[..., row_size:] - thumbnails[..., :-row_size]).sum(-1)
    edges += abs(rows[..., 3:] - rows[..., :-3]).sum((-2, -1))
    contrast = edges[..., None] / ((THUMBNAIL_SIZE - 1) * row_size * brightness)
    return np.concatenate([cells / brightness, np.log(brightness), np.log(contrast + 0.003)], -1)


class AppearanceModel:
    """A Gaussian over each camera's descriptors. Novelty is the Mahalanobis distance from its mean."""

    def __init__(self, arrays: Mapping[str, np.ndarray]) -> None:
        self.mean = arrays["familiar.mean"]
        self._whitening = arrays["familiar.whiten"]

    def compute_scores(self, descriptors: np.ndarray) -> np.ndarray:
        """Return the squared novelty of `descriptors`, (..., cameras, 50), as they are and transformed.

        Returns:
            (..., cameras, 1 + len(TRANSFORM_CAUSES)). The first entry is for the image as it is, and each
            other for the image with that cause undone.
        """
        whitened = (descriptors.take(_PERMUTATIONS, -1) - self.mean[:, None]) @ self._whitening
        return np.square(whitened).sum(-1)

    def compute_novelty(self, frames: np.ndarray) -> np.ndarray:
        """Return the novelty of uint8 `frames`, (..., cameras or 1, H, W, 3), as (..., cameras)."""
        return np.sqrt(self.compute_scores(compute_descriptors(make_thumbnails(frames)))[..., 0])


def select_transforms(is_distinct: np.ndarray) -> np.ndarray:
    """Return which transforms to test, given those that differ from the recordings: (cameras, transforms).

    A combination is tested only if both of its parts are, so that a symmetric scene is not called flipped.
    """
    count = len(_ORIENTATIONS)
    is_selected = is_distinct.copy()
    is_selected[:, 1 + count :] &= is_distinct[:, :1] & is_distinct[:, 1 : 1 + count]
    return is_selected
