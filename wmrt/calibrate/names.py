"""What the names of action and sensor dimensions say: their types, and which belong to one joint."""

import re
from collections.abc import Sequence

from wmrt.data import Dataset
from wmrt.errors import Error
from wmrt.spec import ActionType, Spec

_TYPE_WORDS: dict[ActionType, set[str]] = {
    "position": {"pos", "position", "positions", "qpos"},
    "velocity": {"vel", "velocity", "velocities", "qvel", "speed", "rate", "rpm"},
    "delta": {"delta", "deltas", "rel", "relative", "diff"},
    "force": {"force", "forces", "torque", "torques", "tau", "effort", "efforts", "thrust"},
}
_AXES = ("x", "y", "z", "roll", "pitch", "yaw")
# Words that name an axis as well as a type, such as `vx` and `dyaw`.
_AXIS_TYPES: dict[str, ActionType] = {
    **{f"v{axis}": "velocity" for axis in _AXES},
    **{f"d{axis}": "delta" for axis in _AXES},
}
# Words that distinguish a command from its measurement, and not one joint from another.
_ROLE_WORDS = {"target", "goal", "cmd", "command", "desired", "measured", "present", "leader", "follower"}
# Parts and motions whose sensors commonly measure a velocity under the command's own name.
_DRIVE_WORDS = {
    *("wheel", "wheels", "track", "rotor", "propeller", "conveyor", "belt", "spindle", "throttle", "chassis"),
    *("drive", "forward", "lateral", "strafe", "turn", "linear", "angular", "twist"),
}
_GRIPPER_WORDS = {"gripper", "grip", "hand", "finger", "thumb", "jaw", "claw"}


def _split_words(name: str) -> list[str]:
    """Split snake_case, camelCase and dotted names into lower-case words and numbers."""
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+|[^\W\x00-\x7f]+", name)]


def get_named_types(name: str) -> set[ActionType]:
    """Return the types that the words of `name` state. A change of position is only a delta."""
    words = set(_split_words(name))
    types = {action_type for action_type, type_words in _TYPE_WORDS.items() if words & type_words}
    types |= {_AXIS_TYPES[word] for word in words if word in _AXIS_TYPES}
    if types == {"delta", "position"}:
        return {"delta"}
    return types


def get_joint_key(name: str) -> tuple[str, ...]:
    """Return `name` without its type and role, so that `elbow.pos` and `Elbow_target` are equal."""
    ignored = _ROLE_WORDS.union(*_TYPE_WORDS.values())
    words = _split_words(name)
    return tuple(word for word in words if word not in ignored) or tuple(words)


def is_drive_name(name: str) -> bool:
    """Return whether `name` suggests a velocity, as `left_wheel` and `base_x` do, without stating it."""
    words = set(_split_words(name))
    return bool(words & _DRIVE_WORDS) or ("base" in words and bool(words & {"x", "y", "theta"}))


def is_gripper_name(name: str) -> bool:
    return not _GRIPPER_WORDS.isdisjoint(_split_words(name))


def with_dimension_names(spec: Spec, dataset: Dataset) -> Spec:
    """Return `spec` with the dimension names of `dataset`, keeping its own where the dataset has none.

    Raises:
        Error: If `dataset` has a name of `spec` at another index.
    """
    sensor_names = {}
    for vector in spec.vectors:
        names = _merge_names(spec.sensor_names.get(vector.name, ()), dataset, vector.name)
        if names:
            sensor_names[vector.name] = names
    action_names = _merge_names(spec.action_names, dataset, "action")
    return spec.model_copy(update={"action_names": action_names, "sensor_names": sensor_names})


def _merge_names(model_names: Sequence[str], dataset: Dataset, column: str) -> tuple[str, ...]:
    names = dataset.get_dimension_names(column) or ()
    model_keys = [get_joint_key(name) for name in model_names]
    for index, (name, model_name) in enumerate(zip(names, model_names, strict=False)):
        key = get_joint_key(name)
        is_moved = name != model_name and name in model_names
        if is_moved or (key != model_keys[index] and key in model_keys):
            raise Error(
                f"Dimension {index} of {column!r} is {name!r} in {dataset.path}, and {model_name!r} in the "
                f"model. Reorder that column as: {', '.join(model_names)}."
            )
    return tuple(names or model_names)
