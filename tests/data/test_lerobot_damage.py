"""What is intact in a damaged LeRobot dataset is kept, and the rest is named."""

import pickle
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.damage import damaged
from tests.data.lerobot_files import (
    CAMERA,
    LENGTHS,
    assert_rows,
    encode,
    get_table_path,
    png,
    rows_of,
    set_columns,
    split_table,
    update_info,
    video,
    write,
)
from wmrt import Error
from wmrt.data import open_dataset
from wmrt.data.inputs import camera_columns, choose_inputs

WRIST = "observation.images.wrist"
STATE = "observation.state"
WITHOUT_SECOND_EPISODE = [*range(9), *range(23, 30)]


def remove_footer(path):
    path.write_bytes(path.read_bytes()[:-100])


@pytest.mark.parametrize("row_count", [9, 23, 15], ids=["two episodes", "one episode", "within an episode"])
@pytest.mark.parametrize("embedded", [False, True])
def test_rows_are_found_whatever_file_the_metadata_names(tmp_path, row_count, embedded):
    split_table(write(tmp_path, 3, embedded=embedded), row_count)
    assert_rows(open_dataset(tmp_path), range(30))
    set_columns(get_table_path(tmp_path, prefix="meta/episodes"), {"data/file_index": [1, 7, 0]})
    assert_rows(open_dataset(tmp_path), range(30))


@pytest.mark.parametrize("stale_indices", [[1, 2, 3], [2, 0, 1], [0, 0, 0]], ids=str)
def test_a_stale_episode_index_does_not_pair_rows_with_another_video(tmp_path, stale_indices):
    set_columns(get_table_path(write(tmp_path, 3)), {"episode_index": np.repeat(stale_indices, LENGTHS)})
    assert_rows(open_dataset(tmp_path), range(30))


def test_rows_of_another_length_are_kept_only_if_the_numbering_agrees(tmp_path):
    path = get_table_path(write(tmp_path, 3))
    pq.write_table(pq.read_table(path).slice(0, 28), path)
    assert_rows(open_dataset(tmp_path), range(28))
    set_columns(path, {"episode_index": np.repeat([1, 2, 3], [9, 14, 5])})
    with pytest.raises(Error, match="no whole episode"):
        open_dataset(tmp_path)


def test_the_last_take_of_a_retaken_episode_is_read(tmp_path):
    table = pq.read_table(get_table_path(write(tmp_path, 3)))
    first_take = table.slice(9, 5).set_column(1, STATE, table[STATE].slice(0, 5))
    pq.write_table(
        pa.concat_tables([table.slice(0, 9), first_take, table.slice(9)]), get_table_path(tmp_path)
    )
    assert_rows(open_dataset(tmp_path), range(30))


@pytest.mark.parametrize("prefixes", [["data"], ["meta/episodes"], ["data", "meta/episodes"]], ids=str)
def test_a_version_3_file_without_a_footer_is_named(tmp_path, caplog, prefixes):
    write(tmp_path, 3)
    set_columns(get_table_path(tmp_path, prefix="meta/episodes"), {"data/file_index": [0, 0, 1]})
    paths = {"data": split_table(tmp_path, 23), "meta/episodes": split_table(tmp_path, 2, "meta/episodes")}
    for prefix in prefixes:
        remove_footer(paths[prefix])
    assert_rows(open_dataset(tmp_path), range(23))
    assert all(f"{paths[prefix]} is truncated" in caplog.text for prefix in prefixes)


@pytest.mark.parametrize(
    "damage", [remove_footer, lambda path: path.write_bytes(b""), lambda path: path.unlink()]
)
@pytest.mark.parametrize("is_video", [False, True], ids=["table", "video"])
def test_a_damaged_version_2_episode_is_left_out_and_named(tmp_path, caplog, damage, is_video):
    path = video(write(tmp_path), 1)
    if is_video:
        encode(path, range(9, 23), movflags="faststart")
    else:
        path = tmp_path / "data/chunk-000/episode_000001.parquet"
    damage(path)
    assert_rows(open_dataset(tmp_path), WITHOUT_SECOND_EPISODE)
    assert "Left out episode 1: " in caplog.text and str(path) in caplog.text


def test_an_episode_with_a_short_video_does_not_read_the_next_ones_frames(tmp_path, caplog):
    encode(write(tmp_path, 3) / f"videos/{CAMERA}/chunk-000/file-000.mp4", [*range(20), *range(23, 30)])
    starts = {f"videos/{CAMERA}/from_timestamp": [0, 0.9, 2.0]}
    set_columns(get_table_path(tmp_path, prefix="meta/episodes"), starts)
    assert_rows(open_dataset(tmp_path), WITHOUT_SECOND_EPISODE)
    assert "has 11 frames for 14 rows" in caplog.text


def test_the_episodes_before_the_end_of_a_truncated_video_are_kept(tmp_path):
    path = write(tmp_path, 3) / f"videos/{CAMERA}/chunk-000/file-000.mp4"
    encode(path, range(30), movflags="faststart")
    path.write_bytes(path.read_bytes()[:-30])
    assert_rows(open_dataset(tmp_path), range(23))


def test_an_episode_whose_video_is_not_yet_encoded_is_left_out(tmp_path):
    locations = {f"videos/{CAMERA}/file_index": [0, None, 0], f"videos/{CAMERA}/chunk_index": [0, np.nan, 0]}
    set_columns(get_table_path(write(tmp_path, 3), prefix="meta/episodes"), locations)
    assert_rows(open_dataset(tmp_path), WITHOUT_SECOND_EPISODE)


def test_a_damaged_line_of_the_episode_list_is_named(tmp_path, caplog):
    path = write(tmp_path) / "meta/episodes.jsonl"
    path.write_text(path.read_text()[:-5])
    assert_rows(open_dataset(tmp_path), range(23))
    assert f"Line 3 of {path} is damaged" in caplog.text


@pytest.mark.parametrize("prefix", ["data", "meta/episodes"])
def test_a_dataset_with_no_intact_episode_names_the_damaged_file(tmp_path, prefix):
    remove_footer(get_table_path(write(tmp_path, 3), prefix=prefix))
    with pytest.raises(Error, match=f"no whole episode.*{prefix}/chunk-000/file-000.parquet is truncated"):
        open_dataset(tmp_path)


def test_a_damaged_image_is_named_by_its_table_and_row(tmp_path):
    images = [png(row) if row != 11 else {"bytes": b"damaged", "path": ""} for row in range(30)]
    set_columns(get_table_path(write(tmp_path, 3, embedded=True)), {CAMERA: images})
    with pytest.raises(Error, match=r"row 11 of .*file-000\.parquet"):
        open_dataset(tmp_path).prepare(CAMERA, 8)


def write_two_cameras(directory, missing_episodes):
    shutil.copytree(write(directory) / f"videos/{CAMERA}", directory / f"videos/{WRIST}")
    for index in missing_episodes:
        next(directory.glob(f"videos/{WRIST}/*/episode_{index:06d}.mp4")).unlink()
    return update_info(directory, {WRIST: {"dtype": "video"}})


@pytest.mark.parametrize("missing_episodes", [[0, 1], [0, 1, 2]], ids=["most", "all"])
def test_a_camera_without_its_videos_is_left_out_and_its_error_gives_the_path(tmp_path, missing_episodes):
    dataset = open_dataset(write_two_cameras(tmp_path, missing_episodes))
    assert_rows(dataset, range(30))
    assert choose_inputs(dataset, ()) == ([CAMERA], [STATE])
    assert dataset.select_inputs([CAMERA, STATE]) is dataset
    for reader in (dataset, open_dataset([dataset, dataset])):
        (column,) = camera_columns(reader, [WRIST])
        with pytest.raises(Error, match=f"videos/{WRIST}/chunk-000/episode_000000.mp4: no such file"):
            reader.frames([0], camera=column)


def test_only_the_selected_inputs_decide_which_episodes_are_intact(tmp_path):
    dataset = open_dataset(write_two_cameras(tmp_path, [1]))
    assert_rows(dataset, WITHOUT_SECOND_EPISODE)
    selected = pickle.loads(pickle.dumps(dataset.select_inputs([CAMERA, STATE])))
    assert_rows(selected, range(30))
    assert selected.cameras == [CAMERA]
    assert rows_of(selected.select_inputs([WRIST]).frames([9], camera=WRIST)) == [23]
    assert open_dataset([dataset, dataset]).select_inputs([STATE]).rows == 60


@pytest.fixture(scope="module")
def intact_directory(tmp_path_factory):
    return write(tmp_path_factory.mktemp("intact"), 3)


@given(st.data())
def test_any_damage_gives_a_dataset_or_an_error(intact_directory, data):
    path = data.draw(st.sampled_from(sorted(intact_directory.glob("**/file-000.*"))))
    contents = path.read_bytes()
    path.write_bytes(data.draw(damaged(contents)))
    try:
        dataset = open_dataset(intact_directory)
        assert len(dataset.frames(np.arange(dataset.rows), 8)) == len(dataset.actions)
    except Error as error:
        assert str(intact_directory) in str(error)
    finally:
        path.write_bytes(contents)
