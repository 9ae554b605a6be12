"""Reading and resizing frames, the same way for collection, training and planning."""

import io
import os
import warnings

import numpy as np
from PIL import Image, ImageOps

from wmrt.errors import Error, first_line
from wmrt.files import PathLike, existing_file

MAX_PIXELS = 8192 * 8192
FORMATS = ("PNG", "JPEG", "WEBP", "BMP", "GIF", "TIFF", "PPM")  # Pillow hands some others to outside programs


class HighBitDepthError(ValueError):
    """A stored frame has 16-bit or 32-bit pixels, as a depth image does, whose range is unknown."""

    def __init__(self, mode: str, shape: tuple[int, int]) -> None:
        super().__init__(f"a frame has pixels of mode {mode}, and 8 bits a channel are needed.")
        self.shape = shape


def check_frames(frames: object, name: str, ranks: tuple[int, ...] = (3, 4)) -> np.ndarray:
    """`frames` as a uint8 RGB array of one of `ranks`, or an error that says what is expected."""
    shapes = " or ".join({3: "(H, W, 3)", 4: "(N, H, W, 3)", 5: "(N, T, H, W, 3)"}[rank] for rank in ranks)
    expected = f"{name} must be uint8 RGB with shape {shapes}"
    if isinstance(frames, str | os.PathLike):
        raise Error(f"{expected}; got a path. Read the file with wmrt.read_image.")
    if isinstance(frames, Image.Image) and frames.mode != "RGB":
        raise Error(f"{expected}; got an image in mode {frames.mode}. Use its convert('RGB').")
    try:
        array = np.asarray(frames)
    except (ValueError, TypeError, RuntimeError) as error:
        raise Error(f"{expected}: {first_line(error)}") from error
    if array.dtype != np.uint8:
        raise Error(f"{expected}, with values 0 to 255; got {array.dtype}.")
    if array.ndim not in ranks or array.shape[-1] != 3 or 0 in array.shape:
        channel_first = array.ndim >= 3 and array.shape[-3] == 3
        raise Error(
            f"{expected}; got {array.shape}." + (" Move the channel axis last." if channel_first else "")
        )
    _check_size(name, array.shape[-2], array.shape[-3])
    return array


def resize(frames: np.ndarray, size: int) -> np.ndarray:
    """uint8 (..., H, W, 3) to (..., size, size, 3), bilinear with antialiasing."""
    if frames.shape[-3:-1] == (size, size):
        return frames
    resized = np.empty((*frames.shape[:-3], size, size, 3), np.uint8)
    for index in np.ndindex(frames.shape[:-3]):
        image = Image.fromarray(frames[index]).resize((size, size), Image.Resampling.BILINEAR)
        resized[index] = np.asarray(image)
    return resized


def to_rgb(image: Image.Image) -> np.ndarray:
    """uint8 (H, W, 3), as a viewer shows it: what is transparent lies on white."""
    if image.mode.startswith("I;16"):  # Pillow would clip 16-bit grey, not scale it
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.array(image if image.mode == "RGB" else image.convert("RGB"))


def convert_to_rgb(array: np.ndarray) -> np.ndarray:
    """Return a uint8 grey, RGB or RGBA image, with its channels last or first, as (H, W, 3)."""
    if array.ndim == 3 and array.shape[2] not in (1, 3, 4):
        array = array.transpose(1, 2, 0)
    return to_rgb(Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array))


def decode(encoded: bytes) -> np.ndarray:
    """A frame that a dataset stores as JPEG, PNG or the like, with 8 bits a channel."""
    with Image.open(io.BytesIO(encoded), formats=FORMATS) as image:
        _check_size("A frame", *image.size)
        if image.mode.startswith(("I", "F")):
            raise HighBitDepthError(image.mode, (image.height, image.width))
        return to_rgb(image)


def read_image(path: PathLike) -> np.ndarray:
    """An image file as upright uint8 RGB, (H, W, 3)."""
    path = existing_file(path, "image")
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            Image.open(path, formats=FORMATS) as image,
        ):
            _check_size(str(path), *image.size)
            upright = ImageOps.exif_transpose(image)
            if (upright.mode, image.format) == ("I", "PPM"):
                upright = upright.convert("I;16")
            if upright.mode in ("I", "F"):
                raise Error(f"{path} has 32-bit pixels of unknown range. Save it with 8 bits a channel.")
            return to_rgb(upright)
    except Image.DecompressionBombError as error:
        raise Error(f"{path} is too large; the limit is {MAX_PIXELS:,} pixels. Scale it down.") from error
    except Image.UnidentifiedImageError as error:
        raise Error(f"{path} is not an image in one of these formats: {', '.join(FORMATS)}.") from error
    except (OSError, ValueError, SyntaxError) as error:
        raise Error(f"Cannot read {path} as an image: {first_line(error)}") from error


def _check_size(name: str, width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise Error(f"{name} is {width} × {height}; the limit is {MAX_PIXELS:,} pixels. Scale it down.")
