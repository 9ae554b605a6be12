"""Write a small file of each stored format: `python -m tests.formats.make tests/formats/NAME`.

Run it when a format changes. Earlier folders are never rewritten, since every later wmrt must open them.
"""

import json
import os
import shutil
import sys
import zipfile
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from tests.commands import wmrt
from tests.models import TINY, plain_costs, tiny_checkpoint
from wmrt import Planner
from wmrt.data import open_dataset
from wmrt.export import export
from wmrt.model.checkpoint import Checkpoint
from wmrt.runtime.bundle import Verdict, store_verdict

SIZES = dict.fromkeys(TINY, 8) | {
    "image_size": 8,
    "patch_size": 4,
    "head_dim": 4,
    "encoder_depth": 1,
    "depth": 1,
    "heads": 2,
    "encoder_heads": 2,
}
SETTINGS = {f"model.{name}": size for name, size in SIZES.items()} | {
    "data.frameskip": 1,
    "sigreg.weight": 0.3,
    "batch_size": 32,
}
COST = "Goal('mean') + 0.5 * Smooth() + 0.01 * KeepOut('proprio', (0, None), (150, None))"
VERDICT = Verdict(passed=False, failed_checks=("It predicts",))
KEPT = {
    "data.h5": "data.h5",
    "run/ckpt.pt": "run/ckpt.pt",
    "run/train-log/recipe.toml": "recipe.toml",
    "ckpt.pt": "ckpt.pt",
    **{name: name for name in ("model.wmrt", "model.trt", "sensed/ckpt.pt", "sensed.wmrt")},
    **{name: name for name in ("swm/weights.pt", "swm/config.json")},
    **{f"eval/{name}": f"eval/{name}" for name in ("results.json", "episodes.csv", "scenarios.json")},
}


def shrink(path):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_LZMA) as archive:
        for name, contents in members.items():
            archive.writestr(name, contents)


def sensed_costs(path, frames, actions):
    obs = {"pixels": frames[0], "proprio": [60, 70]}
    return Planner.load(path, backend="cpu").costs(obs, frames[1], actions)


def far_costs(path):
    actions = np.random.default_rng(0).uniform(-1, 1, (3, 10, 2))
    return Planner.load(path, backend="cpu").costs(
        *np.full((2, 8, 8, 3), [[[[40]]], [[[200]]]], np.uint8), actions
    )


def with_value(folder):
    """A model whose value head finds every goal far."""
    folder.mkdir()
    tiny_checkpoint(value=9, **SIZES).save(folder / "ckpt.pt")
    export(folder / "ckpt.pt", folder / "model.wmrt")
    (folder / "costs.json").write_text(json.dumps(far_costs(folder / "model.wmrt").tolist()) + "\n")


def main(folder):
    folder.mkdir()
    with_value(folder / "far")
    with TemporaryDirectory(prefix="wmrt") as scratch:
        os.chdir(scratch)
        wmrt("collect", "tworoom", "--episodes=6", "--size=8", "-o", "data.h5")
        changes = [f"--set={key}={value}" for key, value in SETTINGS.items()]
        wmrt("train", "lewm", "--data=data.h5", "--preset=small", "--steps=200", "--out=run", *changes)
        wmrt("train", "proposal", "run/ckpt.pt", "--steps=20", "--hidden=4")
        wmrt("export", "ckpt.pt", "--history=1")
        shrink("model.trt")
        inputs = ["--input=pixels", "--input=proprio"]
        wmrt(
            "train", "lewm", "--data=data.h5", "--preset=small", "--steps=200", "--out=two", *changes, *inputs
        )
        wmrt("train", "readout", "two/ckpt.pt", "--steps=20", "--out=sensed")
        wmrt("export", "sensed/ckpt.pt", "-o", "sensed.wmrt", "--replan-every=2", f"--cost={COST}")
        store_verdict("sensed.wmrt", VERDICT)
        wmrt("export", "ckpt.pt", "--to=swm", "-o", "swm")
        wmrt("eval", "success", "--data=data.h5", "--scenarios=6", "--out=eval")
        for source, name in KEPT.items():
            (folder / name).parent.mkdir(exist_ok=True)
            shutil.copy(source, folder / name)
    with open_dataset(folder / "data.h5") as data:
        frames, rows = data.frames(np.array([0, 25])), int(data.rows)
    actions = np.random.default_rng(0).uniform(-1, 1, (3, 5, 2)).round(2)
    costs = plain_costs(Checkpoint.load(folder / "ckpt.pt"), frames[:1], frames[1], actions)
    expected = {"rows": rows, "frames": frames.tolist(), "actions": actions.tolist(), "costs": costs.tolist()}
    expected["sensed_costs"] = sensed_costs(folder / "sensed.wmrt", frames, actions).tolist()
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
