"""Writing a model as a folder that stable-worldmodel's (SWM's) `load_pretrained` opens."""

import io
import json
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional as F

from wmrt.errors import Error
from wmrt.files import PathLike, atomic, expand
from wmrt.interop.config import Config
from wmrt.interop.names import to_swm
from wmrt.interop.reading import NOTE_VERSION, sha256
from wmrt.model.checkpoint import Checkpoint
from wmrt.spec import Spec

_PARTS = "stable_worldmodel.wm.lewm.module"
_SWMS = ("vit", "transformer", 1, ())
_NORMS = {"batch": "torch.nn.BatchNorm1d", "layer": "torch.nn.LayerNorm", "none": "torch.nn.Identity"}


def write_swm(checkpoint: Checkpoint, folder: PathLike) -> Path:
    """Write `weights.pt` and `config.json` in `folder`, and return it. Planning heads are left out."""
    folder, spec = expand(folder), checkpoint.spec
    if (spec.architecture.encoder, spec.architecture.predictor, len(spec.cameras), spec.vectors) != _SWMS:
        raise Error("stable-worldmodel's LeWM has one camera, no other input, a ViT and a transformer.")
    _check_unused(folder)
    spec = spec.model_copy(update=dict.fromkeys(("proposal", "readout", "value", "motion", "familiar")))
    arch = spec.architecture
    weights = to_swm(checkpoint.model, _vit_generation())
    # SWM's action MLP is a whole multiple of the latent's width. Units of all zeros change nothing.
    extra = -arch.action_hidden % arch.latent_dim
    for name, padding in (("0.weight", (0, 0, 0, extra)), ("0.bias", (0, extra)), ("2.weight", (0, extra))):
        weights[f"action_encoder.embed.{name}"] = F.pad(weights[f"action_encoder.embed.{name}"], padding)
    packed = io.BytesIO()
    own = {name: each.cpu().clone(memory_format=torch.contiguous_format) for name, each in weights.items()}
    torch.save(own, packed)
    with atomic(folder / "config.json") as config_file, atomic(folder / "weights.pt") as weights_file:
        weights_file.write_bytes(packed.getbuffer())
        note = {"version": NOTE_VERSION, "sha256": sha256(weights_file), "spec": spec.model_dump(mode="json")}
        config = {**_config(spec, (arch.action_hidden + extra) // arch.latent_dim), "wmrt": note}
        config_file.write_text(json.dumps(config, indent=2) + "\n")
    return folder


def _check_unused(folder: Path) -> None:
    """Replace only an earlier export. SWM would not open a folder with a second `.pt` file either."""
    present = {each.name for pattern in ("*.pt", "config.json") for each in folder.glob(pattern)}
    config = Config.find(folder) if present == {"weights.pt", "config.json"} else None
    if present and not (config and config.get("wmrt.sha256") == sha256(folder / "weights.pt")):
        raise Error(f"{folder} already holds {', '.join(sorted(present)[:3])}. Name a new folder.")


def _vit_generation() -> int:
    """SWM loads strictly, so the ViT's names must be those of the installed transformers."""
    if find_spec("transformers") is None:
        return 5
    from transformers import ViTConfig, ViTModel

    with torch.device("meta"):
        return 5 if hasattr(ViTModel(ViTConfig(num_hidden_layers=1)), "layers") else 4


def _config(spec: Spec, action_scale: int) -> dict[str, Any]:
    arch = spec.architecture

    def projector(inputs: int) -> dict[str, Any]:
        return {
            "_target_": f"{_PARTS}.MLP",
            "input_dim": inputs,
            "hidden_dim": arch.projector_hidden,
            "output_dim": arch.latent_dim,
            "norm_fn": {"_target_": _NORMS[arch.projector_norm], "_partial_": True},
        }

    return {
        "_target_": "stable_worldmodel.wm.lewm.LeWM",
        "encoder": {
            "_target_": "transformers.ViTModel",
            "add_pooling_layer": False,
            "config": {
                "_target_": "transformers.ViTConfig",
                "hidden_size": arch.encoder_width,
                "num_hidden_layers": arch.encoder_depth,
                "num_attention_heads": arch.encoder_heads,
                "intermediate_size": arch.encoder_mlp,
                "image_size": arch.image_size,
                "patch_size": arch.patch_size,
            },
        },
        "predictor": {
            "_target_": f"{_PARTS}.Predictor",
            "num_frames": arch.window,
            "input_dim": arch.latent_dim,
            "hidden_dim": arch.width,
            "output_dim": arch.latent_dim,
            "depth": arch.depth,
            "heads": arch.heads,
            "dim_head": arch.head_dim,
            "mlp_dim": arch.mlp,
            "dropout": arch.dropout,
        },
        "action_encoder": {
            "_target_": f"{_PARTS}.Embedder",
            "input_dim": spec.block_dim,
            "smoothed_dim": arch.action_channels,
            "emb_dim": arch.latent_dim,
            "mlp_scale": action_scale,
        },
        "projector": projector(arch.encoder_width),
        "pred_proj": projector(arch.latent_dim),
    }
