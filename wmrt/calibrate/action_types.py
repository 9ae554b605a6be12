"""The type of each action dimension, which decides how a robot is held still."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, get_args

import numpy as np

from wmrt.calibrate.evidence import gather_evidence, get_sensor_columns
from wmrt.calibrate.names import get_joint_key, get_named_types, is_drive_name, is_gripper_name
from wmrt.calibrate.sensors import is_tracking
from wmrt.data import Dataset
from wmrt.errors import Error, choose
from wmrt.model.checkpoint import Checkpoint
from wmrt.spec import ActionType, ResolvedActionType
from wmrt.tasks import get_task

ACTION_TYPES: tuple[ActionType, ...] = get_args(ActionType)
MAX_IDLE_FRACTION = 0.25  # of the steps that a joint's target may spend at exactly 0

type DeclaredTypes = str | Sequence[str]  # one type for all dimensions or one for each; a string has commas


class ActionTypes(NamedTuple):
    """The result of `resolve_action_types`."""

    types: tuple[ResolvedActionType, ...]
    names: tuple[str, ...] | None  # of the action dimensions
    path: Path  # of the dataset

    @property
    def is_known(self) -> bool:
        return "unknown" not in self.types

    def format_types(self) -> str:
        """Return the types as --action-types takes them: one if all are equal, or else one for each."""
        return ",".join(self.types) if len(set(self.types)) > 1 else self.types[0]

    def format_request(self) -> str:
        """Return a message that lists the unknown dimensions, with the option that declares them."""
        labels = [
            f"{index} ({self.names[index]})" if self.names else str(index)
            for index, action_type in enumerate(self.types)
            if action_type == "unknown"
        ]
        option = self.format_types().replace("unknown", "TYPE").replace("relative", "delta")
        return (
            f"{self.path} does not show the type of action dimension{'s' * (len(labels) > 1)} "
            f"{', '.join(labels)}, so wmrt cannot tell which command stops the robot. "
            f"Add --action-types {option} with TYPE replaced by position (an absolute target, which holds "
            "by being repeated), or by velocity, delta or force (which hold at 0). The option takes one "
            f"type for all dimensions, or one for each of the {len(self.types)}, separated by commas."
        )

    def require_known(self) -> None:
        """Raise an Error that gives the option to add if any type is unknown."""
        if not self.is_known:
            raise Error(self.format_request())


def resolve_action_types(
    dataset: Dataset,
    action_types: DeclaredTypes | None = None,
    targets: Sequence[int] | None = None,
    task: str | None = None,
) -> ActionTypes:
    """Return the type of each action dimension. This needs no model.

    The sources are, in order of precedence: `action_types`, `targets`, the task, the dataset's dimension
    names, and statistics that are beyond doubt. A dimension that none of them settles is "unknown".

    Args:
        dataset: The recordings.
        action_types: One of position, velocity, delta and force for all dimensions, or one for each.
        targets: The indices of the dimensions of type position. All others hold at 0.
        task: The name of the task that the recordings come from.

    Raises:
        Error: If a declaration does not fit the dataset, or if the two declarations disagree.
    """
    names = dataset.get_dimension_names("action")
    types = get_declared_types(dataset.actions.shape[1], action_types, targets)
    if types is None and task:
        types = _get_task_types(task, dataset)
    if types is None:
        types = _infer_types(dataset, names)
    return ActionTypes(tuple(types), names, dataset.path)


def get_declared_types(
    action_dim: int, action_types: DeclaredTypes | None, targets: Sequence[int] | None
) -> list[ResolvedActionType] | None:
    """Return one type for each dimension, or None if neither `action_types` nor `targets` is given."""
    if any(not 0 <= index < action_dim for index in targets or ()):
        raise Error(f"data.targets names dimensions from 0 to {action_dim - 1}; got {list(targets or ())}.")
    if action_types is None:
        if targets is None:
            return None
        return ["position" if index in targets else "relative" for index in range(action_dim)]
    types = _expand_types(action_types, action_dim, "--action-types (data.action_types)")
    positions = [index for index, action_type in enumerate(types) if action_type == "position"]
    if targets is not None and set(targets) != set(positions):
        raise Error(
            f"--action-types (data.action_types) has positions in dimensions {positions}, and data.targets "
            f"has them in {list(targets)}. Give only one of the two."
        )
    return types


def get_stored_declaration(checkpoint: Checkpoint) -> tuple[list[str] | None, list[int] | None]:
    """Return the `action_types` and `targets` that reproduce the types of `checkpoint`.

    Before format 4, only a recipe's `data.targets` was known. The rest was a guess, and is not returned.
    """
    motion = checkpoint.spec.motion
    if motion and motion.types and motion.can_hold:
        if "relative" in motion.types:
            return None, np.flatnonzero(motion.absolute).tolist()
        return list(motion.types), None
    settings = (checkpoint.training or {}).get("recipe", {}).get("data", {})
    return settings.get("action_types"), settings.get("targets")


def _expand_types(declared: DeclaredTypes, action_dim: int, source: str) -> list[ResolvedActionType]:
    names = declared.split(",") if isinstance(declared, str) else declared
    if len(names) not in (1, action_dim):
        raise Error(
            f"{source} needs one type, or one for each of the {action_dim} action dimensions; "
            f"got {len(names)}."
        )
    choices: dict[str, ResolvedActionType] = {name: name for name in ACTION_TYPES}
    return [choose("action type", str(name), choices) for name in names] * (action_dim // len(names))


def _get_task_types(name: str, dataset: Dataset) -> list[ResolvedActionType]:
    task = get_task(name)
    action_dim = dataset.actions.shape[1]
    if task.action_types:
        return _expand_types(task.action_types, action_dim, f"{type(task).__name__}.action_types")
    return ["position" if task.absolute_actions else "relative"] * action_dim


def _infer_types(dataset: Dataset, names: Sequence[str] | None) -> list[ResolvedActionType]:
    """Return the types that the names and the statistics settle."""
    rows = dataset.starts(1)
    actions = dataset.sound_actions[rows]
    stated = [get_named_types(name) for name in names or [""] * actions.shape[1]]
    evidence = gather_evidence(dataset, use_cameras=any(len(types) != 1 for types in stated))
    namesakes = _get_namesakes(dataset, rows) if names else {}
    resolved: list[ResolvedActionType] = []
    for index, (types, commands) in enumerate(zip(stated, actions.T, strict=True)):
        if evidence.is_relative[index]:
            # A name such as `x.pos` may say what a delta changes, so the statistics put it in doubt.
            resolved.append(_get_only_type(types - {"position"}) if types else "relative")
            continue
        if names and not types:
            may_be_velocity = evidence.may_be_relative[index] or _suggests_velocity(names[index], commands)
            sensors = namesakes.get(get_joint_key(names[index]), [])
            types = _get_namesake_types(commands, sensors, set() if may_be_velocity else {"position"})
        if types:
            resolved.append(_get_only_type(types))
        elif evidence.is_position[index]:
            resolved.append("position")
        elif np.isfinite(commands).any() and not np.nan_to_num(commands).any():
            resolved.append("relative")  # 0 is the only command that was ever given
        else:
            resolved.append("unknown")
    return resolved


def _get_only_type(types: set[ActionType]) -> ResolvedActionType:
    return next(iter(types)) if len(types) == 1 else "unknown"


def _get_namesakes(
    dataset: Dataset, rows: np.ndarray
) -> dict[tuple[str, ...], list[tuple[set[ActionType], np.ndarray]]]:
    """Return the named types and the readings of each named sensor dimension, by its joint."""
    namesakes: dict[tuple[str, ...], list[tuple[set[ActionType], np.ndarray]]] = {}
    for column in get_sensor_columns(dataset):
        for index, name in enumerate(dataset.get_dimension_names(column) or ()):
            types = get_named_types(name) or get_named_types(column)
            readings = dataset.sound_vectors(column)[rows, index]
            namesakes.setdefault(get_joint_key(name), []).append((types, readings))
    return namesakes


def _suggests_velocity(name: str, commands: np.ndarray) -> bool:
    """Return whether a dimension is named like a drive, or idles at exactly 0 and is no gripper."""
    idles_at_zero = (commands == 0).mean() > MAX_IDLE_FRACTION
    return is_drive_name(name) or (bool(idles_at_zero) and not is_gripper_name(name))


def _get_namesake_types(
    commands: np.ndarray, sensors: Sequence[tuple[set[ActionType], np.ndarray]], default: set[ActionType]
) -> set[ActionType]:
    """Return the type of the sensors of the same name that track `commands`, or none if they disagree.

    The name alone is not enough: a delta is often named after the coordinate that it changes. A sensor whose
    name states no type has the `default`.
    """
    found: set[ActionType] = set()
    for types, readings in sensors:
        if is_tracking(commands, readings):
            found |= types or default
    return found if len(found) == 1 else set()
