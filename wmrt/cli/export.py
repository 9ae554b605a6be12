"""`wmrt export`."""

import logging
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from wmrt.cli.options import ActionTypes, Control, EncoderHeads, Json, PredictorHeads, numbers
from wmrt.cli.output import emit
from wmrt.errors import Error, choose
from wmrt.files import expand

log = logging.getLogger(__name__)


def export(
    checkpoint: Annotated[
        str,
        Argument(description="A ckpt.pt, or an SWM or le-wm model: a file, a folder or a Hugging Face id."),
    ],
    control: Control,
    out: Annotated[
        Path | None,
        Option(
            "--out",
            "-o",
            description="A .wmrt or .trt file. Default: model.wmrt, and model.trt with TensorRT.",
        ),
    ] = None,
    task: Annotated[str | None, Option(description="The model's task, where it does not record one.")] = None,
    data: Annotated[
        list[str] | None,
        Option(description="The training set: for an imported model's action statistics and prior."),
    ] = None,
    encoder_heads: EncoderHeads = None,
    predictor_heads: PredictorHeads = None,
    precision: Annotated[
        str | None, Option(description="fp32, fp16 or int8. Default: fp32 on a CPU and fp16 on a GPU.")
    ] = None,
    action_low: Annotated[
        str | None, Option(metavar="X,Y", description="The least action: one value, or one a dimension.")
    ] = None,
    action_high: Annotated[
        str | None, Option(metavar="X,Y", description="The greatest action, likewise.")
    ] = None,
    action_change: Annotated[
        str | None,
        Option(metavar="X,Y", description="The largest change in a step, if under the recordings'."),
    ] = None,
    action_types: ActionTypes = None,
    force: Annotated[
        bool, Option("--force", description="Export a model whose latent has collapsed.")
    ] = False,
    to: Annotated[
        str, Option(description="wmrt, or swm for a folder that stable-worldmodel loads.")
    ] = "wmrt",
    json: Json = False,
) -> None:
    """Turn a checkpoint into a bundle to plan with. It stores --history, --replan-every and --cost."""
    if choose("format", to, {"wmrt": False, "swm": True}):
        from wmrt.export import load_healthy
        from wmrt.interop.config import HeadCounts
        from wmrt.interop.writing import write_swm

        bundle_options = precision, action_low, action_high, action_change, action_types
        if out is None or any(bundle_options) or control != Control():
            raise Error("--to swm takes a folder, -o DIR, and no precision, limits or control settings.")
        head_counts = HeadCounts(encoder_heads, predictor_heads)
        output_directory = write_swm(load_healthy(checkpoint, task, data, force, head_counts), out)
        emit({"files": [output_directory]}, json, f"Wrote {output_directory}")
        return

    from wmrt.export import export as export_bundle
    from wmrt.runtime.backends.engines import installed

    paths = [expand(out or "model.wmrt")]
    int8 = (precision or "").strip().lower() == "int8"
    if out is None and installed() and (not int8 or Path("model.trt").exists()):
        log.info("Building TensorRT engines too. With -o NAME.wmrt, export skips them.")
        paths.append(Path("model.trt"))
    low, high = numbers("--action-low", action_low, float), numbers("--action-high", action_high, float)
    bundle, parity, files = export_bundle(
        checkpoint,
        *paths,
        task=task,
        data=data,
        precision=precision,
        action_low=low,
        action_high=high,
        action_change=numbers("--action-change", action_change, float),
        action_types=action_types,
        force=force,
        encoder_heads=encoder_heads,
        predictor_heads=predictor_heads,
        **asdict(control),
    )
    result = {
        "files": files,
        "parameters": sum(array.size for array in bundle.weights.values()),
        "solver": bundle.manifest.solver,
        "control": bundle.manifest.control.model_dump(),
        "parity": {name: each._asdict() for name, each in parity.items()},
    }
    checks = (
        f"{name} against PyTorch: off by {each.error:.1e} at worst, {each.overlap:.0%} of elites the same"
        for name, each in parity.items()
    )
    emit(result, json, *checks, f"Wrote {' and '.join(map(str, files))}, with the solver {bundle.solver}")
