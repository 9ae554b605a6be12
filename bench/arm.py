"""A default controller on the arm, with a model that was fitted on a LeRobot folder and knows no task.

    wmrt collect arm --episodes 100 --size 128 --format lerobot -o recordings
    wmrt fit --data recordings --out run
    python bench/arm.py run/model.wmrt recordings [--seed 1]
    python bench/arm.py --record 20 --shift 8 - moved       # episodes from moved cameras, to fine-tune on
    python bench/arm.py tuned/model.wmrt moved --shift 8

Goals are pictures of poses from other episodes. "Stays" is every joint within 5° for the last 2 s of 5.
"""

import argparse
import json
from pathlib import Path

import numpy as np

import wmrt
from wmrt.data import open_dataset
from wmrt.data.augment import changed
from wmrt.data.collect import Recorder
from wmrt.data.lerobot.writing import write
from wmrt.tasks import get_task
from wmrt.tools.demo import test_set

ARM = get_task("arm")
PIXEL = 2  # of the camera's, in one of the model's


def observe(joints, gain=1.0, shift=0):
    simulator, frames = ARM.simulator(), []
    for each in joints:
        simulator.restore(each)
        frames.append([simulator.render(), simulator.render_camera("wrist")])
    frames, rows = np.array(frames), (len(joints), 2)
    if (gain, shift) != (1, 0):
        frames = changed(frames, np.full((*rows, 2), shift * PIXEL), np.full((*rows, 3), gain, np.float32))
    return {f"observation.images.{name}": frames[:, index] for index, name in enumerate(ARM.cameras)}


def drive(planner, starts, goal, steps, every=5, black=(), freeze=None, **seen):
    """The joints, the commands and the statuses, each (steps, N, ...). It looks at each `every`th step."""
    controller, simulator, joints, kept = wmrt.Controller(planner), ARM.simulator(), starts.copy(), []
    controller.reset(goal, scenario=np.arange(len(starts)), simulated=True)  # a refused goal stops its row
    for step in range(steps):
        obs = None
        if step % every == 0 or controller.needs_observation().any():
            obs = observe(joints, **seen) | {"observation.state": joints.copy()}
            obs["observation.images.front"] *= step not in black
            if freeze is None or step <= freeze:
                wrist = obs["observation.images.wrist"]
            obs["observation.images.wrist"] = wrist
        for row, action in enumerate(actions := controller.act(obs)):
            simulator.restore(joints[row])
            joints[row] = simulator.step(action)[0]
        kept.append((joints.copy(), actions, controller.status))
    return [np.array(each) for each in zip(*kept, strict=True)]


def record(options):
    def moved(episode):
        frames = {name: episode[name] for name in ARM.cameras}
        shifts, gains = np.full((len(episode["action"]), 2), options.shift * PIXEL), np.ones(3, np.float32)
        return episode | {name: changed(each, shifts, gains) for name, each in frames.items()}

    episodes = Recorder(ARM, "standard", 128, options.seed, "usual").episodes(options.record, 1, None)
    write(Path(options.data), ARM, map(moved, episodes))


def main(options):
    planner, data, count = wmrt.Planner.load(options.bundle, threads=1), test_set("arm"), options.goals
    rng, poses, recorded = (
        np.random.default_rng(options.seed),
        data.vectors("joints"),
        open_dataset(options.data),
    )
    largest, jumps = np.nanmax(abs(np.diff(recorded.actions, axis=0)), 0), []

    def pairs(offset, least):
        rows = data.starts(offset)
        rows = rng.choice(rows[abs(poses[rows + offset] - poses[rows]).max(1) > least], count)
        return poses[rows].astype(float), poses[rows + offset].astype(float)

    def stays(starts, goals, goal, steps=150, last=60, **more):
        joints, actions, statuses = drive(planner, starts, goal, steps, **more)
        jumps.append((abs(np.diff(np.concatenate([starts[None], actions]), axis=0)) / largest).max())
        return {
            "stays": (abs(joints[-last:] - goals).max((0, 2)) < 5).mean(),
            "arrived": (statuses[-1] == "arrived").mean(),
            "unfamiliar": (statuses == "unfamiliar").mean(),
            "goal refused": (statuses[0] == "stopped").mean(),
        }

    (starts, goals), moved = pairs(25, 5), {"gain": 0.8, "shift": 2}
    if options.shift:
        found = {
            "a moved camera": stays(starts, goals, observe(goals, shift=options.shift), shift=options.shift)
        }
        return print(json.dumps(found))
    found = {
        "25 steps off": stays(starts, goals, observe(goals)),
        "started at the goal, 10 s": stays(goals, goals, observe(goals), 300, 300),
        "dimmer and shifted": stays(starts, goals, observe(goals, **moved), **moved),
        "the same, with a goal from before": stays(starts, goals, observe(goals), **moved),
        "a state as the goal": stays(starts, goals, {"observation.state": goals}),
    }
    starts, goals = pairs(100, 80)
    found["over 80° off"] = stays(starts, goals, observe(goals), 200)
    _, actions, _ = drive(planner, starts[:20], observe(goals[:20]), 30, every=1, black=range(12, 30))
    found["on a black frame, °"] = float(abs(actions[12:] - actions[11]).max())
    joints, _, statuses = drive(planner, starts[:20], observe(goals[:20]), 60, every=1, freeze=12)
    found["held by a frozen camera"] = float((statuses[-1] == "unfamiliar").mean())
    found["motion after it froze, °"] = np.quantile(abs(joints[-1] - joints[11]).max(1), (0.5, 1)).tolist()
    found["largest jump, against the recordings'"] = float(max(jumps))
    return print(json.dumps(found, ensure_ascii=False))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("bundle")
    parser.add_argument("data")
    parser.add_argument("--seed", type=int, default=1, help="of the goals")
    parser.add_argument("--goals", type=int, default=100)
    parser.add_argument("--shift", type=int, default=0, help="only test cameras moved by this many pixels")
    parser.add_argument("--record", type=int, metavar="EPISODES", help="write the data, and test nothing")
    given = parser.parse_args()
    (record if given.record else main)(given)
