"""`wmrt inspect`."""

import math
from typing import Annotated, Any

from typer import Argument

from wmrt.cli.options import Json
from wmrt.cli.output import emit, table


def _words(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key} {_words(each)}" for key, each in value.items() if each is not None)
    if isinstance(value, list | tuple):
        return f"({', '.join(map(_words, value))})"
    if isinstance(value, float) and math.isfinite(value):
        return f"{value:.4g}"
    return f"{value:,}" if type(value) is int else str(value)


def inspect(
    source: Annotated[str, Argument(metavar="FILE", description="A path, or a Hugging Face dataset id.")],
    as_json: Json = False,
) -> None:
    """Describe a dataset, a checkpoint or a bundle."""
    from wmrt.tools.inspect import describe

    facts = describe(source)
    rows = [
        (name.replace("_", " "), _words(value))
        for name, value in facts.items()
        if value is not None and name not in ("kind", "columns", "warnings", "problems")
    ]
    lines = [table((facts["kind"], source), rows)]
    if "columns" in facts:
        columns = [(name, _words(each["shape"]), each["dtype"]) for name, each in facts["columns"].items()]
        lines += ["", table(("column", "row shape", "type"), columns)]
    emit(facts, as_json, *lines, *(f"Cannot train on it: {problem}" for problem in facts.get("problems", ())))
