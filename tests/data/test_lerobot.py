"""LeRobot folders that are written here, in which each frame's brightness tells its row."""

import io
import json
import pickle
import shutil
import tracemalloc

import av
import lance
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from tests.data.lerobot_files import (
    CAMERA,
    FPS,
    LENGTHS,
    assert_rows,
    encode,
    get_table_path,
    new,
    picture,
    rows_of,
    set_columns,
    update_info,
    video,
    write,
)
from wmrt import Error
from wmrt.data import open_dataset
from wmrt.data.collect import collect
from wmrt.data.inputs import choose_inputs
from wmrt.data.lerobot import writing
from wmrt.tasks import get_task
from wmrt.tools.inspect import describe

DEPTH_CAMERA = "observation.images.depth"


@pytest.mark.parametrize("options", [{}, {"embedded": True}, {"codec": "mpeg4"}], ids=str)
@pytest.mark.parametrize("version", [2, 3])
def test_every_frame_is_its_rows_in_any_order_and_from_the_cache(tmp_path, version, options):
    data, rows = (
        open_dataset(write(tmp_path, version, **options)),
        np.random.default_rng(0).integers(30, size=40),
    )
    assert (data.lengths.tolist(), data.fps) == (list(LENGTHS), FPS)
    assert choose_inputs(data, ()) == ([CAMERA], ["observation.state"])
    assert data.vectors("observation.state")[rows, 0].tolist() == rows.tolist() == rows_of(data.frames(rows))
    assert [rows_of(data.frames([row]))[0] for row in range(30)] == list(range(30))
    direct = data.frames(rows, 8)
    assert data.prepare(CAMERA, 8) and np.array_equal(data.frames(rows, 8), direct)


def test_a_version_2_file_is_one_episode_whatever_number_it_gives_itself(tmp_path):
    table = pq.read_table(path := write(tmp_path, embedded=True) / "data/chunk-000/episode_000000.parquet")
    pq.write_table(table.set_column(3, "episode_index", [[77] * 9]), path)
    assert rows_of(open_dataset(tmp_path).frames([8, 9])) == [8, 9]


def test_a_video_that_has_changed_is_decoded_again(tmp_path):
    open_dataset(write(tmp_path)).prepare(CAMERA, 8)
    encode(video(tmp_path, 0), [20] * 9)
    (data := open_dataset(tmp_path)).prepare(CAMERA, 8)
    assert rows_of(data.frames([0, 9], 8)) == [20, 9]


@pytest.mark.parametrize(
    ("names", "width"),
    [(("actions", "state"), 2), (("action.arm", "action.hand", "observation.state.arm"), 4)],
)
def test_irregular_names_are_found(tmp_path, names, width):
    data = open_dataset(write(tmp_path, names=names))
    assert data.actions.shape == (30, width) and data.vectors(data.state)[5].tolist() == [5, -5]


def test_sets_of_both_versions_join_unless_their_rates_differ(tmp_path):
    folders = [write(tmp_path / "a"), write(tmp_path / "b", 3, names=("actions", "observation.state"))]
    data = open_dataset(folders)
    assert data.prepare(CAMERA, 8) and rows_of(data.frames([3, 34], 8)) == [3, 4] and data.state
    info = folders[1] / "meta/info.json"
    info.write_text(info.read_text().replace('"fps": 10', '"fps": 10.5'))
    with pytest.raises(Error, match="same frame rate"):
        open_dataset(folders)


@pytest.mark.parametrize(
    "transform",
    [
        lambda times: 1.02 * times,
        lambda times: 1.3 * times,
        lambda times: times + 1 / FPS,
        lambda times: times + 1.7e9,
        lambda times: times + 0.04 * np.sin(np.arange(30)),
        lambda times: 0 * times,
        lambda times: None,
    ],
    ids=["2% drift", "30% drift", "one step late", "epoch", "jitter", "constant", "absent"],
)
def test_frames_and_rows_of_equal_number_pair_in_order(tmp_path, transform):
    path = get_table_path(write(tmp_path, 3))
    set_columns(path, {"timestamp": transform(pq.read_table(path)["timestamp"].to_numpy())})
    assert_rows(open_dataset(tmp_path), range(30))


def test_wall_clock_episode_boundaries_do_not_shift_the_frames(tmp_path):
    boundaries = 1.1 * np.cumsum([0, *LENGTHS]) / FPS
    times = {
        f"videos/{CAMERA}/from_timestamp": boundaries[:-1],
        f"videos/{CAMERA}/to_timestamp": boundaries[1:],
    }
    set_columns(get_table_path(write(tmp_path, 3), prefix="meta/episodes"), times)
    assert_rows(open_dataset(tmp_path), range(30))


def test_a_video_with_a_variable_frame_rate_pairs_in_order(tmp_path):
    with av.open(video(write(tmp_path), 0), "w") as container:
        stream = container.add_stream("h264", 1000, width=32, height=24)
        for row, milliseconds in enumerate([0, 90, 230, 300, 310, 520, 2600, 2700, 2790]):
            frame = av.VideoFrame.from_ndarray(picture(row), "rgb24")
            frame.pts = milliseconds
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    dataset = open_dataset(tmp_path)
    assert_rows(dataset, range(30))
    assert rows_of(dataset.frames([1, 7])) == [1, 7]


@pytest.mark.parametrize(("first_timestamp", "frames"), [(0.3, [29, 29, 29, *range(9)]), (100, range(11))])
def test_a_video_with_more_frames_pairs_by_timestamp(tmp_path, first_timestamp, frames):
    encode(video(write(tmp_path), 0), frames)
    timestamps = first_timestamp + np.arange(9) / FPS
    set_columns(tmp_path / "data/chunk-000/episode_000000.parquet", {"timestamp": timestamps})
    assert_rows(open_dataset(tmp_path), range(30))


def test_an_action_before_removed_rows_is_not_learnt_from(tmp_path):
    path = write(tmp_path, lengths=[9]) / "data/chunk-000/episode_000000.parquet"
    set_columns(path, {"frame_index": np.arange(9)})
    pq.write_table(pq.read_table(path).take([0, 1, 2, 6, 7, 8]), path)
    assert_rows(open_dataset(tmp_path), [0, 1, 2, 6, 7, 8])
    actions = open_dataset([tmp_path, tmp_path]).sound_actions
    assert np.flatnonzero(np.isnan(actions[:, 0])).tolist() == [2, 5, 8, 11]


def test_inspect_reports_timestamps_that_contradict_fps(tmp_path):
    assert describe(write(tmp_path, 3))["warnings"] == []
    set_columns(get_table_path(tmp_path), {"timestamp": np.arange(30) / 5})
    assert "advance by 0.2 a step, but fps=10" in describe(tmp_path)["warnings"][0]


@pytest.mark.parametrize("version", [2, 3])
def test_missing_path_templates_take_lerobots_defaults(tmp_path, version):
    write(tmp_path, version, lengths=(9, 14))
    if version == 2:
        (tmp_path / f"videos/{CAMERA}/chunk-000").rename(new(tmp_path / f"videos/chunk-000/{CAMERA}"))
    assert_rows(open_dataset(update_info(tmp_path, data_path=None, video_path=None)), range(23))


@pytest.mark.parametrize("shape", [(2, 3), (4, 4), (2, 4, 4), (1, 2, 1, 3)], ids=str)
@pytest.mark.parametrize("is_tensor", [False, True], ids=["lists", "extension type"])
def test_nested_columns_are_flattened(tmp_path, shape, is_tensor):
    values = np.arange(30 * np.prod(shape), dtype=np.float32).reshape(30, *shape)
    nested = pa.FixedShapeTensorArray.from_numpy_ndarray(values) if is_tensor else values.tolist()
    write(tmp_path, 3, names=["action.grippers"])
    set_columns(get_table_path(tmp_path), {"action.arms": nested, "observation.state": nested})
    dataset = open_dataset(tmp_path)
    assert dataset.actions[5].tolist() == [5, -5, *values[5].ravel()]
    assert np.array_equal(dataset.vectors(dataset.state), values.reshape(30, -1))
    assert choose_inputs(dataset, [dataset.state]) == ([], [dataset.state])


def test_a_null_in_a_nested_column_is_nan(tmp_path):
    values = [None, [None, [1.0, 2.0]], *[[[1.0, None], [3.0, 4.0]]] * 28]
    set_columns(get_table_path(write(tmp_path, 3)), {"observation.state": values})
    assert np.isnan(open_dataset(tmp_path).vectors("observation.state")).sum(1)[:3].tolist() == [4, 2, 1]


def test_uint8_arrays_are_a_camera(tmp_path):
    set_columns(
        get_table_path(write(tmp_path, 3)), {"side": [picture(row)[:8, :8].tolist() for row in range(30)]}
    )
    path = get_table_path(tmp_path)
    set_columns(path, {"side": pq.read_table(path)["side"].cast(pa.list_(pa.list_(pa.list_(pa.uint8()))))})
    assert rows_of(open_dataset(tmp_path).frames([29, 3], camera="side")) == [29, 3]


def add_depth_camera(directory, encoding):
    depth = np.linspace(500, 800, 32 * 32).reshape(32, 32).astype(np.uint16)
    if encoding == "video":
        path = new(directory / f"videos/{DEPTH_CAMERA}/chunk-000/episode_000000.mp4")
        with av.open(path, "w") as container:
            stream = container.add_stream("h264", FPS, width=32, height=32, pix_fmt="yuv420p10le")
            for _ in range(9):
                container.mux(stream.encode(av.VideoFrame.from_ndarray(depth, "gray16le")))
            container.mux(stream.encode())
        return {"dtype": "video", "info": {"is_depth_map": True}}
    if encoding == "array":
        value = depth.tolist()
    else:
        image = Image.fromarray(depth if encoding == "PNG" else depth.astype(np.float32) / 1000)
        image.save(stream := io.BytesIO(), encoding)
        value = {"bytes": stream.getvalue(), "path": ""}
    set_columns(directory / "data/chunk-000/episode_000000.parquet", {DEPTH_CAMERA: [value] * 9})
    return {"dtype": "int64" if encoding == "array" else "image"}


@pytest.mark.parametrize("encoding", ["PNG", "TIFF", "video", "array"])
def test_a_depth_camera_is_left_out_and_named(tmp_path, caplog, encoding):
    update_info(write(tmp_path, lengths=[9]), {DEPTH_CAMERA: add_depth_camera(tmp_path, encoding)})
    dataset = open_dataset(tmp_path)
    assert choose_inputs(dataset, ()) == ([CAMERA], ["observation.state"])
    assert f"Left out the camera {DEPTH_CAMERA!r}" in caplog.text
    assert choose_inputs(dataset, [DEPTH_CAMERA]) == ([DEPTH_CAMERA], [])
    with pytest.raises(Error, match="holds depth images"):
        dataset.frames([0], camera=DEPTH_CAMERA)


@pytest.mark.parametrize("embedded", [False, True])
@pytest.mark.parametrize("dtype", ["mp4", "Video", "uint8"])
def test_a_camera_of_an_unknown_dtype_is_named(tmp_path, caplog, dtype, embedded):
    dataset = open_dataset(update_info(write(tmp_path, embedded=embedded), {CAMERA: {"dtype": dtype}}))
    assert CAMERA in caplog.text and repr(dtype) in caplog.text
    with pytest.raises(Error, match=f"no usable camera: {CAMERA!r}.* is {dtype!r}"):
        choose_inputs(dataset, ())


def convert_to_lance(directory):
    table = pq.read_table(get_table_path(directory))
    renamed = table.rename_columns([name.replace(".", "_") for name in table.column_names])
    lance.write_dataset(renamed, directory / "frames.lance")
    blobs = lance.blob_array([(directory / f"videos/{CAMERA}/chunk-000/file-000.mp4").read_bytes()])
    videos = pa.table({"video_key": [CAMERA], "chunk_index": [0], "file_index": [0], "video_bytes": blobs})
    lance.write_dataset(videos, directory / "videos.lance", data_storage_version="2.2")
    shutil.rmtree(directory / "data")
    shutil.rmtree(directory / "videos")
    update_info(directory, {"observation.state": {"dtype": "float32"}}, storage_format="lance")


def test_the_lance_storage_format_reads_as_the_default_one_does(tmp_path):
    expected = open_dataset(write(tmp_path / "set", 3)).fingerprint
    convert_to_lance(tmp_path / "set")
    dataset = pickle.loads(pickle.dumps(open_dataset(tmp_path)))
    assert_rows(dataset, range(30))
    assert dataset.fingerprint == expected
    assert dataset.prepare(CAMERA, 8) and rows_of(dataset.frames([29, 9], 8)) == [29, 9]
    shutil.rmtree(tmp_path / "set/videos.lance")
    with pytest.raises(Error, match=r"videos\.lance"):
        open_dataset(tmp_path).frames([0])


@pytest.mark.parametrize(
    ("old", "changed", "cause"),
    [
        ('"data/', '"data/../../', "leaves the dataset's folder"),
        ('"videos/', '"/videos/', "leaves the dataset's folder"),
        ("{video_key}", "{camera}", "cannot be filled"),
        ("v2.0", "v1.6", "reads v2 and v3"),
        ('"fps": 10', '"fps": 0', "fps"),
        ('"fps": 10', '"fps": 10, "storage_format": "zarr"', "storage_format 'zarr'"),
        ("}}}", "", "not JSON"),
    ],
)
def test_a_bad_description_is_refused(tmp_path, old, changed, cause):
    info = write(tmp_path) / "meta/info.json"
    info.write_text(info.read_text().replace(old, changed))
    with pytest.raises(Error, match=cause):
        open_dataset(tmp_path)


def test_memory_does_not_grow_with_ten_times_the_episodes(tmp_path):
    peaks = []
    for count in (6, 60):
        data = open_dataset(write(tmp_path / str(count), 3, (20,) * count))
        tracemalloc.start()
        data.prepare(CAMERA, 96)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < peaks[0] + 0.2 * data.rows * 96 * 96 * 3


def test_the_arm_is_collected_as_the_same_episodes_in_either_format(tmp_path):
    plain, folder = (
        open_dataset(collect("arm", 1, tmp_path / name, size=64, format=name)) for name in ("hdf5", "lerobot")
    )
    rows = np.arange(0, 359, 7)
    assert np.array_equal(folder.actions[rows], plain.actions[rows]) and folder.fps == plain.fps == 30
    gaps = folder.frames(rows, camera="observation.images.wrist").astype(int) - plain.frames(
        rows, camera="wrist"
    )
    assert abs(gaps).mean() < 4
    names = ("joint_1.pos", "joint_2.pos", "joint_3.pos")
    assert folder.get_dimension_names("action") == folder.get_dimension_names("observation.state") == names
    with pytest.raises(Error, match="never replaced"):
        collect("arm", 1, tmp_path / "lerobot", size=64, format="lerobot")


@pytest.mark.parametrize(("max_file_mb", "file_indices"), [(100, [0, 0, 0]), (0, [0, 1, 2])])
def test_the_written_dataset_is_version_3(tmp_path, monkeypatch, max_file_mb, file_indices):
    monkeypatch.setattr(writing, "MAX_FILE_MB", max_file_mb)
    episodes = []
    for start, length in zip((0, 9, 23), LENGTHS, strict=True):
        rows = np.arange(start, start + length + 1)
        frames = np.stack([picture(row) for row in rows])
        joints = np.tile(rows[:, None], 3).astype(np.float32)
        episodes.append({"front": frames, "wrist": frames, "joints": joints, "action": joints})
    writing.write(tmp_path, get_task("arm"), episodes)
    assert_rows(open_dataset(tmp_path), range(30))
    info = json.loads((tmp_path / "meta/info.json").read_text())
    assert (info["codebase_version"], info["total_episodes"], info["total_frames"]) == ("v3.0", 3, 30)
    listed = pq.read_table(get_table_path(tmp_path, prefix="meta/episodes")).to_pydict()
    assert listed["data/file_index"] == listed["videos/observation.images.wrist/file_index"] == file_indices
    assert (listed["dataset_from_index"], listed["dataset_to_index"]) == ([0, 9, 23], [9, 23, 30])
    assert listed["stats/action/max"] == [[8] * 3, [22] * 3, [29] * 3]
    statistics = json.loads((tmp_path / "meta/stats.json").read_text())
    assert statistics["action"]["mean"] == statistics["action"]["q50"] == [14.5] * 3
    sampled_levels = 8 * np.array([0, 9, 19, 23]) / 255
    for name in ("min", "max", "mean", "std"):
        expected = np.full((3, 1, 1), getattr(sampled_levels, name)())
        np.testing.assert_allclose(statistics["observation.images.front"][name], expected)
    assert pq.read_table(tmp_path / "meta/tasks.parquet").schema.pandas_metadata["index_columns"] == ["task"]
