"""`wmrt fit` with its verdict, fine-tuning, and robustness."""

import json
import shutil

import numpy as np
import pytest

from tests.commands import wmrt, wmrt_json
from tests.models import tiny_checkpoint
from tests.runtime.robots import bundle, observe, recordings
from wmrt import Controller, Error, Planner, Writer
from wmrt.cli.plan import SHIPPED
from wmrt.data import open_dataset
from wmrt.data.augment import changed
from wmrt.data.collect import collect
from wmrt.data.split import unused
from wmrt.evaluate.disturbances import Disturbance
from wmrt.evaluate.offline import evaluate_offline, get_verdict
from wmrt.evaluate.offline.decoder import Decoder
from wmrt.evaluate.robustness import evaluate_robustness
from wmrt.interop.writing import write_swm
from wmrt.model.checkpoint import Checkpoint
from wmrt.runtime.bundle import Bundle, Verdict
from wmrt.tasks import get_task
from wmrt.train import train


@pytest.fixture(autouse=True, scope="module")
def quick_decoder():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("wmrt.evaluate.offline.decoder.STEPS", 200)
        yield


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    out, options = tmp_path_factory.mktemp("fit"), ["--input=pixels", "--input=place", "--state-column=place"]
    sizes = ["--steps=500", "--set=model.image_size=16", "--set=augment.shift=0", "--set=model.width=64"]
    options.append("--action-types=position")
    return out, wmrt_json("fit", "--data", recordings("targets").path, "--out", out, *options, *sizes)


def test_a_fit_reaches_a_state_and_stays_there(fitted):
    planner, place = Planner.load(fitted[0] / "model.wmrt", backend="cpu"), np.array([20.0, -10, 120])
    (controller := Controller(planner)).reset({"place": [-10, 15, 120]})
    for _ in range(120):
        place += 0.5 * (controller.act(observe(place)) - place)
    assert controller.status == "arrived" and abs(place - [-10, 15, 120]).max() < 4
    assert planner.spec.fps == 20 and "KeepIn('place'" in str(planner.cost)


def test_its_report_has_the_verdict_and_an_untrained_model_fails(fitted):
    (out, results), untrained = (
        fitted,
        evaluate_offline(Planner(bundle("targets")), recordings("targets")).results,
    )
    assert Bundle.load(out / "model.wmrt").manifest.verdict.failed_checks == (
        "A picture is enough for a goal",
    )
    assert results["prediction"]["ratio"] < 0.4 and results["ranking"]["model"]["beats"] > 0.9
    assert json.loads((out / "results.json").read_text())["checks"] == results["checks"]
    assert results["episodes_used"] == "held-out" and "data:image/gif" in (out / "report.html").read_text(
        "utf-8"
    )
    assert not untrained["passed"] and untrained["ranking"]["model"]["beats"] < 0.8


def test_a_verdict_can_pass_and_replaces_the_stored_one(fitted, tmp_path, monkeypatch):
    monkeypatch.setattr("wmrt.evaluate.offline.verdict.MOST_GOAL_ERROR", 1)  # no camera shows the third axis
    path = shutil.copy(fitted[0] / "model.wmrt", tmp_path)
    options = ("--engine", path, "--data", recordings("targets").path, "--stretches=32", "--save-verdict")
    assert wmrt_json("eval", "offline", *options)["passed"]
    assert Bundle.load(path).manifest.verdict == Verdict(passed=True)


def test_plans_with_no_prior_fail_for_their_jumps(fitted):
    command = ("eval", "offline", "--engine", fitted[0] / "model.wmrt", "--data", recordings("targets").path)
    said = wmrt(*command, "--solver=swm-cem", "--samples=32", "--iterations=2", "--stretches=16")
    assert "FAILED" in said and "no rougher than the recordings? No" in said


def test_plans_that_jitter_within_the_step_limit_fail_for_their_roughness(fitted):
    def reward_jitter(path, actions, goal):
        return -1000 * np.square(np.diff(actions, axis=1)).sum((1, 2))

    planner = Planner.load(fitted[0] / "model.wmrt", backend="cpu", cost=reward_jitter)
    report = evaluate_offline(planner, recordings("targets"), stretches=16)
    results = report.results
    assert (np.array(results["plans"]["planned"]["jump"]) <= results["plans"]["largest_jump"]).all()
    assert "Its plans are no rougher than the recordings" in get_verdict(report).failed_checks


def test_the_decoder_draws_where_a_plan_leads(fitted):
    planner = Planner.load(fitted[0] / "model.wmrt", backend="cpu")
    actions = np.linspace([-20, 0, 120], [20, 0, 120], 25)
    pictures = Decoder.fit(planner, recordings("targets")).imagine(observe(actions[0]), actions)
    columns = pictures[:, 0, :, :, 0].mean(1).argmax(1)
    assert pictures.shape == (6, 1, 48, 48, 3) and abs(columns[[0, -1]] - [16, 31]).max() <= 3


def test_fine_tuning_keeps_the_scales_and_holds_out_nothing_that_was_met(fitted, tmp_path):
    old, source = recordings("targets"), fitted[0] / "ckpt.pt"
    with Writer(tmp_path / "new.h5") as writer:
        for rows in np.arange(81 * 10).reshape(10, 81):
            place = 0.5 * old.vectors("place")[rows]
            writer.add({"pixels": old.frames(rows), "place": place, "action": 0.5 * old.actions[rows[:-1]]})
    both, start = open_dataset([tmp_path / "new.h5", old.path]), Checkpoint.load(source)
    options = {"data": both, "init": source, "steps": 2, "settings": {"refit.steps": 0}}
    tuned = Checkpoint.load(train("phylatent", out=tmp_path / "a", **options).checkpoint)
    assert (tuned.spec.actions.std, tuned.spec.vectors) == (start.spec.actions.std, start.spec.vectors)
    assert not (unused(tuned.spec.split, both) & ~unused(start.spec.split, both)).any()
    assert tuned.spec.split.held_out and tuned.proposal is None
    assert (tuned.model.projector.down.weight - start.model.projector.down.weight).abs().max() < 0.01
    with pytest.raises(Error, match="cannot change"):
        train("phylatent", out=tmp_path / "b", **options | {"settings": {"model.width": 8}})


def test_an_imported_model_is_fine_tuned_given_every_head_and_shown_imagining(tmp_path):
    data = recordings("steps")
    source = write_swm(tiny_checkpoint(actions=data.action_space()), tmp_path / "swm")
    options = ["--init", source, "--steps=4", "--set=batch_size=8", "--out", tmp_path / "out"]
    assert not wmrt_json("fit", "--data", data.path, *options)["passed"]
    planner, start = Planner.load(tmp_path / "out/model.wmrt", backend="cpu"), tiny_checkpoint().model
    tuned = Checkpoint.load(tmp_path / "out/ckpt.pt").model
    assert 0 < (tuned.projector.down.weight - start.projector.down.weight).abs().max() < 0.01
    assert planner.cost.reads_value and "data:image/gif" in (tmp_path / "out/report.html").read_text("utf-8")


def test_a_change_shifts_and_lights_each_frame_as_asked():
    frames = np.random.default_rng(0).integers(0, 200, (2, 6, 6, 3), np.uint8)
    found = changed(frames, np.array([[1, -2], [0, 0]]), np.array([[1, 1, 1], [2, 1, 0]]))
    assert np.array_equal(found[0, 1:, :-2], frames[0, :-1, 2:]) and np.array_equal(found[0, 0], found[0, 1])
    assert np.array_equal(found[1], (frames[1] * np.array([2, 1, 0])).clip(0, 255))


def test_robustness_pairs_each_change_with_the_unchanged_run():
    changes = [Disturbance("light", -1), Disturbance("noise", 1)]
    report = evaluate_robustness(Planner.load(SHIPPED, backend="cpu"), disturbances=changes, scenarios=20)
    plain, dark, noisy = (each["success_ex_noop"] for each in report.results["changes"].values())
    assert min(plain, noisy) > 0.85 and dark < 0.5


@pytest.mark.parametrize("name", ["tworoom", "pusht", "reacher", "cube"])
def test_each_factor_changes_the_picture_by_its_seed_and_leaves_no_trace(name):
    task = get_task(name)
    simulator = task.simulator(task.renders[-1])
    next(simulator.demonstrate(0))
    usual = simulator.render()
    for factor in task.factors:
        one, again, other = (simulator.render_varied(factor, seed) for seed in (1, 1, 2))
        assert np.array_equal(one, again) and not np.array_equal(one, other)
        assert np.array_equal(simulator.render(), usual)


def test_a_strided_set_has_the_same_episodes_and_refuses_the_frames_that_it_lacks(tmp_path):
    whole, strided = (
        open_dataset(collect("tworoom", 3, tmp_path / f"{x}.h5", size=16, stride=x)) for x in (1, 5)
    )
    rows = strided.pictured()
    assert strided.fingerprint == whole.fingerprint and len(rows) == np.ceil(whole.lengths / 5).sum()
    assert np.array_equal(strided.frames(rows), whole.frames(rows))
    with pytest.raises(Error, match="only every 5 steps"):
        strided.frames([1])
    with pytest.raises(Error, match="needs one every 3"):
        train("lewm", data=strided, preset="small", settings={"data.frameskip": 3}, out=tmp_path)
