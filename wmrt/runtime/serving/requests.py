"""Turning a client's message into the model's inputs. Every size is checked before anything is computed."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from wmrt.errors import Error
from wmrt.images import check_frames, resize
from wmrt.runtime.bundle import Bundle
from wmrt.runtime.control.appearance import AppearanceModel
from wmrt.runtime.serving.protocol import decode_value, is_tagged, unpack_message

NO_BATCH = "A connection serves one robot, so send no batch"


class Request(NamedTuple):
    observation: dict[str, np.ndarray]
    goal: dict[str, np.ndarray] | None
    is_reset: bool
    executed: np.ndarray | None


class RequestParser:
    """Reads the entries that the model uses, and ignores all others."""

    def __init__(self, bundle: Bundle, key_map: Mapping[str, str] | None = None) -> None:
        """`key_map` gives an input's key in requests: "a", "a/b" for a nested one, or "a+b" to join two."""
        self._bundle = bundle
        self._spec = spec = bundle.manifest.spec
        self._vector_sizes = {vector.name: vector.dim for vector in spec.vectors}
        if spec.readout:
            readout_names = (spec.readout.name, *spec.readout.aliases)
            self._vector_sizes = dict.fromkeys(readout_names, spec.readout.dim) | self._vector_sizes
        self._goal_names = (*spec.cameras, *self._vector_sizes)
        self._key_map = dict(key_map or {})
        for name, key in self._key_map.items():
            if name not in self._goal_names:
                raise Error(f"The key map names {name!r}. This model's inputs are: {', '.join(spec.inputs)}.")
            if not all(key.split("+")) or ("+" in key and name in spec.cameras):
                raise Error(f"The key map needs one key for a camera, or several for a sensor; got {key!r}.")

    def parse_request(self, frame: bytes | str) -> Request:
        message = unpack_message(frame)
        is_reset = decode_value(message.get("reset", False), "reset")
        if not isinstance(is_reset, bool | int | np.bool_ | np.integer):
            raise Error("`reset` must be true or false.")
        executed = message.get("executed")
        if executed is not None:
            executed = _read_vector(executed, "executed", self._spec.actions.dim)
        observation = self._read_inputs(message, self._spec.inputs, "obs")
        for name in self._key_map.keys() & self._spec.inputs - observation.keys():
            raise Error(f"The request has no {self._key_map[name]!r}, which the key map gives for {name!r}.")
        goal = self._read_goal(message.get("goal"))
        return Request(
            self._resize_images(observation), goal and self._resize_images(goal), bool(is_reset), executed
        )

    def _read_goal(self, goal: Any) -> dict[str, np.ndarray] | None:
        if goal is None:
            return None
        spec = self._spec
        if is_tagged(goal) or not isinstance(goal, dict):
            if len(spec.cameras or spec.inputs) > 1:
                raise Error(f"goal must be a dict of this model's inputs: {', '.join(spec.inputs)}.")
            goal = {spec.inputs[0]: goal}
        if not (arrays := self._read_inputs(goal, self._goal_names, "goal")):
            raise Error(f"goal has none of this model's inputs: {', '.join(spec.inputs)}.")
        return arrays

    def _read_inputs(
        self, message: dict[Any, Any], names: tuple[str, ...], label: str
    ) -> dict[str, np.ndarray]:
        """Return those of `names` that `message` holds, under their mapped keys or else their own."""
        arrays = {}
        for name in names:
            keys = self._key_map[name].split("+") if name in self._key_map else []
            values = [_find_entry(message, key) for key in keys]
            if not values or any(value is None for value in values):
                values = [message.get(name)]
            if values[0] is None:
                continue
            value_label = f"{label}[{name!r}]"
            if name in self._spec.cameras:
                arrays[name] = _read_image(values[0], value_label)
            else:
                size = self._vector_sizes[name]
                arrays[name] = np.concatenate([_read_vector(value, value_label, size) for value in values])
        return arrays

    def _resize_images(self, arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        cameras = self._spec.cameras
        return {
            name: self._resize_image(array, cameras.index(name)) if name in cameras else array
            for name, array in arrays.items()
        }

    def _resize_image(self, image: np.ndarray, camera_index: int) -> np.ndarray:
        """Return `image` at the model's size, without its letterbox if that is more like the recordings."""
        size = self._spec.architecture.image_size
        content = crop_letterbox(image)
        if content.shape == image.shape or self._spec.familiar is None:
            return resize(image, size)
        candidates = np.stack([resize(image, size), resize(content, size)])
        novelty = AppearanceModel(self._bundle.weights).compute_novelty(candidates[:, None])
        return candidates[novelty[:, camera_index].argmin()]


def crop_letterbox(image: np.ndarray) -> np.ndarray:
    """Return `image`, (H, W, 3), without the black bars that centre it: above and below, or at its sides."""
    for axis in (0, 1):
        lines = image.swapaxes(0, axis)
        if lines[-1].any():  # an odd line of padding is at the end
            continue
        (content,) = np.nonzero(lines.any((1, 2)))
        if len(content):
            trailing_count = len(lines) - 1 - content[-1]
            start = min(content[0], trailing_count)
            stop = len(lines) - min(trailing_count, start + 1)
            return lines[start:stop].swapaxes(0, axis)
    return image


def _find_entry(message: Any, key: str) -> Any:
    """Return the entry under `key`, whose slashes may be literal or separate nested keys, or None."""
    if not isinstance(message, dict):
        return None
    if key in message:
        return message[key]
    for index, character in enumerate(key):
        if (
            character == "/"
            and (entry := _find_entry(message.get(key[:index]), key[index + 1 :])) is not None
        ):
            return entry
    return None


def _read_image(value: Any, label: str) -> np.ndarray:
    """Return a channel-first or channel-last image as uint8 (H, W, 3)."""
    image = decode_value(value, label)
    if not isinstance(image, np.ndarray):
        raise Error(f"{label} must be a NumPy array of uint8; got a {type(image).__name__}.")
    if image.ndim > 3:
        raise Error(f"{NO_BATCH}: {label} has shape {image.shape}.")
    if image.ndim == 3 and image.shape[0] == 3 and image.shape[-1] != 3:
        image = np.moveaxis(image, 0, -1)
    return check_frames(image, label, (3,))


def _read_vector(value: Any, label: str, max_size: int) -> np.ndarray:
    vector = decode_value(value, label)
    if isinstance(vector, list):
        if len(vector) > max_size or not all(np.isscalar(item) or item is None for item in vector):
            raise Error(f"{NO_BATCH}: {label} must be a list of {max_size} numbers.")
    elif np.ndim(vector) > 1:
        raise Error(f"{NO_BATCH}: {label} has shape {np.shape(vector)}.")
    elif np.size(vector) > max_size:
        raise Error(f"{label} must be {max_size} numbers; got {np.size(vector)}.")
    try:
        return np.array(vector, np.float64, ndmin=1)
    except (TypeError, ValueError) as error:
        raise Error(f"{label} must be {max_size} numbers; got a {type(vector).__name__}.") from error
