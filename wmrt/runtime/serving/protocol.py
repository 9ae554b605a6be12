"""openpi's messages: msgpack dictionaries whose arrays are tagged dictionaries of their own."""

import re
from collections.abc import Iterable
from itertools import count
from typing import Any

import msgpack
import numpy as np

from wmrt.errors import Error, first_line

MAX_ITEMS = 4096  # of a list or a dictionary. Anything larger travels as an array
MAX_CONTAINERS = 1024  # in a message
_NUMERIC_DTYPE = re.compile(r"[<>|=]?[biuf][1248]")


def pack_message(message: dict[str, Any]) -> bytes:
    return msgpack.packb(message, default=_encode_array)


def unpack_message(frame: bytes | str) -> dict[Any, Any]:
    """Return a request with its arrays still tagged, so that an entry which is not used cannot be refused.

    Entries whose keys are not strings are dropped, and extension types become None.
    """
    if isinstance(frame, str):
        raise Error("A request is a binary frame of msgpack, and not text.")
    container_counter = count(1)

    def count_container(container: Any) -> Any:
        if next(container_counter) > MAX_CONTAINERS:  # a few megabytes of empty lists would take gigabytes
            raise Error(f"A request holds at most {MAX_CONTAINERS} lists. Send images as NumPy arrays.")
        return container

    def create_dictionary(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
        return count_container({key: value for key, value in pairs if isinstance(key, str | bytes)})

    try:
        message = msgpack.unpackb(
            frame,
            object_pairs_hook=create_dictionary,
            list_hook=count_container,
            ext_hook=lambda code, data: None,
            strict_map_key=False,
            unicode_errors="replace",
            max_array_len=MAX_ITEMS,
            max_map_len=MAX_ITEMS,
        )
    except (ValueError, TypeError, OverflowError, msgpack.UnpackException) as error:
        raise Error(f"The request is malformed: {first_line(error)}") from error
    if not isinstance(message, dict) or is_tagged(message):
        raise Error("A request must be a dictionary of the model's inputs.")
    return message


def is_tagged(value: Any) -> bool:
    """Return whether `value` is the encoding of a NumPy array or scalar."""
    return isinstance(value, dict) and (b"__ndarray__" in value or b"__npgeneric__" in value)


def decode_value(value: Any, name: str) -> Any:
    """Return `value` with its tagged arrays and scalars decoded, without copying. `name` is for errors."""
    if isinstance(value, list):
        return [decode_value(item, name) if is_tagged(item) else item for item in value]
    if not is_tagged(value):
        return value
    dtype = value.get(b"dtype")
    if not (isinstance(dtype, str) and _NUMERIC_DTYPE.fullmatch(dtype)):
        raise Error(f"{name} must hold plain numbers; got the type {dtype!r:.40}.")
    try:
        if b"__ndarray__" in value:
            return np.frombuffer(value[b"data"], dtype).reshape(value[b"shape"])
        return np.dtype(dtype).type(value[b"data"])
    except (ValueError, TypeError, KeyError, OverflowError) as error:
        raise Error(f"{name} is a malformed array: {first_line(error)}") from error


def _encode_array(array: np.ndarray) -> dict[bytes, Any]:
    return {b"__ndarray__": True, b"data": array.tobytes(), b"dtype": array.dtype.str, b"shape": array.shape}
