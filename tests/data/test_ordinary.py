"""Files as people really have them open, or are refused for their true cause."""

import io
import re
import shlex
import subprocess
import sys

import h5py
import numpy as np
import pytest
import torch
from PIL import Image

from tests.data.episodes import numbered, row_of, walks, write
from tests.train.runs import tiny_train
from wmrt import Error, Planner, Writer, read_image
from wmrt.data import open_dataset
from wmrt.interop.reading import read_model
from wmrt.model.checkpoint import Checkpoint
from wmrt.train import Result, train

LENGTHS = [30] * 4
GREY = np.random.default_rng(0).integers(0, 256, (120, 6, 8), np.uint8)
RGB = GREY[..., None].repeat(3, -1)


@pytest.mark.parametrize(
    ("stored", "right"),
    [
        (GREY, RGB),
        (GREY[..., None], RGB),
        (GREY[:, None], RGB),
        (np.pad(RGB, [(0, 0)] * 3 + [(0, 1)], constant_values=255), RGB),
        (np.pad(RGB, [(0, 0)] * 3 + [(0, 1)]).transpose(0, 3, 1, 2), np.full_like(RGB, 255)),
    ],
    ids=["grey", "one channel", "one channel first", "opaque", "clear, channels first"],
)
def test_grey_and_rgba_frames_are_read(tmp_path, stored, right):
    with Writer(tmp_path / "a.h5") as writer:
        writer.add({"pixels": stored, "action": np.zeros(120)})
    np.testing.assert_array_equal(open_dataset(tmp_path / "a.h5").frames([7, 2]), right[[7, 2]])


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_a_clear_background_is_white(tmp_path, mode):
    picture = np.zeros((8, 8, 4), np.uint8)
    picture[0, 0], picture[0, 1] = (0, 0, 0, 255), (0, 0, 0, 128)
    Image.fromarray(picture).convert(mode).save(tmp_path / "a.png")
    assert read_image(tmp_path / "a.png")[0, :3, 0].tolist() == [0, 127, 255]


@pytest.mark.parametrize("kind", [h5py.vlen_dtype("u1"), "S200"], ids=["lists of bytes", "strings"])
def test_encoded_frames_in_hdf5_are_read(tmp_path, kind):
    with h5py.File(write(tmp_path / "a.h5", [3], {"action": np.zeros(3)}), "r+") as file:
        column = file.create_dataset("image", (3,), kind)
        for row, frame in enumerate(numbered([3])["pixels"]):
            Image.fromarray(frame).save(encoded := io.BytesIO(), "PNG")
            column[row] = encoded.getvalue() if kind == "S200" else np.frombuffer(encoded.getvalue(), "u1")
    assert row_of(open_dataset(tmp_path / "a.h5").frames([2, 0])).tolist() == [2, 0]


def test_recordings_with_their_own_label_and_camera_names_train_together(tmp_path):
    for seed, (camera, size) in enumerate((("front", 16), ("observation/top", 24))):
        columns = walks([30], size, seed)
        with Writer(tmp_path / f"{seed}.h5", task=f"my-arm-{seed}") as writer:
            writer.add({camera: columns.pop("pixels"), **columns})
    files = [tmp_path / "0.h5", tmp_path / "1.h5"]
    assert Checkpoint.load(tiny_train("lewm", files[0], tmp_path / "one").checkpoint).spec.task is None
    assert len(Checkpoint.load(tiny_train("phylatent", files, tmp_path).checkpoint).spec.split.held_out) == 1
    np.testing.assert_array_equal(
        open_dataset(files).frames([31], 16), open_dataset(files[1]).frames([1], 16)
    )
    tiny_train("phylatent", None, tmp_path, {"steps": 7}, resume=True)


def test_datasets_that_do_not_fit_together_are_refused(tmp_path):
    columns = walks(LENGTHS)
    first = write(tmp_path / "a.h5", LENGTHS, columns, {"task": "tworoom"})
    for change, attributes, cause in (
        ({}, {"task": "pusht"}, "same task"),
        ({"action": np.zeros((120, 3))}, {}, "rows have 2 and 3 values"),
        ({"state": None}, {}, r"b\.h5 has no column"),
    ):
        other = {name: each for name, each in (columns | change).items() if each is not None}
        with (
            pytest.raises(Error, match=cause),
            open_dataset([first, write(tmp_path / "b.h5", LENGTHS, other, attributes)]) as data,
        ):
            data.action_space(), data.column("state")
        (tmp_path / "b.h5").unlink()


def test_swms_datasets_are_found_by_name_and_its_folders_convert_by_the_command_given(tmp_path, monkeypatch):
    from stable_worldmodel.data.format import get_format

    monkeypatch.setenv("STABLEWM_HOME", str(tmp_path))
    (tmp_path / "datasets/lab--set").mkdir(parents=True)
    for stored, names in (("mine.h5", ["mine", "mine.h5"]), ("lab--set/a.h5", ["lab/set"])):
        write(tmp_path / "datasets" / stored, [3], numbered([3]))
        assert [open_dataset(name).rows for name in names] == [3] * len(names)
    with get_format("folder").open_writer(tmp_path / "my frames") as writer:
        writer.write_episode({name: list(each) for name, each in walks([5]).items()})
    with pytest.raises(Error, match="To convert it: python") as refusal:
        open_dataset(tmp_path / "my frames")
    subprocess.run(
        [sys.executable, *shlex.split(re.search("python (.*)", str(refusal.value))[1])], check=True
    )
    assert open_dataset(tmp_path / "my frames.h5").frames([4]).shape == (1, 16, 16, 3)
    (tmp_path / "videos/a_videos.lance").mkdir(parents=True)
    with pytest.raises(Error, match="To convert it"):
        open_dataset(tmp_path / "videos")


@pytest.mark.parametrize("read", [read_model, open_dataset, Planner.load, read_image])
def test_a_git_lfs_pointer_is_named(tmp_path, read):
    (tmp_path / "file").write_text(
        f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 9\n"
    )
    with pytest.raises(Error, match="git lfs pull"):
        read(tmp_path / "file")


def test_another_architecture_is_named(tmp_path):
    torch.save(
        {"backbone.weight": torch.zeros(1), "predictor.pos_embedding": torch.zeros(1)}, tmp_path / "a.pt"
    )
    with pytest.raises(Error, match="another architecture, such as DINO-WM"):
        read_model(tmp_path)


def test_a_run_says_what_it_enlarges_and_how_long_the_paper_preset_takes(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("wmrt.train.loop.Loop.run", lambda *_: Result(tmp_path, 0, 0, {}, collapsed=True))
    train(
        "lewm", data=write(tmp_path / "a.h5", LENGTHS, walks(LENGTHS)), out=tmp_path, device="cpu", steps=9000
    )
    assert re.search(r"16 × 16 frames are enlarged to 224 px.*about [\d,]+ hours.*--preset", caplog.text)


@pytest.mark.parametrize("setting", [{"model.width": 32768}, {"batch_size": 65536, "model.image_size": 512}])
def test_a_setting_that_exhausts_memory_is_named_before_it_does(tmp_path, setting):
    with pytest.raises(Error, match=f"too little memory for {next(iter(setting))} = "):
        tiny_train("lewm", write(tmp_path / "a.h5", LENGTHS, walks(LENGTHS)), tmp_path, setting)


def test_an_allocation_that_fails_in_a_step_is_explained(tmp_path, monkeypatch):
    monkeypatch.setattr("wmrt.train.lewm.SIGReg.forward", lambda *_, **__: torch.empty(2**50))
    with pytest.raises(Error, match=r"too little memory for sigreg\.directions = 32768"):
        data = write(tmp_path / "a.h5", LENGTHS, walks(LENGTHS))
        tiny_train("lewm", data, tmp_path, {"sigreg.directions": 32768})


def test_a_run_that_died_before_its_first_checkpoint_resumes_as_itself(tmp_path):
    def die(*_):
        raise SystemExit

    data = write(tmp_path / "a.h5", LENGTHS, walks(LENGTHS))
    with pytest.raises(SystemExit):
        tiny_train("lewm", data, tmp_path / "run", progress=die)
    resumed = train("lewm", out=tmp_path / "run", resume=True, device="cpu")
    assert resumed.metrics == tiny_train("lewm", data, tmp_path / "whole").metrics | {
        "run/steps_per_second": resumed.metrics["run/steps_per_second"]
    }
    for name in ("ckpt.pt", "train-log/data.json"):  # as format 1 left it
        (tmp_path / "run" / name).unlink()
    with pytest.raises(Error, match="Pass --data"):
        train("lewm", out=tmp_path / "run", resume=True)
    columns = walks(LENGTHS)
    inverted = write(tmp_path / "b.h5", LENGTHS, columns | {"pixels": 255 - columns["pixels"]})
    with pytest.raises(Error, match="other pictures"):
        train("lewm", data=inverted, out=tmp_path / "whole", resume=True)
