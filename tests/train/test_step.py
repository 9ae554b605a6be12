import pytest
import torch

from tests.train.gradients import one_step
from tests.train.runs import tiny_train
from wmrt.train.recipe import Optimiser
from wmrt.train.step import learning_rate


def test_the_rate_warms_up_and_then_follows_a_cosine():
    rates = [learning_rate(Optimiser(learning_rate=2, warmup=0.2), step, 10) for step in range(10)]
    assert [rates[step] for step in (0, 1, 2, 6, 8)] == pytest.approx([1, 2, 2, 1, 1 - 0.5**0.5])
    stopped_early = Optimiser(learning_rate=2, warmup=0.2, span=2)
    assert [learning_rate(stopped_early, step, 5) for step in range(5)] == rates[:5]


def test_recomputing_activations_changes_nothing(walks_file):
    kept, recomputed = (one_step(walks_file, settings={"run.recompute": on}) for on in (False, True))
    torch.testing.assert_close(recomputed, kept)


def test_bf16_stays_near_fp32(walks_file):
    (full, _), (half, _) = (one_step(walks_file, settings={"run.bf16": on}) for on in (False, True))
    assert half["loss"] != full["loss"] and half["loss"] == pytest.approx(full["loss"], rel=0.1)


@pytest.mark.gpu
def test_a_cuda_graph_trains_like_the_cpu(walks_file, tmp_path):
    settings = {"model.dropout": 0.0, "run.bf16": False, "tdv.weight": 1.0, "steps": 12}
    cpu, gpu = (
        tiny_train("phylatent", walks_file, tmp_path / device, settings, device=device).metrics
        for device in ("cpu", "cuda")
    )
    assert gpu["validation/loss"] == pytest.approx(cpu["validation/loss"], rel=0.02)
