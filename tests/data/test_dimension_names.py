"""Dimension names, and datasets that are joined by them."""

import pickle

import numpy as np
import pytest

from tests.data.lerobot_files import CAMERA, get_table_path, set_columns, update_info, write
from wmrt import Error
from wmrt.data import open_dataset
from wmrt.data.inputs import align_dataset
from wmrt.data.lerobot.names import parse_dimension_names
from wmrt.spec import Spec, Vector


@pytest.mark.parametrize(
    ("names", "shape", "expected"),
    [
        (["pan", "lift"], (2,), ("pan", "lift")),
        ([["pan", "lift"]], (2,), ("pan", "lift")),
        ({"motors": ["pan", "lift"]}, (2,), ("pan", "lift")),
        ({"left": ["pan"], "right": ["pan"]}, (2,), ("left.pan", "right.pan")),
        ({"lift": 1, "pan": 0}, (2,), ("pan", "lift")),
        ([["a", "b"], ["x", "y", "z"]], (2, 3), ("a.x", "a.y", "a.z", "b.x", "b.y", "b.z")),
        ("gripper", (), ("gripper",)),
        (["state"], (7,), None),
        (None, (2,), None),
    ],
)
def test_each_form_of_names_is_flattened(names, shape, expected):
    assert parse_dimension_names(names, shape) == expected


STATE = "observation.state"
VALUES = {"pan": 1.0, "lift": 2.0, "grip": 3.0, "wrist": 4.0}


def write_joints(directory, action_names, state_names):
    """Write a dataset in which each dimension has the constant value that VALUES gives its name."""
    named = {"action": action_names, STATE: state_names}
    columns = {column: [[VALUES[name] for name in names]] * 4 for column, names in named.items()}
    set_columns(get_table_path(write(directory, 3, [4], embedded=True)), columns)
    return update_info(directory, {key: {"dtype": "float32", "names": names} for key, names in named.items()})


def test_actions_and_states_are_each_joined_by_name(tmp_path):
    first = write_joints(tmp_path / "a", ["pan", "lift", "grip"], ["pan", "lift"])
    second = write_joints(tmp_path / "b", ["grip", "pan", "lift"], ["lift", "pan"])
    dataset = open_dataset([first, second])
    assert dataset.get_dimension_names("action") == ("pan", "lift", "grip")
    assert dataset.actions[[0, 4]].tolist() == [[1, 2, 3]] * 2
    assert dataset.vectors(STATE).tolist() == [[1, 2]] * 8
    assert dataset.episode_ids[1] == open_dataset(second).episode_ids[0]


def test_action_parts_are_joined_by_their_column_names(tmp_path):
    for name, parts in (("a", ["action.arm", "action.grip"]), ("b", ["action.grip", "action.arm"])):
        write(tmp_path / name, 3, [4], embedded=True, names=parts)
        set_columns(get_table_path(tmp_path / name), {"action.grip": [7.0] * 4})
    dataset = open_dataset([tmp_path / "a", tmp_path / "b"])
    assert dataset.get_dimension_names("action") == ("arm.0", "arm.1", "grip")
    assert dataset.actions[[1, 5]].tolist() == [[1, -1, 7]] * 2


@pytest.mark.parametrize("names", [["pan", "wrist"], ["pan", "pan"], ["pan", "lift", "grip"]], ids=str)
def test_dimensions_with_other_names_are_refused(tmp_path, names):
    first = write_joints(tmp_path / "a", ["pan", "lift"], ["pan"])
    dataset = open_dataset([first, write_joints(tmp_path / "b", names, ["pan"])])
    with pytest.raises(Error, match=f"b has {', '.join(names)}, and an earlier dataset has pan, lift"):
        dataset.action_space()


def test_a_dataset_is_read_in_its_models_order(tmp_path):
    dataset = open_dataset(write_joints(tmp_path, ["pan", "lift"], ["grip", "pan"]))
    spec = Spec(
        cameras=[CAMERA],
        vectors=[Vector(name=STATE, mean=[0, 0], std=[1, 1])],
        actions=dataset.action_space(),
        action_names=["pan", "lift"],
        sensor_names={STATE: ["grip", "pan"]},
    )
    assert align_dataset(dataset, spec) is dataset
    permuted = spec.model_copy(
        update={"action_names": ("lift", "pan"), "sensor_names": {STATE: ("pan", "grip")}}
    )
    aligned = pickle.loads(pickle.dumps(align_dataset(dataset, permuted)))
    assert np.r_[aligned.actions[0], aligned.vectors(STATE)[0]].tolist() == [2, 1, 1, 3]
    with pytest.raises(Error, match="the model has pan, wrist"):
        align_dataset(dataset, spec.model_copy(update={"action_names": ("pan", "wrist")}))
