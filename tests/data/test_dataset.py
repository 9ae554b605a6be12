import io
import pickle
import tarfile

import h5py
import hdf5plugin
import lance
import numpy as np
import pyarrow as pa
import pytest
from PIL import Image

from tests.data.episodes import numbered, row_of, walks, write
from wmrt import Error
from wmrt.data import open_dataset
from wmrt.data.chunks import ChunkReader

LENGTHS = [7, 1, 12]


@pytest.fixture
def plain(tmp_path):
    return write(tmp_path / "démo set.h5", LENGTHS, numbered(LENGTHS))


LAYOUTS = {
    "contiguous": ({}, True),
    "a row a chunk": ({"chunks": (1, 96, 96, 3)}, True),
    "published": ({"chunks": (100, 96, 96, 3), **hdf5plugin.Blosc("lz4", 5)}, True),
    "zstd, bits shuffled": ({"chunks": (50, 96, 96, 3), **hdf5plugin.Blosc("zstd", 1, 2)}, True),
    "blosc that does not compress": ({"chunks": (7, 96, 96, 3), **hdf5plugin.Blosc(clevel=0)}, True),
    "blosc with a checksum": ({"chunks": (9, 96, 96, 3), "fletcher32": True, **hdf5plugin.Blosc()}, False),
    "gzip": ({"chunks": (10, 96, 96, 3), "compression": "gzip"}, False),
    "tiles": ({"chunks": (10, 32, 96, 3)}, False),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_frames_are_the_stored_ones_in_any_layout(tmp_path, layout):
    options, direct = LAYOUTS[layout]
    rng = np.random.default_rng(0)
    pixels = np.repeat(rng.integers(0, 256, (130, 96, 12, 3), np.uint8), 8, axis=2)
    pixels[40:60] = rng.integers(0, 256, (20, 96, 96, 3), np.uint8)  # incompressible
    path = write(tmp_path / "data.h5", [130], {"pixels": pixels}, **options)
    rows = rng.permutation(130).reshape(13, 10)
    np.testing.assert_array_equal(open_dataset(path).frames(rows), pixels[rows])
    with h5py.File(path, locking=False) as file:
        assert (ChunkReader.open(file["pixels"]) is not None) == direct


@pytest.mark.parametrize("offset", [4, 8, 12, 16])
def test_a_damaged_blosc_chunk_is_an_error(tmp_path, offset):
    path = write(tmp_path / "data.h5", [20], numbered([20], 96), chunks=(10, 96, 96, 3), **hdf5plugin.Blosc())
    with h5py.File(path) as file:
        place = file["pixels"].id.get_chunk_info(1).byte_offset
    with path.open("r+b") as file:
        file.seek(place + offset)
        file.write(b"\xff" * 4)
    dataset = open_dataset(path)
    assert row_of(dataset.frames(9)) == 9
    with pytest.raises(Error, match="row 10 is damaged"):
        dataset.frames([10])


def test_channel_first_frames_and_other_sizes_come_out_the_same(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (40, 12, 20, 3), np.uint8)
    dataset = open_dataset(write(tmp_path / "a.h5", [40], {"pixels": pixels.transpose(0, 3, 1, 2)}))
    np.testing.assert_array_equal(dataset.frames(range(40)), pixels)
    expected = [Image.fromarray(frame).resize((8, 8), Image.Resampling.BILINEAR) for frame in pixels]
    np.testing.assert_array_equal(dataset.frames(range(40), size=8), expected)


def test_a_column_is_found_under_any_spelling(tmp_path):
    columns = {"privileged/block_0_pos": np.eye(3), "pos_agent": np.ones((3, 2)), "id": [b"a", b"b", b"c"]}
    dataset = open_dataset(write(tmp_path / "a.h5", [3], columns))
    np.testing.assert_array_equal(dataset.column("Privileged_block_0_pos"), np.eye(3))
    assert dataset.column(("proprio", "pos_agent", "state")).shape == (3, 2)
    with pytest.raises(Error, match=r"'id'.*holds text"):
        dataset.column("id")
    with pytest.raises(Error, match=r"no column 'qpos'.*pos_agent"):
        dataset.column("qpos")


@pytest.mark.parametrize("name", ["ep_idx", "episode_idx"])
def test_episodes_can_come_from_an_index_column(tmp_path, name):
    dataset = open_dataset(write(tmp_path / "a.h5", None, {name: np.repeat([4, 2, 9], LENGTHS)}))
    assert (dataset.lengths.tolist(), dataset.offsets.tolist()) == (LENGTHS, [0, 7, 8])


def test_statistics_leave_out_last_actions_other_episodes_and_nan(tmp_path):
    action = np.array([[1, 5], [np.nan, 0], [3, 5], [900, 900], [70, 70], [80, 80]])
    space = open_dataset(write(tmp_path / "a.h5", [4, 2], {"action": action})).action_space([0])
    assert (space.mean, space.std, space.low, space.high) == ((2, 5), (1, 1), (1, 5), (3, 5))


def test_the_fingerprint_names_the_episodes_alone(tmp_path, plain):
    same, other = numbered(LENGTHS, size=16), numbered(LENGTHS)
    same["action"][6] = np.nan  # an episode's last
    other["action"][5] += 1
    prints = [
        open_dataset(write(tmp_path / f"{i}.h5", LENGTHS, x)).fingerprint for i, x in enumerate([same, other])
    ]
    assert prints[0] == open_dataset(plain).fingerprint != prints[1]


@pytest.mark.parametrize("flags", [{}, {"swmr": True}], ids=["by h5py", "by stable-worldmodel"])
def test_a_file_that_the_script_has_open_already_is_read(plain, flags):
    with h5py.File(plain, **flags) as theirs, open_dataset(plain) as ours:
        assert np.array_equal(ours.frames([3, 11]), theirs["pixels"][[3, 11]])


def test_a_dataset_travels_to_another_process_by_its_path(plain):
    assert row_of(pickle.loads(pickle.dumps(open_dataset(plain))).frames(11)) == 11


def test_lance_written_by_stable_worldmodel_reads_like_hdf5(tmp_path):
    from stable_worldmodel.data.formats.lance import LanceWriter

    columns = walks(LENGTHS, size=32)
    columns["privileged/block_0_pos"] = columns["state"].astype(np.float32)
    with LanceWriter(tmp_path / "set" / "walks.lance") as writer:
        ends = np.cumsum(LENGTHS)
        writer.write_episodes(
            {k: list(x[end - n : end]) for k, x in columns.items()}
            for n, end in zip(LENGTHS, ends, strict=True)
        )
    dataset = open_dataset(tmp_path / "set")
    assert dataset.fingerprint == open_dataset(write(tmp_path / "a.h5", LENGTHS, columns)).fingerprint
    np.testing.assert_array_equal(dataset.column("privileged_block_0_pos"), columns["privileged/block_0_pos"])
    rows = [19, 0, 7, 7, 3]
    assert np.abs(dataset.frames(rows).astype(int) - columns["pixels"][rows]).mean(axis=(1, 2, 3)).max() < 1.5


def test_a_lance_table_of_episode_data_is_not_a_second_dataset(tmp_path):
    rows = pa.table({"episode_idx": [0, 0, 1], "step_idx": [0, 1, 0]})
    lance.write_dataset(rows, tmp_path / "push_episodes.lance")
    assert open_dataset(tmp_path).rows == 3
    lance.write_dataset(pa.table({"episode_idx": [0, 1]}), tmp_path / "push_episodes_episodes.lance")
    assert open_dataset(tmp_path).rows == 3


def test_lance_rows_out_of_order_are_refused(tmp_path):
    lance.write_dataset(pa.table({"episode_idx": [0, 0, 0], "step_idx": [0, 2, 1]}), tmp_path / "a.lance")
    with pytest.raises(Error, match="out of order"):
        open_dataset(tmp_path / "a.lance")


@pytest.mark.parametrize("name", ["cube.h5.zst", "cube.tar.zst"])
def test_a_hub_id_is_fetched_and_unpacked(tmp_path, plain, monkeypatch, name):
    contents = plain.read_bytes()
    if "tar" in name:
        with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
            archive.add(plain, "../nested/cube.h5")
        contents = buffer.getvalue()
    (snapshot := tmp_path / "snapshot").mkdir()
    (snapshot / name).write_bytes(pa.compress(contents, "zstd", asbytes=True))
    hub = {("quentinll/lewm-cube", "dataset"): snapshot}
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda name, repo_type: hub[name, repo_type])
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    dataset = open_dataset("quentinll/lewm-cube")
    assert (dataset.task, dataset.fingerprint) == ("cube", open_dataset(plain).fingerprint)
    assert not (tmp_path / "nested").exists()
    with pytest.raises(Error, match="not a path here, and Hugging Face did not serve it"):
        open_dataset("nobody/nothing")

    (snapshot / name).write_bytes((snapshot / name).read_bytes()[:-200])
    with pytest.raises(Error, match="Cannot unpack"):
        open_dataset(snapshot)


@pytest.mark.parametrize(
    ("lengths", "change", "cause"),
    [
        ([7, 1, 13], {}, "Episode 2 .* runs past the file's 20 rows"),
        ([7, 0, 13], {}, "Episode 1 .* is empty"),
        (None, {}, "does not say where its episodes end"),
        (None, {"ep_idx": np.arange(20) % 2}, "out of order"),
        (LENGTHS, {"pixels": np.zeros((20, 8, 8, 3), np.float32)}, "float32, whose range is unknown"),
        (LENGTHS, {"pixels": np.zeros((20, 8, 8, 5), np.uint8)}, r"shape \(8, 8, 5\); .* is needed"),
        (LENGTHS, {"pixels": None}, "no column 'pixels'"),
        (LENGTHS, {"action": None}, "no column 'action'"),
        (LENGTHS, {"action": np.full((20, 2), np.nan)}, "no usable actions"),
    ],
)
def test_a_faulty_dataset_names_its_fault(tmp_path, lengths, change, cause):
    columns = {name: x for name, x in (numbered(LENGTHS) | change).items() if x is not None}
    with (
        pytest.raises(Error, match=cause),
        open_dataset(write(tmp_path / "a.h5", lengths, columns)) as dataset,
    ):
        dataset.action_space()
        dataset.frames(0)


def test_what_is_not_one_dataset_is_refused(tmp_path, plain):
    (cut := tmp_path / "cut.h5").write_bytes(plain.read_bytes()[:3000])
    (empty := tmp_path / "empty").mkdir()
    newer = write(tmp_path / "newer.h5", LENGTHS, numbered(LENGTHS), {"wmrt_version": 3})
    causes = {cut: "truncated", empty: "holds no HDF5", tmp_path: "3 datasets", newer: "Upgrade wmrt"}
    for source, cause in {**causes, "runs/data.h5": "no such file"}.items():
        with pytest.raises(Error, match=cause):
            open_dataset(source)
