"""Scenarios: starts in a dataset, each with a goal `goal_offset` steps later or in another episode."""

import hashlib
import json
import logging
from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveInt, ValidationError, model_validator

from wmrt.errors import Error, choose, first_fault, first_line
from wmrt.evaluate.data import EvaluationData
from wmrt.evaluate.manifests import SCHEMA, Manifest
from wmrt.files import PathLike, existing_file
from wmrt.spec import Record

GOAL_OFFSET = 25
SEEDS = (42,)
MAX_SCENARIOS = 1_000_000
MAX_SEED = 2**32 - 1

log = logging.getLogger(__name__)

Index = Annotated[NonNegativeInt, Field(le=MAX_SEED)]


class Scenarios(Record):
    """What `scenarios.json` holds."""

    version: Literal[1] = 1
    task: str | None
    dataset: str  # its fingerprint
    goal_offset: Annotated[PositiveInt, Field(le=MAX_SEED)]
    starts: Annotated[tuple[tuple[Index, Index, Index], ...], Field(min_length=1)]  # seed, episode, step
    # The episode and step of each start's goal. If they are given, `goal_offset` is not used.
    goals: tuple[tuple[Index, Index], ...] = Field((), exclude_if=lambda goals: not goals)

    @model_validator(mode="after")
    def _check_goals(self) -> Self:
        if len(self.goals) not in (0, len(self.starts)):
            raise ValueError("there must be a goal for each start")
        return self

    def __len__(self) -> int:
        return len(self.starts)

    def columns(self) -> dict[str, np.ndarray]:
        columns = dict(zip(("seed", "episode", "step"), np.array(self.starts).T, strict=True))
        return columns | dict(zip(("goal_episode", "goal_step"), np.array(self.goals).T, strict=False))

    def rows(self, eval_data: EvaluationData) -> np.ndarray:
        """Each start's row in the dataset."""
        return self._locate(eval_data, *np.array(self.starts).T[1:])

    def goal_rows(self, eval_data: EvaluationData) -> np.ndarray:
        _, episodes, steps = np.array(self.starts).T
        places = np.array(self.goals).T if self.goals else (episodes, steps + self.goal_offset)
        return self._locate(eval_data, *places)

    def _locate(self, eval_data: EvaluationData, episodes: np.ndarray, steps: np.ndarray) -> np.ndarray:
        data = eval_data.dataset
        if self.dataset != data.fingerprint:
            raise Error(f"The scenarios were drawn from another dataset than {data.path}.")
        if episodes.max() >= len(data.lengths) or (steps >= data.lengths[episodes]).any():
            raise Error(f"A scenario's start or goal lies outside its episode in {data.path}.")
        return data.offsets[episodes] + steps

    def describe(self, eval_data: EvaluationData) -> dict[str, Any]:
        columns = self.columns()
        self.goal_rows(eval_data)
        episodes = columns["episode"]
        return {
            "scenarios": hashlib.sha256(self.model_dump_json().encode()).hexdigest()[:16],
            "seeds": np.unique(columns["seed"]).tolist(),
            "episodes": eval_data.standing(np.r_[episodes, columns.get("goal_episode", episodes)]),
            "trained_on": eval_data.trained_on(episodes),
            "goal_offset": None if self.goals else self.goal_offset,
        }

    @classmethod
    def load(cls, path: PathLike, eval_data: EvaluationData | None = None) -> Self:
        """With the `eval_data` that it is for, the file may also be one of CLEAR-LeWM's manifests."""
        path = existing_file(path, "scenario file")
        try:
            contents = json.loads(path.read_bytes())
            if eval_data and isinstance(contents, dict) and contents.get("schema_version") == SCHEMA:
                offset, starts = Manifest.model_validate(contents).locate(eval_data, path)
                contents = {
                    "task": eval_data.task_name,
                    "dataset": eval_data.dataset.fingerprint,
                    "goal_offset": offset,
                    "starts": starts,
                }
            return cls.model_validate(contents)
        except ValidationError as error:
            raise Error(f"{path} is not a scenario file of this version: {first_fault(error)}") from error
        except (ValueError, RecursionError) as error:
            raise Error(f"{path} is not JSON: {first_line(error)}") from error


ScenarioSource = int | PathLike | Scenarios


def drawn_from(source: ScenarioSource) -> str | None:
    """The fingerprint of the dataset that saved scenarios belong to."""
    with suppress(Error):
        if not isinstance(source, int | np.integer):
            return (source if isinstance(source, Scenarios) else Scenarios.load(source)).dataset
    return None


def draw_rows(starts: np.ndarray, count: int, seed: int) -> np.ndarray:
    """The published draw: without replacement, then sorted."""
    return np.sort(starts[np.random.default_rng(seed).choice(len(starts), count, replace=False)])


def valid_starts(eval_data: EvaluationData, span: int, episodes: np.ndarray | None = None) -> np.ndarray:
    """The rows that `span` more rows follow, in `episodes` or else in those that the eval_data offers."""
    if not 1 <= span <= MAX_SEED:
        raise Error(f"The goal offset must be a positive number of steps; got {span}.")
    starts = eval_data.dataset.starts(span, eval_data.episodes() if episodes is None else episodes)
    if not len(starts):
        raise Error(
            f"None of the episodes to measure on in {eval_data.dataset.path} is over {span} steps long."
        )
    return starts


def choose_scenarios(
    eval_data: EvaluationData,
    source: ScenarioSource,
    seeds: Sequence[int] | None = None,
    goal_offset: int | None = None,
    episodes: np.ndarray | None = None,
    goals: str | None = None,
) -> Scenarios:
    """`source` scenarios for each seed, or the saved ones that `source` names."""
    anywhere = None if goals is None else choose("kind of goals", goals, {"later": False, "any": True})
    if anywhere and goal_offset is not None:
        raise Error("A goal from another episode has no offset. Leave out --goal-offset, or --goals any.")
    if not isinstance(source, int | np.integer):
        saved = source if isinstance(source, Scenarios) else Scenarios.load(source, eval_data)
        if (
            seeds is not None
            or goal_offset not in (None, saved.goal_offset)
            or anywhere not in (None, bool(saved.goals))
        ):
            raise Error("Saved scenarios fix their seeds and goals. Leave those options out.")
        return saved
    seeds = SEEDS if seeds is None else seeds
    goal_offset = GOAL_OFFSET if goal_offset is None else goal_offset
    if not seeds or len(set(seeds)) < len(seeds) or not all(0 <= seed <= MAX_SEED for seed in seeds):
        raise Error(f"Seeds must differ, and lie from 0 to {MAX_SEED}; got {list(seeds)}.")
    if not 1 <= source * len(seeds) <= MAX_SCENARIOS:
        raise Error(f"There must be 1 to {MAX_SCENARIOS:,} scenarios; got {source * len(seeds):,}.")
    valid = valid_starts(eval_data, goal_offset, episodes)
    if source < len(valid) == len(eval_data.dataset.starts(goal_offset)):
        valid = valid[:-1]  # this is le-wm's draw from a whole set, which never takes the last start
    if source > len(valid):
        log.warning("The episodes have only %d starts, so each seed takes them all.", len(valid))
    starts: list[tuple[int, int, int]] = []
    for seed in seeds:
        numbers, steps = eval_data.dataset.locate(draw_rows(valid, min(int(source), len(valid)), seed))
        starts += [(int(seed), *start) for start in zip(numbers.tolist(), steps.tolist(), strict=True)]
    return Scenarios(
        goals=_elsewhere(eval_data, starts, episodes) if anywhere else (),
        task=eval_data.task_name,
        dataset=eval_data.dataset.fingerprint,
        goal_offset=goal_offset,
        starts=tuple(starts),
    )


def _elsewhere(
    eval_data: EvaluationData, starts: Sequence[tuple[int, int, int]], episodes: np.ndarray | None
) -> tuple[tuple[int, int], ...]:
    """For each start, a step of another episode. It depends on that start and its seed alone."""
    episodes = eval_data.episodes() if episodes is None else episodes
    if len(episodes) < 2:
        raise Error(f"--goals any needs two episodes to measure on, and {eval_data.dataset.path} has one.")
    goals = []
    for start in starts:
        rng = np.random.default_rng(start)
        episode = int(rng.choice(episodes[episodes != start[1]]))
        goals.append((episode, int(rng.integers(eval_data.dataset.lengths[episode]))))
    return tuple(goals)
