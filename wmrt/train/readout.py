"""Fitting a readout on a frozen world model: from a latent to a state in the data's units."""

import logging
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from wmrt.data import Dataset, Source, open_dataset
from wmrt.data.inputs import normalised, vector_of
from wmrt.errors import Error
from wmrt.files import PathLike
from wmrt.model.checkpoint import Checkpoint
from wmrt.model.heads.module import Readout
from wmrt.model.regression import Regression
from wmrt.runtime.goals import READOUT
from wmrt.spec import ReadoutSpec
from wmrt.tasks import get_task
from wmrt.train import data as training_data
from wmrt.train.heads import Frozen, train_head
from wmrt.train.loop import Result
from wmrt.train.objective import seed_for, seeded

CHECKED = 4096  # frames on which its error is measured

log = logging.getLogger(__name__)


def column_for(checkpoint: Checkpoint, dataset: Dataset, named: str | None) -> str | None:
    """The column named, or else the one that the model was grounded in, or its task's, or a sensor."""
    grounded = (checkpoint.training or {}).get("recipe", {}).get("psg", {}).get("column")
    sensor = next((each.name for each in checkpoint.spec.vectors), None)
    return training_data.state_column(dataset, named or grounded, checkpoint.spec.task) or sensor


def add_readout(frozen: Frozen, column: str) -> float:
    dataset, spec = frozen.dataset, frozen.checkpoint.spec
    vector = vector_of(dataset, column, frozen.episodes)
    states = torch.from_numpy(normalised(dataset, vector))
    known, rng = states.isfinite().all(1).numpy(), np.random.default_rng(seed_for(frozen.seed, "states"))
    latents, targets = frozen.latents[known[frozen.rows]], states[frozen.rows[known[frozen.rows]]]
    spellings = get_task(spec.task).physical_target if spec.task else ()
    aliases = tuple(each for each in spellings if column in spellings and each != column)
    low, high = (tuple(bound.tolist()) for bound in targets.aminmax(dim=0))
    described = ReadoutSpec(**vector.model_dump(), low=low, high=high, aliases=aliases, error=vector.std)
    with seeded(frozen.seed, "readout"):
        head = Readout(described, spec.architecture.latent_dim)

    def loss(count: int) -> torch.Tensor:
        drawn = torch.from_numpy(rng.integers(len(latents), size=count))
        return (head(latents[drawn]) - targets[drawn]).square().mean()

    last = frozen.fit(head, loss)
    rows = dataset.pictured(0, np.flatnonzero(frozen.held_out))
    rows = rows if known[rows].any() else frozen.rows
    rows = np.sort(rng.permutation(rows[known[rows]])[:CHECKED])
    error = (head(torch.from_numpy(frozen.encoding.latents(rows))) - states[rows]).square().mean(
        0
    ).sqrt().numpy() * vector.std
    said = (
        ", ".join(f"{x:.2g}" for x in error) if len(error) < 8 else f"{error.min():.2g} to {error.max():.2g}"
    )
    log.info("The readout of %r is typically off by %s.", column, said)
    frozen.add("readout", described.model_copy(update={"error": tuple(error.tolist())}), head)
    some = torch.from_numpy(rng.permutation(len(latents))[:CHECKED])
    place = Regression.fit(targets[some].numpy(), latents[some].numpy())
    frozen.checkpoint = replace(
        frozen.checkpoint, arrays={**frozen.checkpoint.arrays, **place.arrays(READOUT)}
    )
    return last


def fit_readout(
    checkpoint: Checkpoint, data: Source, *, state_column: str | None = None, **options: Any
) -> tuple[Checkpoint, float]:
    """`checkpoint` with a new readout, and its last training loss. `options` are those of `Frozen`."""
    dataset = open_dataset(data)
    if not (column := column_for(checkpoint, dataset, state_column)):
        raise Error(f"Name the state with --state-column. {dataset.path} has: {', '.join(dataset.columns)}.")
    loss = add_readout(frozen := Frozen(checkpoint, dataset, 1, **options), column)
    return frozen.checkpoint, loss


def train_readout(source: PathLike, **options: Any) -> Result:
    """`wmrt train readout`, with its options as keywords."""
    return train_head(fit_readout, source, **options)
