"""What a recipe asks of the machine: memory, and on a CPU time."""

import os
import time
from collections.abc import Generator
from contextlib import contextmanager

import torch

from wmrt.errors import Error
from wmrt.train.objective import Objective
from wmrt.train.parallel import processes
from wmrt.train.presets import preset_recipe
from wmrt.train.recipe import Recipe
from wmrt.train.term import Sizes

BYTES_A_WEIGHT = 20  # the weight, its gradient, Adam's two moments, and the copy that is validated


def capacity(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else 16 << 30


def _encoder_tokens(recipe: Recipe, sizes: Sizes) -> int:
    """Tokens a step, counted once for each encoder block that they pass."""
    arch = recipe.model
    passes = 2 if recipe.svic.weight else 1
    blocks = arch.encoder_depth * passes + (recipe.tdv.depth if recipe.tdv.weight else 0)
    return (
        sizes.cameras * blocks * (recipe.batch_size // processes()) * (arch.window + 1) * (arch.patches + 1)
    )


def activation_bytes(recipe: Recipe, sizes: Sizes, bf16: bool) -> int:
    """An estimate of what the encoders keep for the backward pass."""
    width = 10 * recipe.model.encoder_width + 2 * recipe.model.encoder_mlp
    return _encoder_tokens(recipe, sizes) * width * (2 if bf16 else 4)


def cpu_seconds_a_step(recipe: Recipe, sizes: Sizes) -> float:
    """An estimate, from the encoders' arithmetic and the rate of a matrix product here."""
    width, square, times = recipe.model.encoder_width, torch.ones(512, 512), []
    for _ in range(3):
        began = time.perf_counter()
        square @ square
        times.append(time.perf_counter() - began)
    products = width * (4 * width + 2 * recipe.model.encoder_mlp + 2 * recipe.model.patches)
    return 6 * _encoder_tokens(recipe, sizes) * products / (2 * 512**3 / min(times))


def _too_large(recipe: Recipe, device: torch.device) -> Error:
    """Names the size that the user has raised most above the preset's."""
    ours, usual = recipe.settings(), preset_recipe(recipe.method, recipe.preset, recipe.task).settings()
    other = ("seed", "steps", "data.", "refit.", "run.", "augment.")
    keys = [key for key, each in usual.items() if type(each) is int and each and not key.startswith(other)]
    key = max(keys, key=lambda each: (ours[each] / usual[each], each == "batch_size"))
    where = "The GPU" if device.type == "cuda" else "This machine"
    return Error(
        f"{where} has too little memory for {key} = {ours[key]}. Lower it, or set run.recompute=true."
    )


@contextmanager
def within_memory(recipe: Recipe, sizes: Sizes, device: torch.device) -> Generator[None]:
    """Refuse a run that cannot fit before the system kills it, and explain a failed allocation."""
    with torch.device("meta"):
        weights = sum(each.numel() for each in Objective(recipe, sizes).parameters())
    arch = recipe.model
    frames = recipe.batch_size // processes() * (arch.window + 1) * sizes.cameras * 3 * arch.image_size**2
    one_block = activation_bytes(recipe, sizes, device.type == "cuda") // (
        2 * arch.encoder_depth + recipe.tdv.depth
    )
    if weights * BYTES_A_WEIGHT + 5 * frames + one_block > capacity(device):
        raise _too_large(recipe, device)
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or "allocate memory" in str(error):
            raise _too_large(recipe, device) from error
        raise
