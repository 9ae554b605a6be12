"""Running a batch of scenarios on one simulator, which draws only the frames that a policy reads."""

import inspect
from collections import deque
from collections.abc import Callable, Generator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, fields, replace
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np

from wmrt.errors import Error
from wmrt.evaluate.baselines import scripts
from wmrt.evaluate.crew import WorkerContext, on_gpu
from wmrt.evaluate.data import EvaluationData, with_both
from wmrt.evaluate.policy import Subject
from wmrt.evaluate.simulation import Simulation, named
from wmrt.runtime.control.config import ControlConfig
from wmrt.runtime.control.controller import Controller
from wmrt.runtime.planner import Planner

MAX_BUDGET = 10_000


@dataclass(frozen=True, kw_only=True)
class Protocol:
    """How an episode runs. The defaults are the published protocol's.

    With `deployed`, a planner runs as on a robot: with its bundle's control settings, from no history.
    """

    budget: int = 50  # simulator steps
    history: int | None = None  # frames that the planner sees, the present one included; by default, 1
    replan_every: int | None = None  # steps; by default, a plan is run to its end
    seed: int | None = None  # of the solver's noise and the random baseline; by default, the scenario's
    final: bool = True  # whether to judge the final step too; if not, a solved episode needs no more plans
    deployed: bool = False

    def __post_init__(self) -> None:
        if not 1 <= self.budget <= MAX_BUDGET:
            raise Error(f"The budget must be from 1 to {MAX_BUDGET:,} steps; got {self.budget}.")
        if self.seed is not None and not 0 <= self.seed < 2**63:
            raise Error(f"seed must be from 0 to 2^63 - 1; got {self.seed}.")

    def describe(self) -> dict[str, Any]:
        return asdict(self) | ({} if self.deployed else {"history": self.history or 1})

    def controller(self, planner: Planner) -> Controller:
        if self.deployed:
            motion = planner.spec.motion
            config = ControlConfig(self.replan_every, self.history, watch=motion is None or motion.can_hold)
        else:
            config = ControlConfig.create_published(planner, self.replan_every, self.history)
        return Controller(planner, **asdict(config))

    def lags(self, subject: Subject) -> list[int]:
        """How long before the start lie the stored observations that `subject` reads."""
        if self.deployed or not isinstance(subject, Planner) or self.history in (None, 1):
            return [0]
        schedule, frameskip = self.controller(subject).schedule, subject.spec.frameskip
        lags, step = set[int](), 0
        while step < self.budget:
            lags.update(back * frameskip - step for back in range(self.history or 1))
            step += schedule.at(step).steps
        return [lag for lag in lags if lag >= 0]


@dataclass(frozen=True)
class Batch:
    """All that running some scenarios takes from the dataset. Each field has a row a scenario."""

    numbers: np.ndarray  # places in the evaluation's list
    rows: np.ndarray
    seeds: np.ndarray
    states: np.ndarray
    goals: np.ndarray  # poses
    noops: np.ndarray
    scripts: np.ndarray  # records, with the actions of each baseline
    depths: np.ndarray  # steps of the episode that lie before the start
    lags: np.ndarray  # (N, L): how long before the start each of `views` was, but for the last
    views: np.ndarray  # (N, L + 1, ...); the first is the start's, and the last the goal's
    past: np.ndarray  # (N, steps, A): the actions that led to the start

    def __getitem__(self, part: slice) -> Self:
        return replace(self, **{field.name: getattr(self, field.name)[part] for field in fields(self)})


def load_batch(
    eval_data: EvaluationData,
    numbers: np.ndarray,
    rows: np.ndarray,
    goals: np.ndarray,
    seeds: np.ndarray,
    protocol: Protocol,
    subjects: Mapping[str, Subject],
    baselines: Sequence[str] = (),
) -> Batch:
    """`rows` and `goals` are rows of the dataset."""
    seeds = seeds if protocol.seed is None else np.full(len(rows), protocol.seed)
    lags = np.array(sorted({lag for subject in subjects.values() for lag in protocol.lags(subject)}), int)
    depths = eval_data.dataset.locate(rows)[1]

    def before(steps: np.ndarray) -> np.ndarray:
        return rows[:, None] - np.minimum(steps, depths[:, None])

    shown = np.c_[before(lags), goals]
    return Batch(
        numbers,
        rows,
        seeds,
        eval_data.states(rows),
        eval_data.poses(goals),
        eval_data.noops(rows, goals)["any"],
        scripts(baselines, eval_data, rows, goals, seeds, protocol.budget),
        depths,
        np.tile(lags, (len(rows), 1)),
        eval_data.views(shown) if subjects else np.empty((len(rows), 0)),
        np.nan_to_num(eval_data.dataset.actions[before(np.arange(lags.max(initial=0), 0, -1))]),
    )


class Outcome(NamedTuple):
    """One policy's episodes. The events map each metric to (N,) booleans."""

    ever: dict[str, np.ndarray]
    final: dict[str, np.ndarray]
    actions: np.ndarray  # (N, budget, A)


# Episodes under way. They yield each call of the policy, and are sent its result.
Run = Generator[Callable[[], np.ndarray], np.ndarray, Outcome]


def run_batch(context: WorkerContext, batch: Batch, protocol: Protocol) -> dict[str, Outcome]:
    """The outcomes of each subject, and of the batch's baselines."""
    simulation, subjects, count = context.simulation, context.subjects, len(batch.rows)
    if subjects:
        batch = replace(batch, views=simulation.observe(batch.views))
    # Beside a CPU planner, a second thread would only fight for the cores. Beside an accelerator, half
    # of the batch is simulated while the other half is planned.
    overlap = count > 1 and on_gpu(subjects) and all(isinstance(x, Planner) for x in subjects.values())
    parts = [batch[: count // 2], batch[count // 2 :]] if overlap else [batch]
    runs = [_closed_loop(simulation, each, part, protocol) for each in subjects.values() for part in parts]
    done = iter(_overlapped(runs) if overlap else map(_finish, runs))
    outcomes = {label: _join([next(done) for _ in parts]) for label in subjects}
    for name in batch.scripts.dtype.names or ():
        outcomes[name] = open_loop(simulation, batch, batch.scripts[name])
    return outcomes


def simulate(simulation: Simulation, state: np.ndarray, actions: np.ndarray) -> np.ndarray:
    """Restore `state`, take `actions`, and return every pose passed."""
    simulator = simulation.simulator
    simulator.restore(state)
    return np.concatenate([simulator.step(action) for action in actions])


def open_loop(simulation: Simulation, batch: Batch, actions: np.ndarray) -> Outcome:
    poses = [simulate(simulation, state, each) for state, each in zip(batch.states, actions, strict=True)]
    return _judge(simulation, batch, poses, actions)


def _judge(simulation: Simulation, batch: Batch, poses: list[np.ndarray], actions: np.ndarray) -> Outcome:
    """`both`, at any time, means that each part arrived at some step, not all at the same one."""
    reached = [simulation.task.reached(each, goal) for each, goal in zip(poses, batch.goals, strict=True)]
    ever = {part: np.array([each[part].any() for each in reached]) for part in reached[0]}
    final = {part: np.array([each[part][-1] for each in reached]) for part in reached[0]}
    return Outcome(with_both(ever), with_both(final), actions)


def _join(outcomes: list[Outcome]) -> Outcome:
    ever, final, actions = zip(*outcomes, strict=True)
    events = (
        {name: np.concatenate([each[name] for each in kind]) for name in kind[0]} for kind in (ever, final)
    )
    return Outcome(next(events), next(events), np.concatenate(actions))


def _begin(subject: Subject, batch: Batch, protocol: Protocol) -> Any:
    """The policy, reset, and told what the dataset holds of the steps before the start."""
    policy: Any = protocol.controller(subject) if isinstance(subject, Planner) else subject
    taken = inspect.signature(policy.reset).parameters
    keys: dict[str, np.ndarray | bool] = {
        name: each for name, each in (("seed", batch.seeds), ("scenario", batch.rows)) if name in taken
    }
    if isinstance(policy, Controller) and "simulated" in taken:
        keys["simulated"] = True
    policy.reset(named(batch.views[:, -1].copy()), **keys)
    stored = dict(zip(batch.lags[0].tolist(), batch.views.swapaxes(0, 1), strict=False))
    for lag in range(max(protocol.lags(subject)), 0, -1):
        seen = named(stored[lag]) if lag in stored else None
        policy.remember(seen, batch.past[:, -lag], rows=batch.depths >= lag)
    return policy


def _needs(policy: Any) -> bool:
    return not hasattr(policy, "needs_observation") or bool(np.any(policy.needs_observation()))


def _decide(policy: Any, seen: np.ndarray, most: int, dim: int) -> np.ndarray:
    """The actions up to the next observation that the policy reads, (N, steps, dim)."""
    actions: list[np.ndarray] = []
    while not actions or (len(actions) < most and not _needs(policy)):
        actions.append(np.array(policy.act(None if actions else named(seen.copy())), np.float32))
        if actions[-1].shape != (len(seen), dim):
            raise Error(f"The policy must return actions of shape {len(seen), dim}; got {actions[-1].shape}.")
    chunk = np.stack(actions, axis=1)
    if not np.isfinite(chunk).all():
        raise Error("The policy returned NaN or infinite actions.")
    return chunk


def _closed_loop(simulation: Simulation, subject: Subject, batch: Batch, protocol: Protocol) -> Run:
    simulator, count, dim = simulation.simulator, len(batch.rows), batch.past.shape[-1]
    actions, seen = np.zeros((count, protocol.budget, dim), np.float32), batch.views[:, 0].copy()
    poses: list[list[np.ndarray]] = [[] for _ in range(count)]
    episodes: list[object] = [None] * count
    policy, live, start = _begin(subject, batch, protocol), np.ones(count, bool), 0
    while start < protocol.budget and live.any():
        decided = yield partial(_decide, policy, seen, protocol.budget - start, dim)
        stop = start + decided.shape[1]
        actions[live, start:stop] = decided[live]
        for i in np.flatnonzero(live):
            if start:
                simulator.resume(episodes[i])
            else:
                simulator.restore(batch.states[i])
            poses[i] += [simulator.step(action) for action in decided[i]]
            if not protocol.final:
                reached = simulation.task.reached(np.concatenate(poses[i]), batch.goals[i])
                live[i] = not all(part.any() for part in reached.values())
            if live[i] and stop < protocol.budget:
                seen[i], episodes[i] = simulation.look(), simulator.suspend()
        if isinstance(policy, Controller):
            policy.stop(~live)
        start = stop
    return _judge(simulation, batch, [np.concatenate(each) for each in poses], actions)


def _finish(run: Run) -> Outcome:
    try:
        call = next(run)
        while True:
            call = run.send(call())
    except StopIteration as stop:
        return stop.value


def _overlapped(runs: list[Run]) -> list[Outcome]:
    """Finish `runs`, planning on a second thread while this one, which owns the GL context, simulates."""
    outcomes = {}
    with ThreadPoolExecutor(1) as planning:
        waiting = deque((run, planning.submit(next(run))) for run in runs)
        while waiting:
            run, future = waiting.popleft()
            try:
                waiting.append((run, planning.submit(run.send(future.result()))))
            except StopIteration as stop:
                outcomes[run] = stop.value
    return [outcomes[run] for run in runs]
