"""Clean environments that hold only the libraries which docs/robot.md, or bench/gpu.sh, lists."""

import json
import re
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

import numpy as np
import pytest
from packaging.requirements import Requirement
from PIL import Image

from tests.commands import python, refusal, succeeds
from tests.docs.pages import ROOT, blocks
from tests.models import images, plain_costs, tiny_bundle, tiny_checkpoint

OBS, GOAL = images(2)
PLANS = """
import json, importlib.util, numpy as np, wmrt

assert not any(map(importlib.util.find_spec, ("torch", "stable_worldmodel", "h5py", "scipy", "cuda")))
planner = wmrt.Planner.load("model.wmrt", threads=1)
obs, goal = wmrt.read_image("obs.png"), wmrt.read_image("goal.png")
controller = wmrt.Controller(planner, replan_every=5)
controller.reset(goal)
assert np.isfinite([controller.act(obs) for _ in range(12)]).all()
plans = [planner.with_solver(wmrt.CEM(horizon=each, iterations=2)).plan(obs, goal) for each in (1, 5, 12)]
print(json.dumps([(plan.actions.tolist(), plan.cost) for plan in plans]))
"""


def installed(names, extras=("",), seen=None):
    """The distributions that pip would install for `names`."""
    seen = set() if seen is None else seen
    for name in {*names} - {each for each, had in seen if had == extras}:
        seen.add((name, extras))
        owners = (
            metadata.packages_distributions()[name] if name == "onnxruntime" else [name]
        )  # or its GPU build
        yield (found := metadata.distribution(owners[0]))
        for need in map(Requirement, found.requires or ()):
            if not need.marker or any(need.marker.evaluate({"extra": each}) for each in extras):
                yield from installed([need.name], ("", *need.extras), seen)


def environment(folder, distributions):
    """The Python of a new environment that has only wmrt and these."""
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
    links = {"wmrt": ROOT / "wmrt"}
    for each in distributions:
        tops = {file.parts[0] for file in each.files} - {"..", "__pycache__"}
        links |= {top: each.locate_file(top) for top in tops}
    for name, target in links.items():
        (packages / name).symlink_to(target)
    return folder / "bin/python"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Runs the clean environment's Python, in a folder with a bundle and two images."""
    folder = tmp_path_factory.mktemp("small")
    (_, *names) = [each for block in blocks("docs/robot.md") for each in block.commands("pip")][-1]
    executable = environment(folder / "env", installed(names))
    tiny_bundle(proposal=True).save(folder / "model.wmrt")
    Image.fromarray(OBS).save(folder / "obs.png")
    Image.fromarray(GOAL).save(folder / "goal.png")
    return lambda *arguments: python("-I", *arguments, executable=executable, cwd=folder)


def test_one_bundle_plans_at_horizons_1_5_and_12_with_no_torch(run):
    plans = json.loads(succeeds(run("-c", PLANS)))
    assert [len(actions) for actions, _ in plans] == [5, 25, 60]
    for actions, cost in plans:
        (expected,) = plain_costs(tiny_checkpoint(), OBS[None], GOAL, np.array([actions]))
        assert cost == pytest.approx(expected, rel=1e-4)


def test_the_plan_command_works_and_others_say_what_to_install(run):
    planned = succeeds(run("-m", "wmrt", "plan", "--engine=model.wmrt", "--obs=obs.png", "--goal=goal.png"))
    assert "Cost" in planned
    assert "needs torch. Install" in refusal(run("-m", "wmrt", "train", "lewm"))


def test_the_server_needs_nothing_more(run):
    program = """
import asyncio, wmrt
from wmrt.runtime.serving.server import Server, ServerConfig

async def main():
    async with Server(wmrt.Planner.load("model.wmrt"), ServerConfig(port=0)).listen() as port:
        print(port)

asyncio.run(main())
"""
    assert int(succeeds(run("-c", program))) > 0


def test_the_gpu_scripts_packages_are_enough_to_load_all_that_it_runs(tmp_path):
    names = " ".join(re.findall("# Packages: (.*)", (ROOT / "bench/gpu.sh").read_text("utf-8"))).split()
    executable = environment(tmp_path, [*installed(names), metadata.distribution("stable-worldmodel")])
    modules = (
        "bench.plan, bench.train_step, tests.runtime.test_gpu, tests.kernels.test_cuda, tests.train.test_step"
    )
    data = f"bench.train_step.synthetic_dataset({str(tmp_path / 'data.h5')!r}).frames(0)"
    succeeds(python("-c", f"import {modules}; {data}", executable=executable, cwd=ROOT))
