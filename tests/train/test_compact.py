import numpy as np
import pytest
import torch

from tests.tasks.support import dataset, simulator
from tests.train.test_terms import Function, shared, term
from wmrt import CEM, Error, Planner
from wmrt.data import open_dataset
from wmrt.data.clips import action_blocks
from wmrt.data.collect import collect
from wmrt.export import export
from wmrt.model.checkpoint import Checkpoint
from wmrt.tasks import get_task
from wmrt.train import train


@pytest.mark.parametrize("method", ["lewm", "tdv", "phylatent"])
def test_each_method_trains_exports_and_plans_alike_in_any_batch(method, tmp_path):
    data, settings = dataset("pusht"), {"model.image_size": 32, "refit.steps": 3}
    result = train(method, data=data, preset="compact", settings=settings, steps=4, out=tmp_path)
    assert np.isfinite([result.metrics["train/inverse"], result.metrics["validation/loss"]]).all()
    planner = Planner(export(result.checkpoint).bundle, CEM(samples=16, iterations=2, elites=4), "cpu")
    obs, goal = data.frames(np.array([[0, 30, 60], [25, 55, 85]]))
    assert np.array_equal(planner.plan(obs, goal).actions[1], planner.plan(obs[1], goal[1]).actions)


def test_the_last_stage_improves_the_predictor_alone_and_runs_once(tmp_path):
    data = dataset("tworoom")

    def trained(name, steps, **options):
        settings = {"model.image_size": 32, "refit.steps": steps}
        result = train(
            "lewm", data=data, preset="compact", settings=settings, steps=30, out=tmp_path / name, **options
        )
        return Checkpoint.load(result.checkpoint)

    @torch.no_grad()
    def error(checkpoint):
        starts, spec, model = data.starts(15)[::7], checkpoint.spec, checkpoint.model
        now, later = (model.encode(torch.tensor(data.frames(rows))) for rows in (starts, starts + 15))
        blocks = torch.tensor(action_blocks(spec.actions.normalise(data.actions), starts, 3, 5))
        return (model.rollout(now[:, None], blocks) - later).square().mean()

    plain, refitted, resumed = trained("plain", 0), trained("more", 150), trained("more", 150, resume=True)
    assert error(refitted) < 0.7 * error(plain) and error(resumed) == error(refitted)
    torch.testing.assert_close(refitted.model.encoder.state_dict(), plain.model.encoder.state_dict())


def test_inverse_dynamics_reads_the_actions_from_a_latent_and_its_change():
    inverse = term("inverse")
    inverse.up, inverse.down = Function(lambda pairs: pairs[..., 2:] + 100), Function(lambda x: x - 100)
    loss = inverse(shared(latents=[[[1, 1], [4, 2]]], actions=[[[3, 3]]]))
    torch.testing.assert_close(loss, torch.tensor((0 + 2**2) / 2))


def test_pushts_features_hold_the_blocks_centre_of_mass():
    pusht, state = simulator("pusht"), np.array([30, 30, 200, 300, 2.0, 0, 0])
    pusht.restore(state)
    centre = pusht._env.block.local_to_world(pusht._env.block.center_of_gravity)
    found = get_task("pusht").features(pusht.sensors()["state"][None])[0]
    np.testing.assert_allclose(found[2:], [*centre, np.sin(2), np.cos(2)], atol=1e-6)


def test_the_pushing_policy_moves_the_block_in_most_stretches(tmp_path):
    with open_dataset(collect("pusht", 12, tmp_path / "a.h5", pixels=False, workers=1)) as data:
        starts, centres = data.starts(25), get_task("pusht").features(data.vectors("state"))[:, 2:4]
        assert (np.linalg.norm(centres[starts + 25] - centres[starts], axis=1) > 20).mean() > 0.7
    with pytest.raises(Error, match="usual"):
        collect("tworoom", 1, tmp_path / "b.h5", policy="push")
