"""The config beside SWM's, le-wm's or PhyLatent's weights, read as data: no `_target_` is ever imported.

Tensor shapes give nearly every size. The config gives the head counts, and is checked for the rest.
"""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from wmrt.errors import Error, choose, first_line
from wmrt.spec import ENCODER_EPS, Architecture

CONFIG_NAMES = ("config.json", "config.yaml", "config.yml")

# stable-pretraining's `vit_hf` sizes, as (width, heads).
_VIT_SIZES = {
    "tiny": (192, 3),
    "small": (384, 6),
    "base": (768, 12),
    "large": (1024, 16),
    "huge": (1280, 16),
}
_MAX_REFERENCES = 16


class HeadCounts(NamedTuple):
    """The numbers of attention heads, which tensor shapes do not determine. None is unspecified."""

    encoder: int | None = None
    predictor: int | None = None


UNSPECIFIED_HEADS = HeadCounts()


@dataclass(frozen=True)
class Config:
    """A model's config, or a whole run's with the model's under `model`."""

    path: Path
    tree: dict[str, Any]

    @staticmethod
    def find(folder: Path) -> "Config | None":
        path = next((folder / name for name in CONFIG_NAMES if (folder / name).is_file()), None)
        if path is None:
            return None
        try:
            tree = (json.loads if path.suffix == ".json" else yaml.safe_load)(path.read_bytes())
        except (ValueError, yaml.YAMLError, RecursionError) as error:
            raise Error(f"Cannot read {path}: {first_line(error)}") from error
        if not isinstance(tree, dict):
            raise Error(f"{path} is not a model's config: it holds no settings by name.")
        return Config(path, tree)

    def get(self, *names: str) -> Any:
        """The first of the dotted `names` that is set, with hydra's `${a.b}` references followed."""
        for name in (prefix + name for name in names for prefix in ("model.", "")):
            value = self._at(name)
            for _ in range(_MAX_REFERENCES):
                if isinstance(value, str) and (reference := re.fullmatch(r"\$\{([\w.]+)\}", value)):
                    value = self._at(reference[1], default=value)
            if value is not None:
                return value
        return None

    def count(self, *names: str) -> int | None:
        value = self.get(*names)
        if value is not None and (type(value) is not int or value < 1):
            raise Error(f"{self.path}: {names[0]} must be a positive whole number; got {value!r:.80}.")
        return value

    def _at(self, name: str, default: Any = None) -> Any:
        node: Any = self.tree
        for key in name.split("."):
            if not isinstance(node, dict) or key not in node:
                return default
            node = node[key]
        return node

    @property
    def frameskip(self) -> int | None:
        return self.count("data.dataset.frameskip", "frameskip", "wmrt.spec.frameskip")

    @property
    def head_counts(self) -> HeadCounts:
        return HeadCounts(
            encoder=self.count(*_vit("num_attention_heads")) or self._get_vit_size()[1],
            predictor=self.count("predictor.heads"),
        )

    def _get_vit_size(self) -> tuple[int | None, int | None]:
        """Return the width and the head count of the named encoder size, if the config names one."""
        size = self.get("encoder.size", "encoder_scale")
        return choose(f"encoder size in {self.path}:", str(size), _VIT_SIZES) if size else (None, None)

    def check(self, arch: Architecture) -> None:
        """Refuse a config that belongs to other weights, or that describes another function than LeWM's."""
        sized = self.count(*_vit("num_attention_heads")) is None
        width = self.count(*_vit("hidden_size")) or (self._get_vit_size()[0] if sized else None)
        sizes = {
            "the encoder's width": (width, arch.encoder_width),
            "predictor.dim_head": (self.count("predictor.dim_head"), arch.head_dim),
            "predictor.num_frames": (self.count("predictor.num_frames"), arch.window),
            "the image size": (self.count("img_size", *_vit("image_size")), arch.image_size),
        }
        for name, (stated, actual) in sizes.items():
            if stated not in (None, actual):
                raise Error(f"{self.path} gives {name} as {stated}, and the weights beside it have {actual}.")
        fixed: dict[tuple[str, ...], tuple[str, ...]] = {
            _vit("hidden_act"): ("gelu",),
            _vit("layer_norm_eps"): (str(ENCODER_EPS),),
        }
        for head in ("projector", "pred_proj"):
            fixed[(f"{head}.act_fn._target_",)] = ("GELU",)
            fixed[(f"{head}.act_fn.approximate",)] = ("none",)
            fixed[(f"{head}.norm_fn._target_",)] = ("BatchNorm1d", "SyncBatchNorm", "LayerNorm", "Identity")
            fixed[(f"{head}.norm_fn.eps",)] = ("1e-05", "1e-5")
        for names, allowed in fixed.items():
            value = self.get(*names)
            if value is not None and not f".{value}".endswith(tuple(f".{each}" for each in allowed)):
                raise Error(f"{self.path} sets {names[0]} to {value!r:.80}; wmrt runs only {allowed[0]}.")


def _vit(setting: str) -> tuple[str, ...]:
    """Where a ViT setting stands: among `vit_hf`'s arguments, or in a `ViTConfig`."""
    return f"encoder.{setting}", f"encoder.config.{setting}"
