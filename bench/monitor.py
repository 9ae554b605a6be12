"""The input monitor's false alarms and detection rates on a dataset. It needs no trained model.

    python bench/monitor.py recordings [--action-types position] [--cameras-only] [--seed 1]

The monitor is calibrated as for the `compact` preset, without a fifth of the episodes. Each of those is
replayed as it was recorded, and then with one fault. An image fault is applied to every tenth frame. An
input freezes a third of the way through the episode, while the recorded commands go on.
"""

import argparse
import json
from time import process_time

import numpy as np
import torch

import wmrt
from wmrt.calibrate.action_types import resolve_action_types
from wmrt.calibrate.latents import Encoding
from wmrt.calibrate.motion import fit_motion
from wmrt.calibrate.names import with_dimension_names
from wmrt.calibrate.thresholds import fit_thresholds
from wmrt.data import open_dataset
from wmrt.data.inputs import vector_of
from wmrt.model.checkpoint import Checkpoint
from wmrt.model.lewm import LeWM
from wmrt.runtime.control.monitor import InputMonitor
from wmrt.spec import Spec
from wmrt.train.presets import preset_recipe

# Each transform of a frame, with a word that the reported cause should have.
IMAGE_FAULTS = {
    "BGR": (lambda frame: frame[..., ::-1], "BGR"),
    "rotated by 180°": (lambda frame: frame[::-1, ::-1], "upside down"),
    "flipped vertically": (lambda frame: frame[::-1], "vertically"),
    "mirrored": (lambda frame: frame[:, ::-1], "mirrored"),
    "black": (np.zeros_like, ""),
}


def replay(calibration, frames, readings, actions):
    """Return the anomaly of each step."""
    monitor = InputMonitor(*calibration)
    commands = [None, *actions[:-1]]
    return [
        monitor.check_observation({"frames": frames[step], "vectors": readings[step]}, command, step)
        for step, command in enumerate(commands)
    ]


def measure_ordinary_steps(calibration, episodes):
    monitor = InputMonitor(*calibration)
    start_time = process_time()
    anomalies = [anomaly for episode in episodes for anomaly in replay(calibration, *episode)]
    microseconds = 1e6 * (process_time() - start_time) / len(anomalies)
    refused_count = 0
    for frames, readings, _ in episodes:
        for frame, reading in zip(frames, readings, strict=True):
            try:
                monitor.check_goal({"frames": frame, "vectors": reading})
            except wmrt.Error:
                refused_count += 1
    return {
        "steps": len(anomalies),
        "unfamiliar": sum(map(bool, anomalies)),
        "refused as goals": refused_count,
        "microseconds a step": round(microseconds),
    }


def measure_image_fault(calibration, episodes, camera, transform, word):
    anomalies = []
    for frames, readings, actions in episodes:
        changed = frames[::10].copy()
        changed[:, camera] = [transform(frame) for frame in frames[::10, camera]]
        anomalies += replay(calibration, changed, readings[::10], [None] * len(actions[::10]))
    named = [bool(anomaly) and word in anomaly.format_cause() for anomaly in anomalies]
    return {"noticed": round(np.mean([bool(x) for x in anomalies]), 3), "named": round(np.mean(named), 3)}


def measure_freeze(calibration, episodes, array_index, columns):
    delays = []
    for episode in episodes:
        arrays = [array.copy() for array in episode]
        start = len(arrays[0]) // 3
        arrays[array_index][start:, columns] = arrays[array_index][start, columns]
        delays += np.flatnonzero([bool(x) for x in replay(calibration, *arrays)[start:]])[:1].tolist()
    median = float(np.median(delays)) if delays else None
    return {"noticed": f"{len(delays)} of {len(episodes)}", "median steps": median}


def calibrate(dataset, episodes, options):
    """Return an encoding whose spec is calibrated on `episodes`, and the calibrated arrays."""
    recipe = preset_recipe("lewm", "compact")
    held_out, training = np.split(episodes, [max(1, len(episodes) // 10)])
    sensors = [dataset.state] if dataset.state and not options.cameras_only else []
    spec = Spec(
        architecture=recipe.model,
        cameras=tuple(dataset.cameras),
        vectors=tuple(vector_of(dataset, name, training) for name in sensors),
        actions=dataset.action_space(training),
    )
    spec = with_dimension_names(spec, dataset)
    encoding = Encoding(Checkpoint(spec, LeWM.of(spec).eval()), dataset, torch.device("cpu"), few=True)
    resolved = resolve_action_types(dataset, options.action_types, task=dataset.task)
    resolved.require_known()
    motion, arrays = fit_motion(encoding, training, resolved.types)
    encoding.spec = spec.model_copy(update={"motion": motion})
    thresholds, monitor_arrays = fit_thresholds(encoding, training, held_out, recipe.augment, arrays)
    encoding.spec = encoding.spec.model_copy(update={"familiar": thresholds})
    return encoding, arrays | monitor_arrays


def main(options):
    dataset = open_dataset(options.data)
    order = np.random.default_rng(options.seed).permutation(len(dataset.lengths))
    tested, calibrated = np.split(order, [len(order) // 5])
    encoding, arrays = calibrate(dataset, calibrated, options)
    spec = encoding.spec
    calibration = (spec, arrays)
    episodes = []
    for index in tested:
        rows = dataset.starts(0, [index])
        frames, readings = encoding.inputs.read(rows)
        frames = frames.reshape(len(rows), len(spec.cameras), *spec.frame_shape[-3:])
        episodes.append((frames, readings, dataset.actions[rows]))

    results = {"as recorded": measure_ordinary_steps(calibration, episodes)}
    for camera, name in enumerate(spec.cameras):
        for fault, (transform, word) in IMAGE_FAULTS.items():
            results[f"{name}, {fault}"] = measure_image_fault(calibration, episodes, camera, transform, word)
        results[f"{name}, frozen"] = measure_freeze(calibration, episodes, 0, camera)
    if spec.vectors:
        results["sensors, frozen"] = measure_freeze(calibration, episodes, 1, slice(None))
        busiest = np.mean([readings.std(0) for _, readings, _ in episodes], 0).argmax()
        results[f"sensor dimension {busiest}, frozen"] = measure_freeze(calibration, episodes, 1, busiest)
    for name, result in results.items():
        print(name, json.dumps(result))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("--action-types", help="as for `wmrt fit`")
    parser.add_argument("--cameras-only", action="store_true", help="leave out a LeRobot set's state")
    parser.add_argument("--seed", type=int, default=1, help="of the split")
    main(parser.parse_args())
