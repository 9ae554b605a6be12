import json
import subprocess

import pytest
import torch

from tests.train.gradients import one_step
from tests.train.runs import ONE_THREAD, arguments, tiny_train, torchrun


def run(command, rootpath):
    done = subprocess.run(command, env=ONE_THREAD, cwd=rootpath, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_two_processes_give_the_loss_and_gradients_of_one(walks_file, tmp_path, pytestconfig):
    run(torchrun("-m", "tests.train.gradients", walks_file, tmp_path), pytestconfig.rootpath)
    losses, gradients = one_step(walks_file)
    assert len(losses) == 10 and min(losses.values()) > 0
    for rank in (0, 1):
        their_losses, their_gradients = torch.load(tmp_path / f"{rank}.pt")
        assert their_losses == pytest.approx(losses, rel=1e-3)
        for name, gradient in gradients.items():
            assert (their_gradients[name] - gradient).norm() < 1e-3 * gradient.norm() + 1e-4, name


def test_torchrun_leaves_one_run_like_that_of_one_process(walks_file, tmp_path, pytestconfig):
    settings = {"model.dropout": 0.0}
    command = torchrun(*arguments("phylatent", walks_file, tmp_path / "two", settings), "--json")
    two = json.loads(run(command, pytestconfig.rootpath))["metrics"]
    one = tiny_train("phylatent", walks_file, tmp_path / "one", settings).metrics
    for name in ("train/loss", "validation/loss", "latent/variance"):
        assert two[name] == pytest.approx(one[name], rel=0.01)
