"""The shape and type of a dataset's column, and which columns hold images."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from wmrt.images import HighBitDepthError, decode

DEPTH = "depth"  # the dtype of images with more than 8 bits a pixel, whose range is unknown
LEAST_SIDE = 4  # of a picture
MIN_IMAGE_TENSOR_SIDE = 8


class Column(NamedTuple):
    shape: tuple[int, ...]  # of one row
    dtype: str


def image_shape(row: tuple[int, ...]) -> tuple[int, int, int] | None:
    """(H, W, 3), if a row of this shape is a picture: grey, RGB or RGBA, with its channels last or first."""
    if len(row) == 3 and row[2] in (1, 3, 4):
        return row[0], row[1], 3
    if len(row) == 3 and row[0] in (1, 3, 4):
        return row[1], row[2], 3
    return (row[0], row[1], 3) if len(row) == 2 and min(row) >= LEAST_SIDE else None


def has_image_size(row: tuple[int, ...]) -> bool:
    """Return whether a row of this shape has two axes as long as an image's, unlike a pose matrix."""
    return len(row) >= 2 and sorted(row)[-2] >= MIN_IMAGE_TENSOR_SIDE


def encoded_column(first: bytes) -> Column:
    """A column of byte strings holds pictures if its first is one."""
    try:
        return Column(decode(first).shape, "uint8")
    except HighBitDepthError as error:
        return Column(error.shape, DEPTH)
    except OSError:
        return Column((), "text")


def decode_into(out: np.ndarray, rows: np.ndarray, encoded: Iterable[bytes]) -> None:
    for row, each, frame in zip(rows, encoded, out, strict=True):
        if (found := decode(each)).shape != frame.shape:
            raise ValueError(f"row {row} is {found.shape[1]} × {found.shape[0]}, unlike the first frame.")
        frame[:] = found
