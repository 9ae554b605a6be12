import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import wmrt
from tests.models import images, tiny_bundle, tiny_checkpoint, unchecked_bundle
from wmrt.cli.plan import SHIPPED
from wmrt.export import bundle_of, export
from wmrt.model.checkpoint import Checkpoint
from wmrt.model.graphs import ENCODER, Network, gpu_ops, onnx_model
from wmrt.model.lewm import LeWM
from wmrt.model.randomise import random_checkpoint
from wmrt.runtime.backends.cpu import CpuBackend
from wmrt.runtime.backends.engines import Toolchain
from wmrt.runtime.bundle import Bundle
from wmrt.runtime.parity import elite_overlap, measure


@pytest.fixture
def source(tmp_path):
    tiny_checkpoint(proposal=True).save(tmp_path / "ckpt.pt")
    return tmp_path / "ckpt.pt"


@pytest.mark.parametrize("name", ["encoder.1.q", "predictor.0.k", "predictor.1.base.bias", "proposal.goal"])
def test_a_graph_that_disagrees_is_not_written(source, monkeypatch, name):
    fold = Checkpoint.fold
    monkeypatch.setattr(
        Checkpoint, "fold", lambda each: (weights := fold(each)) | {name: 1.1 * weights[name]}
    )
    (out := source.with_name("model.wmrt")).write_text("earlier")
    with pytest.raises(wmrt.Error, match="disagrees with PyTorch"):
        export(source, out)
    assert out.read_text() == "earlier" and len(list(out.parent.iterdir())) == 2


def test_int8_is_refused_where_it_changes_the_elites(tmp_path):
    checkpoint = tiny_checkpoint(latent_dim=64, width=64, projector_hidden=1024)
    with torch.no_grad():  # two huge hidden units that cancel leave no levels for the rest
        head = checkpoint.model.pred_proj
        head.norm.weight[:2], head.norm.bias[:2] = 0, 300
        head.down.weight[:, 1] = -head.down.weight[:, 0]
    checkpoint.save(tmp_path / "ckpt.pt")
    with pytest.raises(wmrt.Error, match=r"In int8 .* of the elites match"):
        export(tmp_path / "ckpt.pt", tmp_path / "model.wmrt", precision="int8")
    assert not (tmp_path / "model.wmrt").exists()
    export(tmp_path / "ckpt.pt", tmp_path / "model.wmrt")


def test_an_untrained_model_whose_actions_do_nothing_exports():
    checkpoint = tiny_checkpoint()
    checkpoint = replace(checkpoint, model=LeWM(checkpoint.spec.architecture, checkpoint.spec.block_dim))
    assert np.isfinite(wmrt.Planner(bundle_of(checkpoint, "fp16"), backend="cpu").plan(*images(2)).cost)


def test_the_reference_has_candidates_from_early_and_late_in_a_search():
    reference = tiny_bundle().reference
    early, late = reference["costs"].swapaxes(0, 1)
    assert (np.median(late, -1) < np.quantile(early, 0.1, -1)).all()
    assert elite_overlap(reference["costs"], reference["costs"][..., ::-1]).max() < 0.4


def test_fp16_keeps_a_trained_models_costs_and_elites():
    parity = measure(CpuBackend(Bundle.load(SHIPPED), "fp16", 1))
    assert 1e-5 < parity.error < 0.01 and parity.overlap >= 27 / 30


def test_engines_are_built_for_the_control_loop_and_only_a_trt_file_holds_or_gives_them(tmp_path):
    tiny_checkpoint(proposal=True, depth=1, window=2).save(tmp_path / "ckpt.pt")
    export(tmp_path / "ckpt.pt", out := tmp_path / "a.trt", plain := tmp_path / "a.wmrt")
    bundle = Bundle.load(out)
    shapes = ["1-5", "2-1", "2-2", "2-3", "2-4", "2-5"]
    names = ["encoder", *(f"{kind}-{shape}" for kind in ("proposal", "rollout") for shape in shapes)]
    assert sorted(bundle.engines) == names and bundle.manifest.engines.precision == "fp16"
    assert min(map(len, bundle.engines.values())) > 10_000
    assert "rollout.onnx" in zipfile.ZipFile(out).namelist()
    bundle.save(saved := tmp_path / "saved.wmrt")
    assert saved.read_bytes() == plain.read_bytes() and b".engine" not in saved.read_bytes()
    renamed = Bundle.load(out.rename(tmp_path / "renamed.wmrt"))
    assert not renamed.engines and renamed.manifest.engines is None


def test_a_model_that_fp16_would_spoil_gets_fp32_engines(tmp_path, caplog):
    source = Path(__file__).parents[1] / "formats/v1/ckpt.pt"
    with pytest.raises(wmrt.Error, match="Use --precision fp32"):
        export(source, tmp_path / "model.trt", precision="fp16")
    export(source, tmp_path / "model.trt")
    assert Bundle.load(tmp_path / "model.trt").manifest.engines.precision == "fp32"
    assert "engines are in fp32" in caplog.text


def test_an_rtx_20s_engines_build():
    assert Toolchain(75, "fp16").build(tiny_bundle(), Network("rollout", 1, 2))


def test_the_keypoint_encoder_and_the_mlp_predictor_build_with_tensorrt():
    bundle = tiny_bundle(encoder="keypoint", predictor="mlp", patch_size=4)
    assert all(Toolchain(None, "fp16").build(bundle, each) for each in (ENCODER, Network("rollout", 2, 3)))


def test_no_graph_for_a_gpu_has_a_concat_that_a_capture_would_break():
    """ONNX Runtime passes at most 32 equal inputs by value."""
    bundle, network = tiny_bundle(), Network("rollout", 2, 70)
    model = onnx_model(network, bundle.manifest.spec, gpu_ops(bundle.weights, "fp16"))
    joined = [node.input for node in model.graph.node if node.op_type == "Concat"]
    assert joined and all(len(each) <= 32 for each in joined)
    assert all(len({name.partition("_")[0] for name in each}) == 1 for each in joined)  # of one kind and size


def test_tensorrt_builds_the_published_size_in_each_precision():
    bundle = unchecked_bundle(random_checkpoint())
    for network, part in ((ENCODER, "encoder."), (Network("rollout", 1, 5), "predictor.")):
        weights = sum(each.size for name, each in bundle.weights.items() if name.startswith(part))
        half, full = (len(Toolchain(None, each).build(bundle, network)) for each in ("fp16", "fp32"))
        assert 2 * weights < half < 0.75 * full
