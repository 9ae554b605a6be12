"""The planning networks, in each kind of operations, against the plain PyTorch model."""

import os
from multiprocessing import get_context

import numpy as np
import onnxruntime as ort
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import wmrt
from tests.models import JOINTS, images, tiny_bundle, tiny_checkpoint
from wmrt.model.graphs import ENCODER, READOUT, VALUE, Network, gpu_ops, onnx_model
from wmrt.network.onnx_ops import OnnxOps
from wmrt.network.torch_ops import TorchOps, torch_weights
from wmrt.runtime.backends import cpu
from wmrt.runtime.parity import measure

WIDE = {"latent_dim": 64, "width": 64, "mlp": 1024, "projector_hidden": 1024, "heads": 16, "head_dim": 64}


def assert_every_form_gives(right, checkpoint, network, *inputs):
    weights, spec = checkpoint.fold(), checkpoint.spec
    for ops in (OnnxOps(weights), gpu_ops(weights, "fp32")):
        model = onnx_model(network, spec, ops).SerializeToString()
        session = ort.InferenceSession(model, cpu.session_options(), cpu.PROVIDERS)
        (found,) = session.run(None, dict(zip(network.inputs(spec), inputs, strict=True)))
        assert_allclose(found, right, 1e-4, 1e-4)
    tensors = torch_weights(weights, "cpu", torch.float32)
    assert_allclose(
        network.apply(TorchOps(True), tensors, spec, *map(torch.tensor, inputs)), right, 1e-4, 1e-4
    )


@pytest.mark.parametrize("predictor", ["transformer", "mlp"])
@given(data=st.data())
@torch.no_grad()
def test_the_rollout_is_the_plain_predictor(predictor, data):
    ranges = {"window": 5, "depth": 3, "heads": 3, "frameskip": 3}
    sizes = {name: data.draw(st.integers(1, most)) for name, most in ranges.items()}
    sizes |= {name: data.draw(st.sampled_from([8, 12])) for name in ("width", "latent_dim", "head_dim")}
    checkpoint = tiny_checkpoint(
        **sizes, projector_norm=data.draw(st.sampled_from(["batch", "layer", "none"])), predictor=predictor
    )
    history, horizon = data.draw(st.integers(1, sizes["window"])), data.draw(st.integers(1, 7))
    rng = np.random.default_rng(0)
    observed = rng.standard_normal((3, history, sizes["latent_dim"]), np.float32)
    blocks = rng.standard_normal((3, history - 1 + horizon, checkpoint.spec.block_dim), np.float32)
    right = checkpoint.model.path(torch.tensor(observed), torch.tensor(blocks))
    assert_every_form_gives(right, checkpoint, Network("rollout", history, horizon), observed, blocks)


@pytest.mark.parametrize("norm", ["batch", "layer"])
@pytest.mark.parametrize(("cameras", "sensors"), [(2, 0), (1, 1), (3, 1), (0, 1)])
@torch.no_grad()
def test_the_encoder_fuses_any_inputs_and_reads_a_goal_from_cameras_alone(cameras, sensors, norm):
    checkpoint = tiny_checkpoint(
        cameras=tuple("abc"[:cameras]), vectors=(JOINTS,) * sensors, projector_norm=norm
    )
    frames = images(3, cameras).reshape(3, *checkpoint.spec.frame_shape)
    vectors = np.random.default_rng(0).standard_normal((3, 3), np.float32)
    given = {"frames": frames, "vectors": vectors, "sensed": np.float32([[1], [0], [1]])}
    right = checkpoint.model.encode(torch.tensor(frames), torch.tensor(vectors))
    if cameras and sensors:
        right[1] = checkpoint.model.encode(torch.tensor(frames))[1]
    assert_every_form_gives(right, checkpoint, ENCODER, *map(given.get, ENCODER.inputs(checkpoint.spec)))


@torch.no_grad()
def test_the_readout_is_the_plain_one():
    checkpoint, latents = tiny_checkpoint(readout=True), torch.randn(5, 16, generator=torch.manual_seed(0))
    assert_every_form_gives(checkpoint.readout(latents), checkpoint, READOUT, latents.numpy())


@torch.no_grad()
def test_the_value_head_is_the_plain_one():
    checkpoint, ends = tiny_checkpoint(value=1), torch.randn(2, 5, 16, generator=torch.manual_seed(0))
    assert_every_form_gives(checkpoint.value(*ends)[:, None], checkpoint, VALUE, *ends.numpy())


@torch.no_grad()
def test_the_proposal_passes_from_the_near_head_to_the_far_one_as_the_value_grows():
    latents = torch.randn(5, 2, 16, generator=torch.manual_seed(0))
    for value in (-2, 12):
        checkpoint = tiny_checkpoint(proposal=True, value=value)
        head, horizon = (checkpoint.proposal, 3) if value < 0 else (checkpoint.value.proposal, 4)
        right = head(*latents.unbind(1), horizon)[:, :3]
        assert_every_form_gives(right, checkpoint, Network("proposal", 1, 3), latents.numpy())


def test_a_keypoint_is_where_its_heat_map_peaks():
    encoder = tiny_checkpoint(encoder="keypoint", patch_size=4, encoder_depth=1, keypoints=1).model.encoder
    with torch.no_grad():
        for layer in encoder.layers:
            layer.weight.zero_(), layer.bias.zero_()
        encoder.layers[0].weight[0], encoder.layers[1].weight[0, 0, 1, 1] = 1, 1
    pixels = torch.zeros(1, 16, 16, 3)
    pixels[0, 4:8, 12:] = 1
    places = []
    encoder.mix.register_forward_pre_hook(lambda _, inputs: places.extend(inputs[0][0].tolist()))
    encoder(pixels)
    assert places == pytest.approx([1, -1 / 3])


@torch.no_grad()
def test_the_mlp_predictor_is_causal():
    model, (latents, actions) = tiny_checkpoint(predictor="mlp").model, torch.randn(2, 2, 3, 16)
    torch.testing.assert_close(
        model.predict(latents, actions)[:, :2], model.predict(latents[:, :2], actions[:, :2])
    )


@pytest.mark.parametrize("encoder", [{}, {"encoder": "keypoint", "patch_size": 4}])
@pytest.mark.parametrize("sizes", [{}, {"encoder_depth": 1, "patch_size": 16}, {"projector_norm": "layer"}])
@torch.no_grad()
def test_the_encoder_is_the_plain_one(sizes, encoder):
    checkpoint, frames = tiny_checkpoint(**encoder | sizes), images(3)
    assert_every_form_gives(checkpoint.model.encode(torch.tensor(frames)), checkpoint, ENCODER, frames)


@pytest.mark.parametrize("horizon", [1, 6, 8])
@torch.no_grad()
def test_the_proposal_reads_the_newest_frame_and_pads_with_the_mean_action(horizon):
    checkpoint, latents = (
        tiny_checkpoint(proposal=True),
        torch.randn(3, 3, 16, generator=torch.manual_seed(0)),
    )
    right = torch.cat(
        [checkpoint.proposal(latents[:, 1], latents[:, 2], min(horizon, 6)), torch.zeros(3, 2, 10)], 1
    )
    assert_every_form_gives(right[:, :horizon], checkpoint, Network("proposal", 2, horizon), latents.numpy())


@pytest.mark.parametrize("levels", [64, cpu.weight_levels()])
def test_int8_is_close_to_fp32_and_is_not_fp32(monkeypatch, levels):
    monkeypatch.setattr(cpu, "weight_levels", lambda: levels)
    parity = measure(cpu.CpuBackend(tiny_bundle(**WIDE), "int8", 1))
    assert 1e-3 < parity.error < 0.1 and parity.overlap > 0.8


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_a_row_ignores_its_neighbours_its_tile_and_the_threads(precision):
    rng, (obs, _) = np.random.default_rng(0), images(2)
    actions = rng.uniform(-1, 1, (700, 25, 2)) * np.geomspace(1, 1000, 700)[:, None, None]
    one, three = (wmrt.Planner(tiny_bundle(**WIDE), None, "cpu", threads, precision) for threads in (1, 3))
    whole = one.predict(obs, actions)
    assert_array_equal(three.predict(obs, actions), whole)
    for rows in (slice(0, 1), slice(1, 3), slice(3, 20)):
        assert_array_equal(three.predict(obs, actions[rows]), whole[rows])


def test_a_forked_process_plans_with_its_parents_planner():
    planner = wmrt.Planner(tiny_bundle(), wmrt.CEM(samples=600, iterations=2), "cpu", threads=2)
    cost = planner.plan(*images(2)).cost
    child = get_context("fork").Process(
        target=lambda: os._exit(planner.plan(*images(2)).cost != cost), daemon=True
    )
    child.start()
    child.join(120)
    child.kill()
    assert child.exitcode == 0
