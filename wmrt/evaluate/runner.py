"""What every measure does around its own arithmetic: check, choose scenarios, share the work, and save."""

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, TypedDict, Unpack

import numpy as np

from wmrt.data import Source
from wmrt.errors import Error
from wmrt.evaluate.crew import Crew, Progress, WorkerContext
from wmrt.evaluate.data import EvaluationData
from wmrt.evaluate.guards import check_pictures
from wmrt.evaluate.journal import Entry, Journal
from wmrt.evaluate.policy import Subject, is_own, spec_of
from wmrt.evaluate.report import EPISODE_SOURCES, Report, claim, header
from wmrt.evaluate.scenarios import ScenarioSource, choose_scenarios, drawn_from
from wmrt.files import PathLike


class Options(TypedDict, total=False):
    """The keywords that every measure takes."""

    task: str | None
    scenarios: ScenarioSource  # a count for each seed, or saved ones
    seeds: Sequence[int] | None
    goal_offset: int | None
    goals: str | None  # "later" in the start's episode, or from "any" other
    check_render: bool
    allow_trained: bool  # also draw from episodes that the model has met
    crew: Crew | None
    out: PathLike | None
    overwrite: bool
    progress: Progress | None


class Evaluation:
    """One measure of `subjects` on the same scenarios. `columns` has a row for each, for `episodes.csv`."""

    def __init__(
        self,
        kind: str,
        subjects: Mapping[str, Subject],
        data: Source | None,
        count: int,
        simulated: bool = True,
        **options: Unpack[Options],
    ) -> None:
        """`count` is the default number of scenarios."""
        if unknown := options.keys() - Options.__optional_keys__:
            raise TypeError(f"evaluate_{kind}() got an unexpected keyword argument {min(unknown)!r}")
        self.kind, self.subjects, self._options = kind, subjects, options
        self.crew, source = options.get("crew") or Crew(), options.get("scenarios", count)
        specs = {id(spec): spec for spec in map(spec_of, subjects.values()) if spec}.values()
        self.eval_data = EvaluationData(
            data,
            options.get("task"),
            *specs,
            policies=[each for each in subjects.values() if not spec_of(each)],
            allow_trained=options.get("allow_trained", False),
            fingerprint=drawn_from(source),
        )
        checked = options.get("check_render", True) and check_pictures(self.eval_data, simulated)
        self.scenarios = choose_scenarios(
            self.eval_data,
            source,
            options.get("seeds"),
            options.get("goal_offset"),
            goals=options.get("goals"),
        )
        if self.scenarios.goals and kind not in ("success", "robustness"):
            raise Error(
                f"The {kind} measure follows recorded actions, so its goals must be later in their episodes."
            )
        self.goals = self.scenarios.goal_rows(self.eval_data)
        self.rows, self.columns = self.scenarios.rows(self.eval_data), self.scenarios.columns()
        self.keys = np.c_[self.columns["seed"], self.rows]  # of each scenario's noise
        self.settings: dict[str, Any] = self.scenarios.describe(self.eval_data) | {"render_checked": checked}

    @contextmanager
    def claimed(self, settings: Mapping[str, Any], **models: Any) -> Generator[None]:
        """Own the output for the block. `settings` and `models` are all else that the figures depend on."""
        self.settings |= settings
        self._head = header(self.kind, self.eval_data, self.settings, **models)
        repeats = all(map(is_own, self.subjects.values()))  # a user's code may have changed since
        out, overwrite = self._options.get("out"), self._options.get("overwrite", False)
        with claim(out, self._head if repeats else None, overwrite) as self._folder:
            self._journal = Journal(self._folder, self._head if repeats else None)
            yield

    def map[Job, Result](
        self, work: Callable[[WorkerContext, Job], Result], jobs: Iterable[Job], episodes: int
    ) -> Iterator[Result]:
        return self.crew.run(work, self.eval_data.simulation, self.subjects, jobs, episodes)

    def advance(self, done: int, total: int) -> None:
        if progress := self._options.get("progress"):
            progress(done, total)

    def entries[Job](
        self,
        load: Callable[[np.ndarray], Job],
        work: Callable[[WorkerContext, Job], Entry],
        batch: int,
        episodes: int,
    ) -> Iterator[Entry]:
        """`work` on `load(numbers)` for each batch of scenarios that a stopped run has not finished.

        A scenario simulates `episodes` episodes.
        """

        def run(batches: list[np.ndarray]) -> Iterator[Entry]:
            return self.map(work, map(load, batches), episodes * sum(map(len, batches)))

        return self._journal.complete(len(self.rows), self.crew.batch or batch, run, self.advance)

    def gather(self, entries: Iterable[Entry], key: str = "found") -> dict[str, np.ndarray]:
        """The arrays under `key` in each entry, joined in the order of the scenarios."""
        found: dict[str, np.ndarray] = {}
        for entry in entries:
            for name, values in entry[key].items():
                part = np.asarray(values)
                if name not in found:
                    found[name] = np.zeros(
                        (len(self.rows), *part.shape[1:]), bool if part.dtype == bool else float
                    )
                found[name][entry["numbers"]] = part
        return found

    def source(self) -> str:
        return EPISODE_SOURCES[self.settings["episodes"]]

    def finish(self, report: Report) -> Report:
        """Add what every report says, and save it."""
        notes = list(report.notes)
        common = {"scenarios": len(self.rows), "episodes_used": self.settings["episodes"]}
        if trained_on := self.settings["trained_on"]:
            notes.append(f"{trained_on:,} of the scenarios are from episodes that training or tuning used.")
        if any(spec.health and spec.health.collapsed for spec in self.eval_data.specs):
            notes.append("The model's latent collapsed in training.")
        report = replace(
            report,
            results=self._head | common | report.results,
            notes=notes,
            episodes={**self.columns, **report.episodes},
            scenarios=self.scenarios,
        ).save(self._folder)
        self._journal.remove()
        return report
