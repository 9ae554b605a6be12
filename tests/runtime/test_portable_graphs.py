"""A bundle's ONNX files, run by ONNX Runtime alone as docs/formats.md describes, against `Planner`."""

import shutil
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime as ort
import pytest

from tests.models import images, tiny_bundle
from tests.runtime.robots import bundle, observe
from wmrt import Planner
from wmrt.costs import LAG


def unpack_graphs(source, directory):
    """Return a function that runs one of the bundle's graphs, and gives its outputs by name."""
    source.save(directory / "model.wmrt")
    shutil.unpack_archive(directory / "model.wmrt", directory, "zip")

    def run_graph(name, **inputs):
        onnx.checker.check_model(directory / f"{name}.onnx", full_check=True)
        session = ort.InferenceSession(directory / f"{name}.onnx", providers=["CPUExecutionProvider"])
        return dict(
            zip((output.name for output in session.get_outputs()), session.run(None, inputs), strict=True)
        )

    return run_graph


@pytest.mark.parametrize(
    ("kind", "last_action"), [("targets", [20, -10, 120]), ("targets", [70, 0, 120]), ("mixed", [9, -0.5, 1])]
)
def test_the_proposal_and_the_prior_give_the_planners_plans_within_its_limits(kind, last_action, tmp_path):
    source = bundle(kind, sensed=False)
    run_graph = unpack_graphs(source, tmp_path)
    planner = Planner(source, replace(source.solver, iterations=0), backend="cpu")
    space = planner.spec.actions
    frames = np.stack([observe(position)["pixels"] for position in ([20, -10, 120], [-30, 30, 120])])
    last_actions = space.normalise(np.array([[last_action] * 2], float))

    latents = run_graph("encoder", frames=frames)["output"]
    proposal = run_graph("proposal", latents=latents[None], last_actions=last_actions)
    expected = planner.plan(*frames, last_action=last_action).actions
    np.testing.assert_allclose(space.denormalise(proposal["output"].reshape(25, 3)), expected, atol=2e-3)

    coefficients = proposal["coefficients"] + np.random.default_rng(0).normal(0, 9, (50, 1)).astype("f4")
    coefficients[0] = proposal["coefficients"]
    plans = run_graph("prior", coefficients=coefficients, last_actions=last_actions.repeat(50, 0))["output"]
    np.testing.assert_allclose(plans[0], proposal["output"][0], atol=1e-5)
    start = source.prior.start(np.array(last_action, np.float32))
    actions = space.denormalise(plans.reshape(50, 25, 3))
    changes = abs(np.diff(actions, axis=1, prepend=np.broadcast_to(start, (50, 1, 3))))
    assert (changes <= np.add(planner.spec.motion.max_change, 1e-4)).all()
    assert (actions <= np.maximum(space.high, start) + 1e-4).all()
    assert (actions >= np.minimum(space.low, start) - 1e-4).all()
    assert kind != "mixed" or np.allclose(abs(actions[..., 2]), 1, atol=1e-5)


def test_the_rollouts_path_gives_the_default_cost_of_a_far_goal(tmp_path):
    source = tiny_bundle(proposal=True, value=12)
    run_graph = unpack_graphs(source, tmp_path)
    spec = source.manifest.spec
    frames = images(2)
    actions = np.random.default_rng(0).uniform(-1, 1, (6, 25, 2))

    start, goal = run_graph("encoder", frames=frames)["output"]
    blocks = spec.actions.normalise(actions).reshape(6, 5, 10)
    rollout = run_graph("rollout", latents=np.tile(start, (6, 1, 1)), actions=blocks)
    points = np.concatenate([start[None], rollout["path"].reshape(30, -1)])
    values = run_graph("value", latents=points, goals=np.tile(goal, (31, 1)))["output"][:, 0]
    lags = values[1:].reshape(6, 5) - (values[0] - spec.value.pace * np.arange(1, 6))
    costs = LAG * spec.architecture.latent_dim * lags.clip(0).mean(1)

    assert np.array_equal(rollout["output"], rollout["path"][:, -1]) and np.ptp(costs) > 0
    np.testing.assert_allclose(costs, Planner(source, backend="cpu").costs(*frames, actions), rtol=1e-3)
