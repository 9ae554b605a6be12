"""The peer in benchmarks and the oracle in tests: stable-worldmodel's (SWM's) own LeWM and solvers.

Only torch, transformers, einops, gymnasium and loguru are needed beside SWM's files.
"""

import io
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from importlib import import_module
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from wmrt.spec import PIXEL_MEAN, PIXEL_STD, Architecture

_SWM = "stable_worldmodel"
_SOLVERS = {name.lower(): (f"solver.{name.lower()}", f"{name}Solver") for name in ("CEM", "ICEM", "MPPI")}
_bare: dict[str, ModuleType] = {}


def _swm_modules() -> dict[str, ModuleType]:
    """Take every module of SWM out of `sys.modules`."""
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == _SWM}


def swm_module(name: str) -> ModuleType:
    """A module of SWM, such as "solver.cem", without the package `__init__`s that import all of SWM.

    The modules live apart from `sys.modules`, so an ordinary import of SWM is unaffected, before or after.
    """
    ordinary = _swm_modules()
    sys.modules.update(_bare)
    try:
        for package in (_SWM, f"{_SWM}.wm", f"{_SWM}.solver"):
            if package not in sys.modules:
                found = PathFinder.find_spec(package, None if package == _SWM else sys.modules[_SWM].__path__)
                if found is None:
                    raise ModuleNotFoundError(f"No module named {package!r}", name=package)
                sys.modules[package] = module_from_spec(found)
        return import_module(f"{_SWM}.{name.removeprefix(f'{_SWM}.')}")
    finally:
        _bare.update(_swm_modules())
        sys.modules.update(ordinary)


def swm_lewm(arch: Architecture, block_dim: int) -> Any:
    """SWM's LeWM around a transformers ViT, freshly initialised and in evaluation mode."""
    from transformers import ViTConfig, ViTModel

    parts = swm_module("wm.lewm.module")
    norm = {"batch": nn.BatchNorm1d, "layer": nn.LayerNorm, "none": None}[arch.projector_norm]
    vit = ViTConfig(
        hidden_size=arch.encoder_width,
        num_hidden_layers=arch.encoder_depth,
        num_attention_heads=arch.encoder_heads,
        intermediate_size=arch.encoder_mlp,
        image_size=arch.image_size,
        patch_size=arch.patch_size,
    )
    scale, rest = divmod(arch.action_hidden, arch.latent_dim)
    if rest:
        raise ValueError("SWM needs action_hidden to be a multiple of latent_dim.")
    model = swm_module("wm.lewm.lewm").LeWM(
        encoder=ViTModel(vit, add_pooling_layer=False),
        predictor=parts.Predictor(
            num_frames=arch.window,
            input_dim=arch.latent_dim,
            hidden_dim=arch.width,
            output_dim=arch.latent_dim,
            depth=arch.depth,
            heads=arch.heads,
            dim_head=arch.head_dim,
            mlp_dim=arch.mlp,
            dropout=arch.dropout,
        ),
        action_encoder=parts.Embedder(block_dim, arch.action_channels, arch.latent_dim, scale),
        projector=parts.MLP(arch.encoder_width, arch.projector_hidden, arch.latent_dim, norm),
        pred_proj=parts.MLP(arch.latent_dim, arch.projector_hidden, arch.latent_dim, norm),
    )
    return model.eval()


def swm_pixels(frames: np.ndarray) -> Tensor:
    """uint8 (..., H, W, 3) to the normalised (..., 3, H, W) that SWM's policy hands to its solver."""
    return ((torch.tensor(frames) / 255 - torch.tensor(PIXEL_MEAN)) / torch.tensor(PIXEL_STD)).movedim(-1, -3)


@torch.inference_mode()
def swm_costs(model: Any, frames: np.ndarray, goal: np.ndarray, blocks: np.ndarray) -> np.ndarray:
    """SWM's `get_cost`, (S,), for frames (T, H, W, 3) and z-scored blocks (S, T - 1 + horizon, D)."""
    candidates = torch.tensor(blocks, dtype=torch.float32)[None]
    info = {"pixels": swm_pixels(frames), "goal": swm_pixels(goal[None]), "action": candidates[0, 0]}
    info = {key: value.expand(1, len(blocks), *value.shape) for key, value in info.items()}
    return model.get_cost(info, candidates)[0].numpy()


def swm_planner(
    model: Any,
    solver_name: str = "cem",
    samples: int = 300,
    iterations: int = 30,
    elites: int = 30,
    horizon: int = 5,
    device: str | torch.device = "cpu",
    frameskip: int = 5,
) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
    """A whole plan by SWM: uint8 ([N,] H, W, 3) frame and goal to ([N,] horizon * frameskip, A) z-scores.

    Environments are solved one at a time, as in SWM's own settings: its `get_cost` serves no more.
    """
    from gymnasium.spaces import Box

    module, kind = _SOLVERS[solver_name.removeprefix("swm-")]
    model = model.to(device).eval().requires_grad_(False)
    action_dim = model.action_encoder.input_dim // frameskip
    solver = getattr(swm_module(module), kind)(
        model, num_samples=samples, n_steps=iterations, topk=elites, device=device
    )
    config = SimpleNamespace(horizon=horizon, action_block=frameskip)
    solver.configure(action_space=Box(-1, 1, (1, action_dim)), n_envs=1, config=config)

    def plan(obs: np.ndarray, goal: np.ndarray) -> np.ndarray:
        pixels, goals = (swm_pixels(x.reshape(-1, 1, *x.shape[-3:])) for x in (obs, goal))
        info = {"pixels": pixels, "goal": goals, "action": torch.zeros(len(pixels), 1, action_dim)}
        with redirect_stdout(io.StringIO()):
            actions = solver.solve(info)["actions"]
        return actions.reshape(*obs.shape[:-3], -1, action_dim).numpy()

    return plan
