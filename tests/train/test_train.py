import json
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.data.episodes import walks, write
from tests.models import unchecked_bundle
from tests.train.runs import ONE_THREAD, arguments, assert_same_weights, tiny_train, weights
from wmrt import Error, Planner
from wmrt.data import open_dataset
from wmrt.export import bundle_of
from wmrt.images import read_image
from wmrt.model.checkpoint import Checkpoint
from wmrt.model.monitors import collapse_monitors
from wmrt.runtime.solvers import CEM
from wmrt.train import train
from wmrt.train.logs import read_log
from wmrt.train.recipe import METHODS

LONG = {"steps": 60, "run.save_every": 10, "tdv.weight": 1.0}


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    """As in the subprocesses, whose weights are compared with this process's."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture(scope="module")
def unbroken(walks_file, tmp_path_factory):
    return tiny_train("phylatent", walks_file, tmp_path_factory.mktemp("unbroken"), LONG).checkpoint.parent


def test_a_run_learns_and_leaves_its_whole_record(unbroken):
    records = read_log(unbroken / "train-log" / "log.jsonl")
    assert [record["step"] for record in records] == list(range(2, 61, 2))
    judged = [record for record in records if "validation/loss" in record]
    assert len(judged) == 6 and judged[-1]["validation/psg"] < 0.7 * judged[0]["validation/psg"]
    terms = ["loss", "prediction", "sigreg", "tdv", *METHODS["phylatent"]]
    expected = {f"{part}/{term}" for part in ("train", "validation") for term in terms}
    expected |= {"latent/variance", "latent/mean_rms", "latent/effective_rank"}
    events = EventAccumulator(str(unbroken / "train-log")).Reload()
    for name in expected:
        assert events.Scalars(name)[-1].value == pytest.approx(judged[-1][name])
    assert read_image(unbroken / "train-log" / "curves.png").std() > 0


def test_the_resolved_recipe_repeats_the_run(unbroken, walks_file, tmp_path):
    train(
        "phylatent",
        data=walks_file,
        config=unbroken / "train-log" / "recipe.toml",
        out=tmp_path,
        device="cpu",
    )
    assert_same_weights(tmp_path, unbroken)


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGTERM])
def test_a_killed_run_resumes_to_the_same_weights(unbroken, walks_file, tmp_path, stop):
    command = [sys.executable, *arguments("phylatent", walks_file, tmp_path, LONG)]
    log = tmp_path / "train-log" / "log.jsonl"
    with subprocess.Popen(command, env=ONE_THREAD, stderr=subprocess.PIPE, text=True) as process:
        while process.poll() is None and len(read_log(log)) < 6:
            time.sleep(0.002)
        process.send_signal(stop)
        complaints = process.communicate()[1]
    assert process.returncode == -stop, complaints
    step = Checkpoint.load(tmp_path / "ckpt.pt").training["step"]
    assert 10 <= step < 60
    if stop == signal.SIGTERM:
        assert f"Stopped at step {step}" in complaints and step == read_log(log)[-1]["step"]

    train("phylatent", out=tmp_path, resume=True, device="cpu")
    assert_same_weights(tmp_path, unbroken)
    assert [record["step"] for record in read_log(log) if record["step"] % 2 == 0] == list(range(2, 61, 2))


def test_ctrl_c_saves_the_step_that_it_fell_in(walks_file, tmp_path):
    def interrupt(done, total):
        if done == 3:
            signal.raise_signal(signal.SIGINT)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        tiny_train("lewm", walks_file, tmp_path, progress=interrupt)
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler
    assert Checkpoint.load(tmp_path / "ckpt.pt").training["step"] == 3


def test_tdv_with_no_weight_is_lewm_and_still_logs_its_loss(walks_file, tmp_path):
    tiny_train("lewm", walks_file, tmp_path / "lewm", {"sigreg.weight": 0.1})
    result = tiny_train("tdv", walks_file, tmp_path / "off", {"sigreg.weight": 0.1, "tdv.weight": 0})
    assert_same_weights(tmp_path / "lewm", tmp_path / "off")
    assert result.metrics["validation/tdv"] > 0
    tiny_train("tdv", walks_file, tmp_path / "on", {"sigreg.weight": 0.1})
    with pytest.raises(AssertionError):
        assert_same_weights(tmp_path / "lewm", tmp_path / "on")


def test_each_paper_preset_trains_and_plans_with_the_same_exported_model(tmp_path):
    data = write(tmp_path / "data.h5", [17, 16], walks([17, 16], size=32))
    frames, shapes = open_dataset(data).frames([0, 15]), []
    settings = {"batch_size": 2, "steps": 1, "psg.column": "state", "data.held_out": 0.0}
    settings["run"] = {"calibration_batches": 1, "validation_batches": 1}
    for method in METHODS:
        path = train(method, data=data, settings=settings, out=tmp_path / method).checkpoint
        checkpoint = Checkpoint.load(path)
        path.unlink()
        assert checkpoint.spec.architecture.image_size == 224
        assert checkpoint.model.predictor.blocks[0].modulation.weight.any()  # it starts at zero
        assert bool(checkpoint.training["heads"]) == (method != "lewm")
        bundle = unchecked_bundle(checkpoint)
        shapes.append({name: weight.shape for name, weight in bundle.weights.items()})
        plan = Planner(bundle, CEM(samples=4, iterations=1, elites=2), backend="cpu").plan(*frames)
        assert plan.actions.shape == (25, 2) and np.isfinite(plan.cost)
    assert shapes[0] == shapes[1] == shapes[2]


def test_held_out_episodes_never_touch_the_model(unbroken, walks_file, tmp_path):
    spec, columns = Checkpoint.load(unbroken / "ckpt.pt").spec, walks([40] * 40)
    assert len(spec.split.held_out) == 4 and spec.split.dataset == open_dataset(walks_file).fingerprint
    for episode in spec.split.held_out:
        for values in columns.values():
            values[40 * episode : 40 * (episode + 1)] = 77
    tiny_train("phylatent", write(tmp_path / "spoilt.h5", [40] * 40, columns), tmp_path, LONG)
    assert_same_weights(tmp_path, unbroken)
    assert Checkpoint.load(tmp_path / "ckpt.pt").spec.actions == spec.actions


def test_the_saved_model_has_fresh_batchnorm_statistics(walks_file, tmp_path):
    tiny_train("lewm", walks_file, tmp_path, {"batch_size": 128, "steps": 3})
    model = Checkpoint.load(tmp_path / "ckpt.pt").model
    normalised = []
    model.projector.norm.register_forward_hook(
        lambda norm, inputs, _: normalised.append((inputs[0] - norm.running_mean) / norm.running_var.sqrt())
    )
    model.encode(torch.tensor(open_dataset(walks_file).frames(range(1600))))
    assert normalised[0].mean(0).abs().max() < 0.25 and (normalised[0].std(0) - 1).abs().max() < 0.25


def test_a_diverging_run_stops_with_its_last_good_checkpoint(walks_file, tmp_path, monkeypatch):
    monkeypatch.setattr("wmrt.train.step.learning_rate", lambda _, step, steps: 1e-3 if step < 5 else 1e30)
    with pytest.raises(Error, match=r"diverged: .* is not finite by step [68]\. .*intact, at step 4"):
        tiny_train("lewm", walks_file, tmp_path, {"steps": 20})
    assert max(tensor.abs().max() for tensor in weights(tmp_path).values()) < 100


def test_collapse_monitors_by_hand():
    latents = np.array([[3.0, 0, 0], [-3, 0, 0], [0, 1, 0], [0, -1, 0]]) + np.array([0, 0, 3**0.5])
    entropy = -(0.75 * np.log(0.75) + 0.25 * np.log(0.25))  # the singular values are in ratio 3 : 1 : 0
    expected = {"variance": (4.5 + 0.5) / 3, "mean_rms": 1, "effective_rank": np.exp(entropy) / 3}
    assert collapse_monitors(latents) == pytest.approx(expected)


@pytest.mark.parametrize(("sigreg", "collapsed"), [(0, True), (0.5, False)])
def test_a_collapse_is_reported(walks_file, tmp_path, caplog, sigreg, collapsed):
    settings = {"sigreg.weight": sigreg, "steps": 200, "run.save_every": 200, "run.log_every": 200}
    assert tiny_train("lewm", walks_file, tmp_path, settings).collapsed == collapsed
    assert ("The latent has collapsed" in caplog.text) == collapsed


def test_an_old_run_is_never_overwritten_or_resumed_as_another(unbroken, walks_file, tmp_path):
    before = (unbroken / "ckpt.pt").read_bytes()
    other = write(tmp_path / "other.h5", [40] * 40, walks([40] * 40, seed=1))
    attempts = {
        "never overwritten": {},
        "has seed = 0, and cannot resume with 1": {"resume": True, "seed": 1},
        "has method = 'phylatent'": {"resume": True, "method": "tdv"},
        "holds other episodes": {"resume": True, "data": other},
        "already at step 60": {"resume": True, "steps": 5},
        "No checkpoint": {"resume": True, "out": tmp_path},
    }
    for cause, options in attempts.items():
        with pytest.raises(Error, match=cause):
            train(**{"method": "phylatent", "data": walks_file, "out": unbroken} | options)
    assert train("phylatent", out=unbroken, resume=True).steps == 60
    assert (unbroken / "ckpt.pt").read_bytes() == before


def test_a_second_run_cannot_enter_a_folder_in_use(walks_file, tmp_path):
    def intrude(done, total):
        if done == 1:
            with pytest.raises(Error, match="Another job is writing"):
                tiny_train("tdv", walks_file, tmp_path)

    tiny_train("lewm", walks_file, tmp_path, progress=intrude)
    assert Checkpoint.load(tmp_path / "ckpt.pt").spec.method == "lewm"


@pytest.mark.parametrize(
    ("method", "options", "cause"),
    [
        ("phylatent", {}, "Name the column with --state-column"),
        ("phylatent", {"state_column": "qpos"}, "no column 'qpos'"),
        ("lewm", {"state_column": "state"}, "PSG term, which is off"),
        ("lewm", {"task": "cube"}, "have 2 dimensions, and the task's have 5"),
        ("lewm", {"settings": {"data.frameskip": 14}}, "43 steps .*the longest of them has 40"),
        ("lewm", {"settings": {"method": "tdv"}}, "The recipe is for tdv"),
        ("tvd", {}, "Did you mean 'tdv'"),
    ],
)
def test_a_run_that_cannot_start_says_why_and_leaves_nothing(walks_file, tmp_path, method, options, cause):
    with pytest.raises(Error, match=cause):
        train(method, data=walks_file, preset="small", out=tmp_path / "run", **options)
    assert not list(tmp_path.iterdir())


def test_inspect_describes_a_dataset_a_checkpoint_and_a_bundle(unbroken, walks_file, tmp_path):
    from typer.testing import CliRunner

    from wmrt.cli.app import app

    bundle_of(Checkpoint.load(unbroken / "ckpt.pt")).save(tmp_path / "renamed.zip")
    paths = [str(path) for path in (walks_file, unbroken, tmp_path / "renamed.zip")]
    data, checkpoint, bundle = (
        json.loads(CliRunner().invoke(app, ["inspect", x, "--json"]).stdout) for x in paths
    )
    assert (data["kind"], data["episodes"], data["steps"], data["frame"]) == (
        "dataset",
        40,
        1600,
        [16, 16, 3],
    )
    assert (checkpoint["kind"], checkpoint["method"], checkpoint["training"]["step"]) == (
        "checkpoint",
        "phylatent",
        60,
    )
    assert (bundle["kind"], bundle["solver"]["name"]) == ("bundle", "cem")
    assert bundle["split"] == checkpoint["split"] == {"dataset": data["fingerprint"], "held_out_episodes": 4}
    assert all(data["fingerprint"] in CliRunner().invoke(app, ["inspect", path]).stdout for path in paths)
