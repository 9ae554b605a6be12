"""What export refuses, and what it never undoes."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.commands import wmrt, wmrt_json
from tests.data.episodes import walks, write, write_strided
from tests.models import tiny_checkpoint
from tests.runtime.test_bundle import repacked, setting
from tests.train.runs import tiny_train
from wmrt import Error
from wmrt.export import export
from wmrt.interop.checkpoints import load_checkpoint
from wmrt.interop.training_set import has_learnt
from wmrt.interop.writing import write_swm
from wmrt.runtime.bundle import Bundle

V1 = Path(__file__).parents[1] / "formats/v1"
LENGTHS = [40] * 30


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed in (0, 1):
        tiny_checkpoint(seed).save(f"{seed}.pt")
    monkeypatch.setattr("wmrt.runtime.backends.engines.Toolchain.build", lambda *_: b"an engine")
    monkeypatch.setenv("WMRT_CACHE", str(tmp_path / "cache"))


def limits(path="m.wmrt"):
    space = Bundle.load(path).manifest.spec.actions
    return [*space.low, *space.high]


def test_limits_are_an_option_and_stay_until_they_are_given_again(caplog):
    wmrt("export", "0.pt", "--action-low=-0.2", "--action-high", "0.2, 0.3")
    wmrt("export", "1.pt")
    assert limits("model.wmrt") == limits("model.trt") == [-0.2, -0.2, 0.2, 0.3] and "Keeping" in caplog.text
    wmrt("export", "1.pt", "--action-high=1")
    assert limits("model.wmrt") == [-0.2, -0.2, 1, 1]
    for options, cause in (
        (["--action-low=1,2,3"], "each of the 2"),
        (["--action-low=2"], "low is above high"),
        (["--action-high=nan"], "finite"),
        (["--action-high=a"], "takes numbers"),
    ):
        with pytest.raises(Error, match=cause):
            wmrt("export", "0.pt", *options)


@pytest.mark.parametrize("source", ["0.pt", V1 / "ckpt.pt"])
@pytest.mark.parametrize("made", ["made.wmrt", V1 / "model.wmrt"])
def test_limits_that_were_edited_by_hand_are_kept(source, made):
    export("0.pt", "made.wmrt")
    repacked(made, "m.wmrt", manifest=setting("spec.actions.high", [0.2, 1]))
    export(source, "m.wmrt")
    assert limits() == [-1, -1, 0.2, 1]


def test_bounds_that_nobody_narrowed_follow_the_new_model():
    narrow = tiny_checkpoint().spec.actions.model_copy(update={"high": (0.5, 0.5)})
    tiny_checkpoint(2, actions=narrow).save("narrow.pt")
    export("narrow.pt", "m.wmrt")
    export("0.pt", "m.wmrt")
    assert limits() == [-1, -1, 1, 1]


@pytest.mark.parametrize("options", [["--precision=int8"], ["-o", "model.wmrt"], ["-o", "model.trt"]])
def test_the_two_files_of_a_model_never_disagree(options):
    wmrt("export", "0.pt")
    earlier = Bundle.load("model.trt").identity
    assert sorted(wmrt_json("export", "1.pt", *options)["files"]) == ["model.trt", "model.wmrt"]
    assert Bundle.load("model.wmrt").identity == Bundle.load("model.trt").identity != earlier


def test_an_unrelated_partner_is_not_touched_and_one_that_cannot_be_renewed_goes(monkeypatch):
    export("0.pt", "m.trt")
    with pytest.raises(Error, match=r"m\.trt holds another model"):
        export("1.pt", "m.wmrt")
    export("0.pt", "m.wmrt")
    monkeypatch.setattr("wmrt.export.installed", lambda: False)
    export("1.pt", "m.wmrt")
    assert not Path("m.trt").exists()


def test_a_run_that_collapses_keeps_its_last_healthy_model_and_exports_only_if_forced(monkeypatch):
    data, found = write("a.h5", LENGTHS, walks(LENGTHS)), iter([None, None, "collapsed", "collapsed"])
    monkeypatch.setattr("wmrt.train.loop._SETTLING_STEPS", 0)
    monkeypatch.setattr("wmrt.train.loop.collapse_warning", lambda *_: next(found))
    assert tiny_train("lewm", data, "run", {"steps": 8, "run.save_every": 2}).collapsed
    assert wmrt_json("inspect", "run/ckpt-healthy.pt")["training"]["step"] == 4
    export("run/ckpt-healthy.pt")
    for options in (["-o", "m.wmrt"], ["--to=swm", "-o", "swm"]):
        with pytest.raises(Error, match=r"collapsed.*ckpt-healthy\.pt.*--force"):
            wmrt("export", "run", *options)
        wmrt("export", "run", *options, "--force")
    assert "collapsed in training" in wmrt(
        "eval", "geometry", "--engine=m.wmrt", "--data=a.h5", "--scenarios=4"
    )


def imported(checkpoint, folder):
    config = write_swm(checkpoint, folder) / "config.json"
    config.write_text(
        json.dumps({key: x for key, x in json.loads(config.read_text()).items() if key != "wmrt"})
    )
    return folder


def test_an_imported_model_takes_only_data_that_it_can_predict():
    columns = walks(LENGTHS)
    settings = {"steps": 400, "batch_size": 32, "run.save_every": 400, "model.dropout": 0.0}
    run = tiny_train("lewm", write("own.h5", LENGTHS, columns), "run", settings)
    theirs, rng = imported(load_checkpoint(run.checkpoint), "theirs"), np.random.default_rng(1)
    slow = walks(LENGTHS, seed=1, speed=0.3)
    others = {
        "unrelated": columns | {"action": rng.uniform(-1, 1, (1200, 2))},
        "five dimensions": columns | {"action": rng.uniform(-1, 1, (1200, 5))},
        "swapped": columns | {"action": columns["action"][:, ::-1]},
        "a gentler policy": slow,
        "no frames": {"action": columns["action"]},
    }
    for name, other in others.items():
        with pytest.raises(Error, match="the set that it was trained on"):
            load_checkpoint(theirs, data=write(f"{name}.h5", LENGTHS, other))
    assert load_checkpoint(theirs, data="own.h5").spec.pictures
    assert load_checkpoint(theirs, data=write("like.h5", LENGTHS, walks(LENGTHS, seed=2))).spec.frameskip == 5
    write_strided(Path("strided.h5"), LENGTHS, columns, 5)
    Path("theirs/config.json").unlink()
    options = ("--data=strided.h5", "--encoder-heads=2", "--predictor-heads=2", "--out=strided.wmrt")
    assert wmrt_json("export", theirs, *options)["files"] == ["strided.wmrt"]
    assert export(imported(tiny_checkpoint(), "random"), data="unrelated.h5").bundle


def test_no_random_model_is_taken_for_a_trained_one():
    assert not any(has_learnt(tiny_checkpoint(seed).model, 10) for seed in range(20))


def test_a_bundle_that_was_zipped_again_as_a_folder_opens():
    export("0.pt", "m.wmrt")
    shutil.unpack_archive("m.wmrt", "work/my model", "zip")
    with pytest.raises(Error, match="is an unzipped bundle"):
        Bundle.load("work/my model")
    Path("work/__MACOSX").mkdir()
    Path("work/__MACOSX/._manifest.json").touch()
    again = Path(shutil.make_archive("again", "zip", "work")).rename("again.wmrt")
    assert (
        Bundle.load(again).identity
        == wmrt_json("inspect", again)["identity"]
        == Bundle.load("m.wmrt").identity
    )
