"""The models, datasets and images of sweep.py.

`published` is the published size; `wide` has a window of 5, 64 px frames and 7 action dimensions.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np

import wmrt

WIDE = {
    **{
        "image_size": 64,
        "patch_size": 8,
        "encoder_width": 96,
        "encoder_depth": 3,
        "encoder_mlp": 384,
        "window": 5,
    },
    **{"latent_dim": 80, "width": 96, "depth": 3, "heads": 6, "head_dim": 24, "mlp": 320},
    **{"projector_hidden": 512, "action_hidden": 160},
}
SIZES = {"published": (224, 2), "wide": (64, 7)}  # of a frame and an action


def make_inputs(folder: Path) -> None:
    from PIL import Image

    from wmrt.cli.plan import SHIPPED
    from wmrt.data import open_dataset
    from wmrt.data.collect import cached_dataset
    from wmrt.evaluate.success import evaluate_success
    from wmrt.export import bundle_of
    from wmrt.interop.writing import write_swm
    from wmrt.model.checkpoint import Checkpoint
    from wmrt.model.lewm import LeWM
    from wmrt.model.randomise import randomise
    from wmrt.spec import ActionSpace, Architecture, Spec
    from wmrt.train.presets import preset_recipe

    folder.mkdir()
    os.chdir(folder)
    small = preset_recipe("lewm", "small", "tworoom").model
    for name, arch, dim in (
        ("published", Architecture(), 2),
        ("wide", Architecture(**WIDE), 7),
        ("small", small, 2),
    ):
        spec = Spec(
            architecture=arch,
            actions=ActionSpace(mean=[0] * dim, std=[1] * dim, low=[-3] * dim, high=[3] * dim),
        )
        checkpoint = Checkpoint(spec, randomise(LeWM(arch, spec.block_dim)).eval())
        checkpoint.save(f"{name}.pt")
        bundle_of(checkpoint).save(f"{name}.wmrt")
        write_swm(checkpoint, f"{name}-swm")
    shutil.copy(SHIPPED, "shipped.wmrt")
    shutil.copy(cached_dataset("tworoom"), "usual.h5")
    with (
        open_dataset("usual.h5") as data,
        wmrt.Writer("tenfold.h5", task=data.task, render=data.render) as writer,
    ):
        columns = {name: data.column(name) for name in ("action", "proprio")}
        columns["pixels"] = data.frames(np.arange(data.rows))
        for start, length in 10 * list(zip(data.offsets, data.lengths, strict=True)):
            writer.add({name: each[start : start + length] for name, each in columns.items()})
    for line in (
        "collect arm --episodes 30 --size 128 --format lerobot -o recordings",
        "fit --data recordings --steps 30 --out arm",
    ):
        subprocess.run([sys.executable, "-m", "wmrt", *line.split()], check=True, capture_output=True)
    evaluate_success(wmrt.Planner.load(SHIPPED), "usual.h5", out="run")
    for name, size in (("224.png", (224, 224)), ("4k.jpg", (3840, 2160))):
        Image.fromarray(frames(16)).resize(size).save(name)


def frames(size: int, *count: int) -> np.ndarray:
    return np.random.default_rng(0).integers(0, 256, (*count, size, size, 3), np.uint8)
