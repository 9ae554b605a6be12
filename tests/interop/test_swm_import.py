import json
import logging
import os
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import wmrt
from tests.interop.upstream import (
    SMALL,
    assert_same_function,
    model_config,
    old_names,
    prefixed,
    save,
    upstream_model,
)
from wmrt.interop.config import HeadCounts
from wmrt.interop.reading import read_model


@pytest.fixture(scope="module")
def model():
    return upstream_model()


@pytest.fixture
def weights(model):
    return {name: each.clone() for name, each in model.state_dict().items()}


def published_folder(model, folder):
    return save(folder, old_names(model), model_config()).parent


def transformers_5_file(model, folder):
    return save(folder, model.state_dict(), model_config())


def safetensors_folder(model, folder):
    return save(folder, old_names(model), model_config(), "model.safetensors").parent


def many_epochs(model, folder):
    for epoch in (1, 9):
        stale = {name: each * 0 for name, each in model.state_dict().items()}
        save(folder, stale, None, f"weights_epoch_{epoch}.pt")
    return save(folder, model.state_dict(), model_config(), "weights_epoch_10.pt").parent


def whole_run_config(model, folder):
    return save(folder, model.state_dict(), {"seed": 3, "img_size": 28, "model": model_config()})


def lightning(model, folder, config):
    state = prefixed("model.", old_names(model)) | {"sigreg.t": torch.ones(17), "sigreg.phi": torch.ones(17)}
    contents = {"epoch": 9, "state_dict": state, "optimizer_states": [{"state": {}, "param_groups": []}]}
    save(folder, torch.nn.Linear(1, 1), None, "lewm_epoch_9_object.ckpt")
    config["data"] = {"dataset": {"frameskip": 5, "num_steps": "${eval:'${num_preds} + ${history_size}'}"}}
    return save(folder, contents, config, "lewm_weights.ckpt", "config.yaml").parent


def le_wm_run(model, folder):
    config = model_config(home="module", predictor="ARPredictor")
    config["encoder"]["image_size"] = "${img_size}"
    config["predictor"] |= {"num_frames": "${history_size}", "heads": "${sizes.heads}"}
    run = {"img_size": 28, "history_size": 3, "sizes": {"heads": 4}, "subdir": "${hydra:job.id}"}
    return lightning(model, folder, {**run, "model": config})


def early_le_wm_run(model, folder):
    config = {"img_size": 28, "encoder_scale": "tiny", "predictor": {"heads": 4, "dim_head": 6}}
    return lightning(model, folder, config)


def tdv(model, folder):
    motion = prefixed("motion_encoder.", model.encoder.state_dict())
    return save(folder, model.state_dict() | motion, model_config())


def phylatent(model, folder):
    return save(folder, old_names(model), model_config(home="phylatent.models.modules"))


def compiled(model, folder):
    return save(folder, prefixed("module._orig_mod.", model.state_dict()), model_config())


def compiled_in_parts(model, folder):
    weights = {name.replace(".", "._orig_mod.", 1): each for name, each in model.state_dict().items()}
    return save(folder, weights, model_config())


def with_mask_token(model, folder):
    unused = {"encoder.embeddings.mask_token": torch.ones(1, 1, 192)}
    return save(folder, model.state_dict() | unused, model_config())


def config_saved_on_windows(model, folder):
    path = save(folder / "mes modèles [2]", model.state_dict(), None, "Weights.PT")
    text = json.dumps(model_config(), indent=2).replace("tiny", "Tiny")
    (path.parent / "config.json").write_text(text, encoding="utf-8-sig", newline="\r\n")
    return path.parent


@pytest.mark.parametrize(
    "layout",
    [
        published_folder,
        transformers_5_file,
        safetensors_folder,
        many_epochs,
        whole_run_config,
        le_wm_run,
        early_le_wm_run,
        tdv,
        phylatent,
        compiled,
        compiled_in_parts,
        with_mask_token,
        config_saved_on_windows,
    ],
)
def test_each_layout_gives_the_same_function(layout, model, tmp_path):
    imported = read_model(layout(model, tmp_path))
    assert imported.model.arch == SMALL
    assert_same_function(imported.model, model)


def test_a_run_config_gives_the_frameskip(model, tmp_path):
    assert read_model(le_wm_run(model, tmp_path)).frameskip == 5


def test_the_user_is_told_which_epoch_was_read(model, tmp_path, caplog):
    with caplog.at_level(logging.INFO, "wmrt"):
        read_model(many_epochs(model, tmp_path))
    assert "weights_epoch_10.pt" in caplog.text


def test_half_precision_weights_are_widened(weights, tmp_path):
    path = save(tmp_path, {name: each.bfloat16() for name, each in weights.items()}, model_config())
    positions = read_model(path).model.predictor.positions
    assert torch.equal(positions, weights["predictor.pos_embedding"].bfloat16().float())


@pytest.fixture
def hub_cache(tmp_path, monkeypatch):
    """The real hub client, offline, with an empty cache."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("STABLEWM_HOME", str(tmp_path / "swm"))
    monkeypatch.chdir(tmp_path)
    return tmp_path / "hub"


def test_a_hugging_face_id_is_read_through_the_hub_client(model, hub_cache):
    repository, commit = hub_cache / "models--lab--lewm-toy", "0" * 40
    published_folder(model, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    assert_same_function(read_model("lab/lewm-toy").model, model)
    with pytest.raises(wmrt.Error, match="not a path here, and Hugging Face did not serve it"):
        read_model("lab/other")


@pytest.mark.parametrize(("name", "stored"), [("my_run", "my_run"), ("lab/toy", "models--lab--toy")])
def test_a_name_is_found_among_swms_own_checkpoints(name, stored, model, hub_cache):
    folder = published_folder(model, Path(os.environ["STABLEWM_HOME"], "checkpoints", stored))
    assert read_model(name).path == folder / "weights.pt"


@pytest.mark.parametrize("name", ["gone.pt", "gone/weights.pt", "runs/gone"])
def test_a_missing_path_is_not_taken_for_a_hub_id(name, hub_cache):
    Path("runs").mkdir()
    with pytest.raises(wmrt.Error, match="no such file"):
        read_model(name)


def test_a_folder_of_unrelated_checkpoints_is_ambiguous(weights, tmp_path):
    with pytest.raises(wmrt.Error, match="No checkpoint in"):
        read_model(tmp_path)
    for name in ("cube_epoch_1.pt", "pusht_epoch_2.pt"):
        save(tmp_path, weights, model_config(), name)
    with pytest.raises(wmrt.Error, match="several checkpoints"):
        read_model(tmp_path)


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_pickled_objects_are_refused_and_never_run(model, tmp_path):
    for contents in (torch.nn.Linear(1, 1), {"state_dict": MakesAFolder(tmp_path / "ran")}):
        with pytest.raises(wmrt.Error, match=r"would run code.*state_dict\(\)"):
            read_model(save(tmp_path, contents, model_config(), "lewm_object.ckpt").parent)
    assert not (tmp_path / "ran").exists()


def test_a_configs_targets_are_never_imported(weights, tmp_path, monkeypatch):
    (tmp_path / "lab_models.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    assert read_model(save(tmp_path, weights, model_config(home="lab_models"))).model.arch == SMALL
    assert "lab_models" not in sys.modules


LAYER = "predictor.transformer.layers.1"


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        (f"{LAYER}.mlp.net.4.bias", None, rf"lacks weights.*{LAYER}.mlp.net.4.bias"),
        ("projector.net.0.weight", None, "lacks the weights projector.net.0.weight"),
        ("predictor.pos_embedding", None, "not a LeWM checkpoint"),
        ("proprio_encoder.weight", torch.ones(2), "unknown weights.*proprio_encoder"),
        ("encoder.layers.1.attention.k_proj.bias", torch.ones(3), r"k_proj.bias has shape \(3,\).*\(192,\)"),
        ("predictor.pos_embedding", torch.ones(3), r"pos_embedding has shape \(3,\)"),
        (f"{LAYER}.attn.norm.bias", torch.full((16,), torch.nan), "attn.norm.bias holds NaN"),
        (f"{LAYER}.attn.norm.bias", "text", "is a str, not a tensor"),
        ("ema.predictor.pos_embedding", torch.ones(1), "several models"),
    ],
)
def test_wrong_weights_are_named_as_the_file_names_them(name, value, message, weights, tmp_path):
    weights = {key: each for key, each in (weights | {name: value}).items() if each is not None}
    with pytest.raises(wmrt.Error, match=message):
        read_model(save(tmp_path, weights, model_config()))


@pytest.mark.parametrize(
    ("section", "change", "message"),
    [
        ("predictor", {"heads": None}, "heads of the predictor. Pass --predictor-heads"),
        ("predictor", {"heads": "${nowhere}"}, "positive whole number"),
        ("predictor", {"heads": "${predictor.heads}"}, "positive whole number"),
        ("predictor", {"heads": 2}, "dim_head as 6, and the weights beside it have 12"),
        ("predictor", {"heads": 5}, "to_out.0.weight has shape|to_qkv.weight has shape"),
        ("predictor", {"num_frames": 5}, "num_frames as 5"),
        ("encoder", {"size": "small"}, "width as 384"),
        ("encoder", {"size": "giant"}, "Choose from: tiny"),
        ("encoder", {"num_attention_heads": 5}, "multiple of encoder_heads"),
        ("encoder", {"image_size": 30}, "image size as 30"),
        ("encoder", {"hidden_act": "relu"}, "runs only gelu"),
        ("encoder", {"layer_norm_eps": 1e-6}, "runs only 1e-12"),
        ("pred_proj", {"act_fn": {"_target_": "torch.nn.ReLU"}}, "runs only GELU"),
    ],
)
def test_a_config_for_another_function_is_refused(section, change, message, weights, tmp_path):
    config = model_config()
    config[section] |= change
    with pytest.raises(wmrt.Error, match=message):
        read_model(save(tmp_path, weights, config))


def test_head_counts_are_never_guessed(weights, tmp_path):
    path = save(tmp_path, weights, None)
    with pytest.raises(wmrt.Error, match="Pass --encoder-heads and --predictor-heads"):
        read_model(path)
    with pytest.raises(wmrt.Error, match=r"Pass --predictor-heads \("):
        read_model(path, HeadCounts(encoder=3))
    with pytest.raises(wmrt.Error, match="--predictor-heads must be a positive integer; got 0"):
        read_model(path, HeadCounts(3, 0))


def test_head_count_options_replace_a_missing_config_and_must_agree_with_a_present_one(model, tmp_path):
    path = save(tmp_path, model.state_dict(), None)
    assert_same_function(read_model(path, HeadCounts(3, 4)).model, model)
    save(tmp_path, model.state_dict(), {"encoder_scale": "tiny"})
    assert read_model(path, HeadCounts(predictor=4)).model.arch == SMALL
    with pytest.raises(wmrt.Error, match=r"--encoder-heads is 6, but the encoder of .* has 3 heads"):
        read_model(path, HeadCounts(6, 4))


@pytest.mark.parametrize("contents", [b"", b"<html>", b"\x89PNG\r\n\x1a\n" + bytes(99)])
@pytest.mark.parametrize("name", ["weights.pt", "model.safetensors"])
def test_a_foreign_file_is_refused(contents, name, tmp_path):
    (tmp_path / name).write_bytes(contents)
    with pytest.raises(wmrt.Error, match="truncated, damaged or not a"):
        read_model(tmp_path)


@pytest.fixture(scope="module")
def intact(tmp_path_factory):
    """A narrow model, so that structure is a large share of its file."""
    arch = SMALL.model_copy(update={"encoder_width": 6, "encoder_depth": 1, "depth": 1})
    path = save(tmp_path_factory.mktemp("intact"), upstream_model(arch).state_dict(), model_config(arch))
    return path.parent, read_model(path).model


def test_a_tensor_that_damage_marks_as_a_folder_is_refused(weights, tmp_path):
    """Its checksum still passes, and torch would return uninitialised memory for it."""
    path = save(tmp_path, weights, model_config())
    damaged = bytearray(path.read_bytes())
    damaged[damaged.rindex(b"weights/data/0") - 8] ^= 0x10  # the entry's attributes, in the zip's directory
    path.write_bytes(damaged)
    with pytest.raises(wmrt.Error, match="damaged"):
        read_model(path)


@settings(max_examples=120, derandomize=True, deadline=None, database=None)
@given(st.sampled_from(["weights.pt", "config.json"]), st.randoms(use_true_random=True), st.integers(0, 4))
def test_damaged_bytes_give_a_short_error_or_the_same_model(intact, name, rng, flips):
    folder, model = intact
    original = (folder / name).read_bytes()
    damaged = bytearray(original if flips else original[: rng.randrange(len(original))])
    for _ in range(flips):
        damaged[rng.randrange(len(damaged))] ^= 1 << rng.randrange(8)
    (folder / name).write_bytes(damaged)
    try:
        read = read_model(folder).model
    except wmrt.Error as error:
        assert "\n" not in str(error) and len(str(error)) < 600
    else:
        assert read.arch == model.arch
        torch.testing.assert_close(read.state_dict(), model.state_dict(), rtol=0, atol=0)
    finally:
        (folder / name).write_bytes(original)
