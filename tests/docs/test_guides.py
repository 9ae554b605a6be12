"""The examples in the README and the guides run, and do what their pages say."""

import re
import sys
from pathlib import Path

import pytest

import wmrt as package
from tests.commands import wmrt, wmrt_json
from tests.docs.pages import blocks
from tests.docs.running import run, shortened, with_images
from tests.runtime.robots import create_ticking_clock
from wmrt.cli.plan import SHIPPED
from wmrt.runtime.backends import why_unavailable


def test_the_readmes_examples_run(tmp_path):
    run("README.md", with_images(), shortened)
    assert list(tmp_path.rglob("*.wmrt")) and list(tmp_path.rglob("plan.gif"))


def test_train_export_and_plan_run_as_typed_in_an_empty_folder():
    """It stands beside the README's test, whose engines are in the cache."""
    wmrt("train", "tdv", "--steps=2")
    assert wmrt_json("export", "ckpt.pt")["files"] == ["model.wmrt", "model.trt"]
    no_gpu = why_unavailable("tensorrt")
    if no_gpu:
        with pytest.raises(package.Error, match="--backend cpu"):
            wmrt("plan", "--engine", "model.trt")
    result = wmrt_json("plan", "--engine", "model.trt", "--iterations=2", *["--backend=cpu"] * bool(no_gpu))
    assert result["backend"] == ("cpu" if no_gpu else "tensorrt") and Path(result["animation"]).is_file()


def test_the_python_pages_examples_run(tmp_path):
    (tmp_path / "model.wmrt").write_bytes(SHIPPED.read_bytes())
    assert run("docs/python.md", with_images())["plan"].actions.shape[-2:] == (25, 2)


def test_the_walk_throughs_arm_reaches_a_state_and_stays(monkeypatch):
    monkeypatch.delitem(sys.modules, "robot", raising=False)
    shorter = {"collect": ["--episodes=20", "--size=32"], "fit": ["--steps=600", "--set=model.image_size=16"]}

    def adapt(arguments):
        return [x for x in arguments if not x.startswith(("--episodes", "--size"))] + shorter.get(
            arguments[0], []
        )

    edits = {  # simulated time, in which no plan is late, and a fit this short need not pass its check
        "background=True": "background=True, clock=clock, allow_failed_verdict=True",
        "time.sleep(max(0, tick + 1 / planner.spec.fps - time.monotonic()))": "wait_for_plan()",
    }
    names = {"clock": create_ticking_clock()}
    names["wait_for_plan"] = lambda: names["controller"].scheduler.wait_until_idle()
    run("docs/robot.md", names, adapt, edits)
    robot = names["robot"]
    errors = []
    for _ in range(90):  # three more seconds
        errors.append(abs(robot.joints() - names["target"]).max())
        robot.move(names["controller"].act(robot.observe()))
        names["wait_for_plan"]()
    assert max(errors) < 5  # from 50


def test_the_costs_pages_plan_goes_round_the_box(tmp_path):
    (tmp_path / "model.wmrt").write_bytes(SHIPPED.read_bytes())
    names = run("docs/costs.md", with_images())
    assert names["plain"][0] > 0.9 and names["careful"][0] < 0.05 and names["careful"][1] > 0.9
    planner = names["planner"].with_cost(names["fly_straight"])
    inputs = with_images()
    plans = [
        planner.with_solver(package.Adam(samples=2, iterations=count)).plan(**inputs) for count in (1, 10)
    ]
    assert plans[1].cost < plans[0].cost  # so the page's cost has a gradient
    assert plans[1].cost == pytest.approx(
        planner.costs(**inputs, actions=plans[1].actions[None])[0], rel=1e-3
    )


def test_the_inputs_pages_model_solves_a_task_that_its_camera_alone_cannot():
    successes = run("docs/inputs.md", {})["successes"]
    (script,) = (block for block in blocks("docs/inputs.md") if block.language == "sh")
    for arguments in script.commands("wmrt"):
        line = " ".join(arguments).replace(" --input height", "")
        wmrt(*re.sub("both|guided|gantry.wmrt", r"blind-\g<0>", line).split())
    assert successes("gantry.wmrt") >= 36 and successes("blind-gantry.wmrt") <= 16
