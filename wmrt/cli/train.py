"""`wmrt train`."""

import os
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Context, Option

from wmrt.cli.command import Commands
from wmrt.cli.options import ActionTypes, EncoderHeads, Json, PredictorHeads, Seed, Threads
from wmrt.cli.output import emit, progress

if TYPE_CHECKING:
    from wmrt.train import Result

Data = Annotated[
    list[str] | None, Option(metavar="PATH", description="A dataset or Hugging Face id. May be repeated.")
]
TaskName = Annotated[
    str | None, Option(description="tworoom, pusht, reacher, cube or arm. Default: the dataset's, if any.")
]
Out = Annotated[Path, Option(metavar="DIR", description="The folder for ckpt.pt.")]
Device = Annotated[str | None, Option(description="cpu or cuda. Default: a GPU if there is one.")]
StateColumn = Annotated[
    str | None,
    Option(description="The column that latents are grounded in or read out as. Default: the task's."),
]

Inputs = Annotated[
    list[str] | None,
    Option(
        "--input",
        metavar="NAME",
        description="A camera or sensor column. May be repeated. Default: by the data.",
    ),
]
Assignments = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", description="One change, such as psg.weight=0. May be repeated."),
]
Init = Annotated[str | None, Option(metavar="CKPT", description="Fine-tune this model, wmrt's or imported.")]

train = Commands(
    name="train",
    description="Train a world model, or a planning head for one.",
    no_args_is_help=True,
    rich_markup_mode=None,
)


def _run(job: Callable[..., "Result"], threads: int | None, as_json: bool, **options: object) -> None:
    import torch

    if threads:
        torch.set_num_threads(threads)
    first = os.environ.get("RANK", "0") == "0"  # under torchrun, one process speaks
    with progress("Training") if first else nullcontext() as report:
        result = job(progress=report, **options)
    if first:
        losses = [
            f"{key.split('/')[0]} loss {x:.4g}" for key, x in result.metrics.items() if key.endswith("/loss")
        ]
        summary = ", ".join([f"{result.steps:,} steps", *losses])
        emit(asdict(result), as_json, f"Wrote {result.checkpoint} in {result.seconds:.0f} s ({summary}).")


@train.command("lewm", help="LeWM: next-latent prediction with SIGReg.")
@train.command("tdv", help="TDV-LeWM: LeWM with a motion encoder on frame differences.")
@train.command("phylatent", help="PhyLatent: LeWM grounded in physical state, with four more terms.")
def world_model(
    context: Context,
    data: Data = None,
    task: TaskName = None,
    preset: Annotated[
        str | None,
        Option(
            description="small, compact or paper. Default: paper with --data, else small on collected data."
        ),
    ] = None,
    config: Annotated[Path | None, Option(metavar="FILE.toml", description="Changes to the preset.")] = None,
    assignments: Assignments = None,
    steps: Annotated[int | None, Option(ge=1, description="Optimiser steps. Default: the preset's.")] = None,
    seed: Annotated[int | None, Option(ge=0, description="Random seed. Default: 0.")] = None,
    inputs: Inputs = None,
    state_column: StateColumn = None,
    action_types: ActionTypes = None,
    init: Init = None,
    out: Out = Path(),
    resume: Annotated[bool, Option("--resume", description="Continue the run in --out.")] = False,
    device: Device = None,
    threads: Threads = None,
    as_json: Json = False,
) -> None:
    from wmrt.train import train as job
    from wmrt.train.recipe import parse_settings

    _run(
        job,
        threads,
        as_json,
        method=context.info_name,
        data=data,
        task=task,
        preset=preset,
        config=config,
        settings=parse_settings(assignments or []),
        steps=steps,
        seed=seed,
        inputs=inputs,
        state_column=state_column,
        action_types=action_types,
        init=init,
        out=out,
        resume=resume,
        device=device,
    )


@dataclass
class Head:
    source: Annotated[str, Argument(metavar="CKPT", description="Any model that `wmrt export` takes.")]
    data: Data = None
    episodes: Annotated[
        int | None,
        Option(
            ge=2, description="Episodes to collect for an imported model with no --data. Default: the task's."
        ),
    ] = None
    task: TaskName = None
    encoder_heads: EncoderHeads = None
    predictor_heads: PredictorHeads = None
    state_column: StateColumn = None
    out: Out = Path()
    steps: Annotated[int | None, Option(ge=1, description="Optimiser steps. Default: 2,000.")] = None
    frames: Annotated[
        int | None, Option(ge=1, description="Frames to encode, at most. Default: 200,000.")
    ] = None
    seed: Seed = 0
    device: Device = None
    threads: Threads = None
    as_json: Json = False

    def run(self, job: Callable[..., "Result"], **more: Any) -> None:
        given = {name: value for name, value in asdict(self).items() if value is not None}
        _run(job, given.pop("threads", None), **given, **more)


@train.command()
def proposal(
    head: Head,
    horizon: Annotated[int, Option(ge=1, le=128, description="The longest plan, in action blocks.")] = 5,
    hidden: Annotated[
        int | None, Option(ge=1, le=8192, description="The head's width. Default: by the model.")
    ] = None,
) -> None:
    """A goal-conditioned action head on a frozen model. Planning then needs far fewer rollouts.

    A model with no readout gets one too, if its state is known.
    """
    from wmrt.train import train_proposal

    head.run(train_proposal, horizon=horizon, hidden=hidden)


@train.command()
def value(head: Head) -> None:
    """For far goals: a head that estimates the steps to a goal. The other heads are fitted too."""
    from wmrt.train import train_value

    head.run(train_value)


@train.command()
def readout(head: Head) -> None:
    """A head that reads a state out of a frozen model's latents, for keep-out boxes and targets."""
    from wmrt.train import train_readout

    head.run(train_readout)
