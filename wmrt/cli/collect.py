"""`wmrt collect`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from wmrt.cli.options import Json, Seed
from wmrt.cli.output import emit, progress


def collect(
    task: Annotated[
        str, Argument(description="tworoom, pusht, reacher, cube, arm, or a task that a package adds.")
    ],
    out: Annotated[Path, Option("--out", "-o", description="The file, or the folder, to write.")],
    episodes: Annotated[int, Option(description="Episodes to record.")] = 100,
    size: Annotated[int, Option(description="Side of the stored frames, in pixels.")] = 224,
    pixels: Annotated[bool, Option(description="Store frames. States and actions are always stored.")] = True,
    render: Annotated[
        str,
        Option(description="standard, or for Reacher and Cube fast: plainer pictures, for work on a CPU."),
    ] = "standard",
    policy: Annotated[
        str | None, Option(description="For PushT: push, the default, or weak, which is stable-worldmodel's.")
    ] = None,
    stride: Annotated[
        int,
        Option(description="Draw every Nth step alone. At 5, the usual frameskip, none is drawn in vain."),
    ] = 1,
    format: Annotated[
        str, Option(description="hdf5, or for the arm lerobot: a LeRobot v3.0 dataset.")
    ] = "hdf5",
    seed: Seed = 0,
    workers: Annotated[int | None, Option(description="Processes. Default: one a core.")] = None,
    overwrite: Annotated[bool, Option("--overwrite", description="Replace the file if it exists.")] = False,
    as_json: Json = False,
) -> None:
    """Record episodes of a simulated task with its data policy."""
    from wmrt.data import collect as library
    from wmrt.data import open_dataset

    with progress("Collecting") as advance:
        path = library.collect(
            task,
            episodes,
            out,
            size=size,
            pixels=pixels,
            render=render,
            policy=policy,
            stride=stride,
            format=format,
            seed=seed,
            workers=workers,
            overwrite=overwrite,
            progress=advance,
        )
    with open_dataset(path) as data:
        result = {
            "path": path,
            "task": data.task or task,
            "render": data.render,
            "episodes": episodes,
            "rows": data.rows,
        }
    emit(
        result,
        as_json,
        f"Wrote {episodes:,} episodes ({result['rows']:,} rows) of {result['task']} to {path}",
    )
