"""What held-out recordings can tell of a model. Each measure gives plain data for `results.json`."""

from typing import TYPE_CHECKING, Any

import numpy as np

from wmrt.evaluate.disturbances import DIMMER, SHIFTED
from wmrt.evaluate.offline.recorded import BEFORE, Recorded
from wmrt.images import resize
from wmrt.model.graphs import Network
from wmrt.model.regression import Regression
from wmrt.runtime.search import LATENTS, Problem

if TYPE_CHECKING:
    from wmrt.evaluate.offline.decoder import Decoder

CANDIDATES = 32
PLANS, SLOW_PLANS = 128, 16
TINY = 1e-12

Figures = dict[str, Any]


def _rms(values: np.ndarray, axis: int | tuple[int, ...] | None = None) -> Any:
    return np.sqrt(np.nanmean(np.square(values, dtype=float), axis))


class Stretches:
    """Held-out stretches of `blocks` blocks from `rows`, with their latents and the model's predictions."""

    def __init__(self, recorded: Recorded, rows: np.ndarray, blocks: int) -> None:
        self.recorded, self.rows, self.blocks = recorded, rows, blocks
        self.planner, self.spec, self.steps = (
            recorded.planner,
            recorded.spec,
            blocks * recorded.spec.frameskip,
        )
        self.frames = rows[:, None] + self.spec.frameskip * np.arange(blocks + 1)
        self.latents = recorded.latents(self.frames)
        self.actions = recorded.taken(rows, 0, self.steps)
        self.predicted = self.path(self.latents[:, :1], self.actions)
        self.usual = float(_rms(self.latents[:, -1] - self.latents[:, 0])) + TINY

    def path(self, starts: np.ndarray, actions: np.ndarray) -> np.ndarray:
        blocks = actions.reshape(len(actions), self.blocks, -1).astype(np.float32)
        return self.planner.executor.run(Network("rollout", 1, self.blocks), starts, blocks)

    def prediction(self) -> Figures:
        """Errors at each horizon, beside those of assuming that nothing moves."""
        later, readout, dataset = self.latents[:, 1:], self.spec.readout, self.recorded.dataset
        error, copying = (_rms(each - later, (0, 2)) for each in (self.predicted, self.latents[:, :1]))
        found = {"steps": (self.frames[0, 1:] - self.rows[0]).tolist(), "error": error.tolist()}
        found |= {
            "copying": copying.tolist(),
            "ratio": float(error[-1] / (copying[-1] + TINY)),
            "state": None,
        }
        if readout and (column := dataset.find((readout.name, *readout.aliases))):
            states = dataset.sound_vectors(column)[self.frames]
            guesses = {"error": self.planner.read_out(self.predicted), "copying": states[:, :1]}
            found["state"] = {"name": column} | {
                name: np.nan_to_num(_rms(each - states[:, 1:], 0)).tolist() for name, each in guesses.items()
            }
        return found

    def _expected(self, rows: np.ndarray) -> np.ndarray:
        """The actions that the prior expects after each row's last two."""
        if not (prior := self.planner.bundle.prior):
            return np.zeros_like(self.actions[:1])
        span = prior.span(self.blocks, np.eye(self.blocks, dtype=np.float32).tobytes())
        return span.mean(self.recorded.taken(rows, -BEFORE, BEFORE)).reshape(len(rows), self.steps, -1)

    def ranking(self, others: np.ndarray) -> Figures:
        """How the recorded actions rank among those of `others`, which are bent to start as smoothly.

        The baseline sees no picture: it is fitted to guess the actions from the last two and the sensors.
        """
        recorded, count = self.recorded, len(self.rows)
        taken = recorded.taken(others, 0, self.steps)
        drawn = np.random.default_rng(0).integers(len(others), size=(count, CANDIDATES))
        candidates = (taken - self._expected(others))[drawn] + self._expected(self.rows)[:, None]
        candidates[:, 0] = self.actions
        ends = self.path(self.latents[:, :1].repeat(CANDIDATES, 0), candidates.reshape(-1, *taken.shape[1:]))[
            :, -1
        ]
        costs = _rms(ends.reshape(count, CANDIDATES, -1) - self.latents[:, -1:], 2)

        def known(rows: np.ndarray) -> np.ndarray:
            before = recorded.taken(rows, -BEFORE, BEFORE)
            return np.c_[before[:, -1], np.diff(before, axis=1)[:, -1], recorded.inputs.vectors[rows]]

        blind = Regression.fit(known(others), (taken - self._expected(others)).reshape(len(others), -1))
        guess = blind(known(self.rows)).reshape(self.actions.shape) + self._expected(self.rows)
        found: Figures = {"candidates": CANDIDATES}
        for name, each in (("model", costs), ("blind", _rms(candidates - guess[:, None], (2, 3)))):
            beaten = (each[:, 1:] > each[:, :1]).mean(1)
            found[name] = {"first": float((beaten == 1).mean()), "beats": float(beaten.mean())}
        return found

    def plans(self) -> Figures:
        """Plans to where each stretch ends, beside what was recorded. Changes are in the data's units."""
        planner, space, prior = self.planner, self.spec.actions, self.planner.bundle.prior
        some = np.unique(
            np.linspace(0, len(self.rows) - 1, SLOW_PLANS if self.recorded.slow else PLANS).astype(int)
        )
        last, count = space.denormalise(self.recorded.taken(self.rows[some], -BEFORE, BEFORE)), len(some)
        problem = Problem(
            {LATENTS: self.latents[some][:, [0, -1]]},
            np.empty((count, 0, self.spec.block_dim), np.float32),
            np.c_[0 * some, some, 0 * some].astype(np.uint64),
            np.empty((count, 0, planner.solver.horizon, self.spec.block_dim), np.float32),
        )
        planned = planner.solve(problem, last).actions[:, : self.steps]
        both = {"planned": planned, "recorded": space.denormalise(self.actions[some])[:, : planned.shape[1]]}
        rest = prior.hold(last[:, -1:]) if prior else np.array(space.mean)
        ours, theirs = (((each - rest) / space.std).mean(1) for each in both.values())
        found: Figures = {"plans": count}
        found["agreement"] = float(
            (ours * theirs).sum() / (np.linalg.norm(ours) * np.linalg.norm(theirs) + TINY)
        )
        for name, each in both.items():
            changes = abs(np.diff(np.concatenate([last[:, -1:], each], 1), axis=1))
            found[name] = {"speed": _rms(changes, (0, 1)).tolist(), "jump": changes.max((0, 1)).tolist()}
        planned_speed, recorded_speed = (_rms(np.divide(found[name]["speed"], space.std)) for name in both)
        found["roughness"] = float(planned_speed / (recorded_speed + TINY))
        rows = self.recorded.dataset.starts(2)
        found["largest_jump"] = np.nanmax(
            abs(np.diff(self.recorded.dataset.sound_actions, axis=0))[rows], 0
        ).tolist()
        return found

    def steadiness(self) -> Figures | None:
        """How far the latent of a picture moves, against how far a whole stretch moves it."""
        if not self.spec.cameras:
            return None
        plain = self.recorded.latents(self.rows, sensed=False)
        found = {
            name: float(_rms(self.recorded.latents(self.rows, False, each) - plain)) / self.usual
            for name, each in (("light", DIMMER), ("position", SHIFTED))
        }
        return found | {"without_sensors": float(_rms(plain - self.latents[:, 0])) / self.usual}

    def seen(self, decoder: "Decoder") -> float:
        """The share of each stretch's change of picture that the latents hold, in the best camera."""
        drawn = decoder(self.latents[:, [0, -1]]).astype(np.float32)
        parts = np.array_split(self.frames[:, [0, -1]], len(self.rows) // 32 + 1)
        real = np.concatenate([resize(self.recorded.frames(x), drawn.shape[-2]) for x in parts]).astype(
            np.float32
        )
        missed, whole = (_rms(np.diff(each, axis=1), (0, 1, 3, 4, 5)) for each in (drawn - real, real))
        return float(1 - (missed / (whole + TINY)).min() ** 2)
