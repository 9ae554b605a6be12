"""The examples of the reference pages run, on tiny stand-ins for the files that they name."""

import json
import shutil
import subprocess
import sys
import tomllib
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import stable_worldmodel as swm
from PIL import Image

import wmrt as package
from tests.commands import wmrt
from tests.docs.pages import blocks
from tests.docs.running import run, shortened, with_images
from tests.interop.upstream import MEAN, SMALL, STD, model_config, old_names, save, upstream_model, write_data
from tests.models import images, tiny_bundle, tiny_checkpoint
from tests.runtime import robots
from wmrt.data.collect import collect
from wmrt.interop.published import PUBLISHED, Published
from wmrt.interop.reading import sha256
from wmrt.model.checkpoint import Checkpoint
from wmrt.train.presets import preset_recipe

pytestmark = pytest.mark.filterwarnings("ignore:.*WARN")  # gymnasium's remarks on SWM's simulator

HEADS = SMALL.model_copy(update={"heads": 16})  # as many as the published models have
QUICK = package.CEM(samples=8, iterations=1, elites=2)


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    return collect("tworoom", 12, tmp_path_factory.mktemp("manual") / "data.h5", size=16, workers=1)


@pytest.fixture(autouse=True)
def files(empty_folder, recorded, monkeypatch):
    Path("quentinll").mkdir()
    for name in ("data.h5", "mine.h5", "recordings", "quentinll/lewm-cube"):
        shutil.copy(recorded, name)
    for name in ("robot.h5", "tuesday"):
        shutil.copy(robots.recordings("steps").path, name)
    weights = save(Path("quentinll/lewm-pusht"), old_names(upstream_model(HEADS)), model_config(HEADS))
    monkeypatch.setitem(PUBLISHED, sha256(weights), Published("tworoom", MEAN, STD))
    tiny_checkpoint(task="tworoom", depth=1, window=1).save("ckpt.pt")


def without_engines(arguments):
    return arguments + ["-o", "model.wmrt"] * (arguments[0] == "export" and "-o" not in arguments)


def test_the_commands_page():
    for name, image in zip(("now.png", "goal.jpg"), images(2), strict=True):
        Image.fromarray(image).save(name)
    edits = {"--task pusht": "--task tworoom"}
    run("docs/cli.md", {}, shortened, edits)
    made = ("run/model.wmrt", "demo/report.html", "model.wmrt", "small.wmrt", "mine.gif")
    assert [name for name in made if not Path(name).is_file()] == []
    assert package.Planner.load("small.wmrt").precision == "int8"


def test_the_gpu_page():
    run("docs/gpus.md", {}, shortened)
    assert Path("model.trt").is_file() and Path("plan.gif").is_file()


def test_the_evaluation_page():
    for seed, name in enumerate(("model.wmrt", "other.wmrt")):
        tiny_bundle(seed=seed, task="tworoom").with_settings(QUICK).save(name)
    edits = {
        "collect cube --episodes 200 --size 64 --render fast": "collect tworoom --size 16",
        "--scenarios 200": "--scenarios 2",
        "scenarios=300": "scenarios=2",
        "--deployed": "--deployed --data data.h5",
    }
    names = with_images() | {"planner": package.Planner.load("model.wmrt")}
    run("docs/evaluation.md", names, shortened, edits)
    assert Path("model-tuned.wmrt").is_file() and Path("check/report.html").is_file()
    assert names["pictures"].shape == (6, 1, 48, 48, 3)
    assert set(names["report"].results["planners"]) >= {"straight", "wmrt"}


def test_the_page_for_users_of_swm(tmp_path):
    save(Path("runs/lewm"), upstream_model().state_dict(), model_config())
    write_data("training_set.h5")
    names = {"swm": swm, "world": swm.World("swm/TwoRoom-v1", num_envs=1, image_shape=(16, 16))}
    names |= {"process": {}, "transform": {}, "config": swm.PlanConfig(5, 5, action_block=5)}
    edits = {"scenarios=300": "scenarios=2", "/absolute/path/to/DIR": str(tmp_path / "my_model")}
    run("docs/from-swm.md", names, without_engines, edits)
    assert isinstance(names["world"].policy, package.swm.Policy) and names["report"].results["planners"]
    assert type(names["model"]).__name__ == "LeWM"


def test_the_training_page():
    Path("monday").mkdir()
    tiny = ["--preset=small", "--set=model.image_size=16", "--set=batch_size=8"]
    wmrt("train", "lewm", "--data=robot.h5", "--steps=2", "--out=monday", *tiny)

    def adapt(arguments):
        new = arguments[:2] in (["train", "tdv"], ["train", "phylatent"]) and "--resume" not in arguments
        out = [] if "--out" in arguments or not new else [f"--out=run-{len(list(Path().iterdir()))}"]
        return [*shortened(without_engines(arguments)), *tiny * new, *out]

    edits = {
        "joints": "place",
        '{"psg.weight": 0.1}': '{"psg.weight": 0.1, "preset": "small", "steps": 2, "model.image_size": 16}',
        'out="runs/a-proposal"': 'out="runs/a-proposal", steps=2',
    }
    assert np.isfinite(run("docs/training.md", {}, adapt, edits)["result"].metrics["validation/loss"])
    made = ("runs/cube/ckpt.pt", "model.wmrt", "both/model.wmrt", "tuned/ckpt.pt", "runs/a-proposal/ckpt.pt")
    assert [name for name in made if not Path(name).is_file()] == []
    scales = Checkpoint.load("tuned/ckpt.pt").spec.actions
    assert (scales.mean, scales.std) == (MEAN, STD)  # the published model's, and not the new data's

    (recipe,) = (block.code for block in blocks("docs/training.md") if block.language == "toml")
    assert preset_recipe("phylatent", "paper").changed(tomllib.loads(recipe)).psg.column == "joints"


def test_the_serving_pages_client_gets_a_local_controllers_actions():
    Path("arm").mkdir()
    robots.bundle("targets").save("arm/model.wmrt")
    obs, goal, moves = robots.observe([20, -10, 120]), robots.observe([-30, 30, 120]), []
    names = {"robot": SimpleNamespace(observe=lambda: obs, move=moves.append), "goal": goal}
    with ExitStack() as stack:

        def serve(*arguments):
            command = [sys.executable, "-m", "wmrt", *arguments, "--backend=cpu", "--port=0", "--json"]
            server = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
            stack.callback(server.terminate)
            names["port"] = json.loads(server.stdout.readline())["port"]

        run("docs/serving.md", names, edits={'"127.0.0.1", 8000': '"127.0.0.1", port'}, command=serve)
    controller = package.Controller(package.Planner.load("arm/model.wmrt", backend="cpu"))
    controller.reset(goal)
    np.testing.assert_array_equal(moves, [controller.act(obs) for _ in range(5)])
