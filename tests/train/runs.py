"""Tiny recipes, and ways to run them."""

import json
import os
import sys

import torch

from tests.models import TINY
from wmrt.model.checkpoint import Checkpoint
from wmrt.train import train
from wmrt.train.presets import preset_recipe
from wmrt.train.recipe import flatten

SETTINGS = flatten(
    {
        "model": TINY | {"dropout": 0.1},
        "batch_size": 8,
        "steps": 6,
        "sigreg.weight": 0.09,
        "psg.column": "state",
        "run": {"log_every": 2, "save_every": 4, "calibration_batches": 2, "validation_batches": 1},
    }
)
ONE_THREAD = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}


def tiny_recipe(method="phylatent", settings=None):
    return preset_recipe(method, "small").changed(SETTINGS | flatten(settings or {}))


def tiny_train(method, data, out, settings=None, **options):
    settings = SETTINGS | flatten(settings or {})
    return train(method, data=data, out=out, preset="small", settings=settings, **{"device": "cpu"} | options)


def arguments(method, data, out, settings=None):
    """`tiny_train` as the arguments of `python`."""
    changes = [
        f"--set={key}={json.dumps(value)}" for key, value in (SETTINGS | flatten(settings or {})).items()
    ]
    return ["-m", "wmrt", "train", method, f"--data={data}", f"--out={out}", "--preset=small", *changes]


def torchrun(*command):
    """Two processes that meet on the loopback interface."""
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        *rendezvous,
        *map(str, command),
    ]


def weights(folder):
    return Checkpoint.load(folder / "ckpt.pt").model.state_dict()


def assert_same_weights(first, second):
    torch.testing.assert_close(weights(first), weights(second), rtol=0, atol=0)
