"""The cache of decoded frames stays within its size limit."""

import os

import pytest

from tests.data.lerobot_files import CAMERA, rows_of, write
from wmrt import Error
from wmrt.data import open_dataset

ENTRY_BYTES = 30 * 8 * 8 * 3


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """A frame cache with room for two entries."""
    monkeypatch.setenv("WMRT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("WMRT_FRAME_CACHE_GB", str(2.5 * ENTRY_BYTES / 1e9))
    return tmp_path / "cache/frames"


def open_prepared(directory):
    dataset = open_dataset(directory if directory.exists() else write(directory, 3, embedded=True))
    dataset.prepare(CAMERA, 8)
    return dataset


def test_the_least_recently_used_entry_is_evicted(tmp_path, cache):
    open_prepared(tmp_path / "a").close()
    (first,) = cache.glob("*.rgb")
    open_prepared(tmp_path / "b").close()
    (second,) = set(cache.glob("*.rgb")) - {first}
    os.utime(first, (1, 1))
    os.utime(second, (2, 2))
    open_prepared(tmp_path / "a").close()
    open_prepared(tmp_path / "c").close()
    assert first.exists() and not list(cache.glob(f"{second.name}*"))
    assert len(list(cache.glob("*.rgb"))) == 2


def test_entries_in_use_are_kept_and_survive_eviction_by_another_process(tmp_path, cache):
    datasets = [open_prepared(tmp_path / name) for name in "abc"]
    paths = list(cache.glob("*.rgb"))
    assert len(paths) == 3
    for path in paths:
        path.unlink()
    assert [rows_of(dataset.frames([29, 3], 8)) for dataset in datasets] == [[29, 3]] * 3


def test_a_killed_writers_file_is_deleted(tmp_path, cache):
    cache.mkdir(parents=True)
    for name in (".old.tmp-0.rgb", ".new.tmp-0.rgb"):
        (cache / name).touch()
    os.utime(cache / ".old.tmp-0.rgb", (1, 1))
    open_prepared(tmp_path / "a")
    assert [path.name for path in cache.glob(".*.rgb")] == [".new.tmp-0.rgb"]


@pytest.mark.parametrize("limit", ["20GB", "-1", "nan"])
def test_an_invalid_limit_is_refused(tmp_path, monkeypatch, limit):
    monkeypatch.setenv("WMRT_FRAME_CACHE_GB", limit)
    with pytest.raises(Error, match=f"WMRT_FRAME_CACHE_GB must be a number.*{limit}"):
        open_prepared(tmp_path / "a")
