"""`wmrt bench`."""

import logging
from pathlib import Path
from typing import Annotated

from typer import Option

from wmrt.cli.evaluate import show
from wmrt.cli.options import Json, Sizes, Threads, numbers
from wmrt.cli.output import progress

log = logging.getLogger(__name__)


def _names(text: str | None) -> list[str]:
    return (text or "").replace(",", " ").split()


def bench(
    sizes: Sizes,
    engine: Annotated[
        Path | None,
        Option(description="A .wmrt or .trt file. Default: the published size, with random weights."),
    ] = None,
    backend: Annotated[str | None, Option(description="Backends, with commas between. Default: all.")] = None,
    precision: Annotated[str | None, Option(description="Precisions, likewise. Default: all.")] = None,
    solver: Annotated[
        str | None, Option(description="Solvers, likewise. Default: the bundle's, cem and icem.")
    ] = None,
    envs: Annotated[str, Option(description="Numbers of environments a call, likewise.")] = "1,16,128",
    threads: Threads = None,
    seconds: Annotated[float, Option(description="How long to time each case.")] = 3,
    limit: Annotated[
        float, Option(description="Skip a case if one call would take more seconds than this.")
    ] = 10,
    out: Annotated[Path, Option("--out", "-o", description="A folder for the JSON and the plot.")] = Path(
        "latency"
    ),
    overwrite: Annotated[
        bool, Option("--overwrite", description="Replace other results in that folder.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Time whole plans on each backend, precision and solver."""
    from wmrt.evaluate.report import PAGE
    from wmrt.runtime.bundle import Bundle
    from wmrt.tools.bench import Sweep, latency

    counts = numbers("--envs", envs, int) or []
    bundle = Bundle.load(engine) if engine else None
    names: list[str | None] = [*_names(solver)] or [None, "cem", "icem"]
    solvers = (sizes.make(name, bundle.solver if bundle else None) for name in names)
    sweep = Sweep(
        list(dict.fromkeys(solvers)), _names(backend), _names(precision), counts, seconds, limit, threads
    )
    if bundle is None:
        from wmrt.export import bundle_of
        from wmrt.model.randomise import random_checkpoint

        log.info("With no --engine, this times the published architecture with random weights.")
        bundle = bundle_of(random_checkpoint())
    with progress("Timing") as advance:
        report = latency(bundle, sweep, out, overwrite=overwrite, progress=advance)
    show(report, as_json, f"\nPlot: {out / PAGE}")
