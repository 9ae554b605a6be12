"""`wmrt compare`."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from wmrt.cli.evaluate import show
from wmrt.cli.options import Json


def compare(
    folders: Annotated[list[Path], Argument(description="Evaluation folders. The first is the reference.")],
    as_json: Json = False,
) -> None:
    """Give paired differences, with intervals, between evaluations of the same scenarios."""
    from wmrt.evaluate import compare as library

    show(library.compare(folders), as_json)
