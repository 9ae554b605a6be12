"""An evaluation's results, as terminal text and as a folder of files."""

import base64
import csv
import io
import json
import platform
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from importlib import metadata, resources
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from wmrt import __version__
from wmrt.errors import Error, first_line
from wmrt.evaluate.data import EvaluationData
from wmrt.evaluate.scenarios import Scenarios
from wmrt.evaluate.statistics import Interval
from wmrt.files import PathLike, atomic, existing_file, expand, owned

if TYPE_CHECKING:
    from matplotlib.axes import Axes

VERSION = 1
RESULTS, EPISODES, SCENARIOS, PAGE = "results.json", "episodes.csv", "scenarios.json", "report.html"
LIBRARIES = (
    *("numpy", "pillow", "torch", "onnxruntime", "onnxruntime-gpu", "tensorrt", "tensorrt-rtx"),
    *("stable-worldmodel", "mujoco", "dm-control", "ogbench", "pymunk"),
)
PLOT_STYLE: Any = {
    "text.parse_math": False,  # a label's dollar signs stay text
    "svg.hashsalt": "wmrt",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}
EPISODE_SOURCES = {
    "held-out": "episodes that training held out",
    "proposal-held-out": "episodes that the proposal's training held out",
    "all": "all of the data's episodes",
}


class Table(NamedTuple):
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]


@dataclass(frozen=True)
class Report:
    """`results` is what `results.json` holds, and `episodes` has the columns of `episodes.csv`."""

    title: str
    results: dict[str, Any]
    notes: Sequence[str]
    tables: Sequence[Table]
    plots: Mapping[str, Callable[["Axes"], None]] = field(default_factory=dict)  # by caption
    animations: Mapping[str, Callable[[], bytes]] = field(default_factory=dict)  # GIFs, by caption
    episodes: Mapping[str, np.ndarray] = field(default_factory=dict)
    scenarios: Scenarios | None = None

    def save(self, folder: PathLike | None) -> Self:
        """Write the evaluation folder, if any. `results.json` comes last: a folder that has it is whole."""
        if folder is None:
            return self
        folder, record = expand(folder), json.dumps(self.results, indent=2, allow_nan=False)
        texts = {RESULTS: record + "\n", PAGE: self.html()}
        if self.scenarios:
            texts[SCENARIOS] = self.scenarios.model_dump_json()
        if self.episodes:
            texts[EPISODES] = self._csv()
        with ExitStack() as files:  # renamed in reverse order, once all are written
            for name, text in texts.items():
                _fill(files.enter_context(atomic(folder / name)), text)
            for name in (RESULTS, EPISODES, SCENARIOS):
                (folder / name).unlink(missing_ok=True)
        return self

    def _csv(self) -> str:
        columns = (each.astype(int) if each.dtype == bool else each for each in self.episodes.values())
        writer = csv.writer(text := io.StringIO())
        writer.writerow(self.episodes)  # a user's label never begins a cell, so none is a formula
        writer.writerows(zip(*columns, strict=True))
        return text.getvalue()

    def write_html(self, path: PathLike) -> None:
        with atomic(path) as temporary:
            _fill(temporary, self.html())

    def html(self) -> str:
        """One page that needs no other file."""
        from jinja2 import Environment

        source = resources.files(__package__).joinpath("report.html.jinja").read_text("utf-8")
        return (
            Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
            .from_string(source)
            .render(
                report=self,
                plots={name: _embed("svg+xml", _svg(plot)) for name, plot in self.plots.items()},
                animations={name: _embed("gif", film()) for name, film in self.animations.items()},
                record=json.dumps(self.results, indent=2, ensure_ascii=False),
            )
        )


def _fill(path: Path, text: str) -> None:
    path.write_bytes(text.encode(errors="replace"))


def _embed(kind: str, content: bytes) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def _svg(plot: Callable[["Axes"], None]) -> bytes:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    with rc_context(PLOT_STYLE):
        figure, stream = Figure((7.5, 3.6), layout="constrained"), io.BytesIO()
        plot(axes := figure.subplots())
        for axis in (axes.xaxis, axes.yaxis):
            if axis.get_scale() == "log":  # its own labels are mathematics, which is switched off
                axis.set_major_formatter("{x:g}")
                low, high = axis.get_view_interval()
                axis.set_minor_formatter("{x:g}" if high < 10 * low else "")
        figure.savefig(stream, format="svg", metadata={"Date": None})
    return stream.getvalue()


def header(kind: str, eval_data: EvaluationData, protocol: Mapping[str, Any], **more: Any) -> dict[str, Any]:
    """What `results.json` says before any figure: `setup` is all that was asked for."""
    setup = {"data": eval_data.describe(), "protocol": dict(protocol), **more}
    versions = {"wmrt": __version__, "python": platform.python_version()}
    for library in LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions[library] = metadata.version(library)
    return {
        "version": VERSION,
        "kind": kind,
        "task": eval_data.task_name,
        "setup": setup,
        "versions": versions,
    }


def read_results(folder: Path) -> dict[str, Any]:
    path = existing_file(folder / RESULTS, "evaluation")
    try:
        results = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise Error(f"{path} is not JSON: {first_line(error)}") from error
    if not isinstance(results, dict) or results.get("version") != VERSION or "setup" not in results:
        raise Error(f"{path} is not an evaluation that this version of wmrt reads.")
    return results


@contextmanager
def claim(out: PathLike | None, head: Mapping[str, Any] | None, overwrite: bool) -> Generator[Path | None]:
    """Own the folder `out`, if any, meanwhile. It must hold no results but those that `head` repeats."""
    if out is None:
        yield None
        return
    folder = expand(out)
    with owned(*(folder / name for name in (RESULTS, PAGE, EPISODES, SCENARIOS))):
        if (folder / RESULTS).exists() and not overwrite:
            earlier: Mapping[str, Any] = {}
            with suppress(Error):
                earlier = read_results(folder)
            asked = json.loads(json.dumps(head))
            if not asked or any(earlier.get(key) != asked[key] for key in ("kind", "setup")):
                raise Error(f"{folder} holds other results. Name another folder, or pass --overwrite.")
        yield folder


def percent(rate: float | None, interval: Interval | None = None, sign: str = "") -> str:
    if rate is None:
        return "–"
    bounds = (
        " [{:{sign}.1f}, {:{sign}.1f}]".format(*(100 * x for x in interval), sign=sign) if interval else ""
    )
    return f"{100 * rate:{sign}.1f}{'' if sign else '%'}{bounds}"


def signed(value: float | None, std: float | None = None) -> str:
    return "–" if value is None else f"{value:+.3f}" + ("" if std is None else f" ± {std:.3f}")
