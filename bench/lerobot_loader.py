"""Shuffled clips a second from a LeRobot folder: wmrt's loader beside lerobot's, on the same cores.

    python -m bench.lerobot_loader FOLDER --peer-python ENV/bin/python

lerobot pins its own torch, so it runs in an environment of its own. It reads only version 3 folders. A clip
is 4 frames of every camera, 5 steps apart, at 64 px, with its actions.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from itertools import count

BATCH, SIZE, SECONDS = 32, 64, 8


def rate(batches):
    next(batches)
    began, clips = time.perf_counter(), 0
    while time.perf_counter() - began < SECONDS:
        next(batches)
        clips += BATCH
    return clips / (time.perf_counter() - began)


def lerobot(folder):
    from lerobot.datasets.lerobot_dataset import LeRobotDataset, LeRobotDatasetMetadata
    from torch.utils.data import DataLoader
    from torchvision.transforms import v2

    meta = LeRobotDatasetMetadata("local/recordings", folder)
    steps = dict.fromkeys(meta.camera_keys, range(0, 20, 5)) | {"action": range(15)}
    times = {name: [step / meta.fps for step in each] for name, each in steps.items()}
    clips = LeRobotDataset(
        "local/recordings",
        folder,
        delta_timestamps=times,
        tolerance_s=1,
        image_transforms=v2.Resize((SIZE, SIZE)),
    )
    workers = len(os.sched_getaffinity(0))
    print(
        rate(
            iter(DataLoader(clips, BATCH, shuffle=True, num_workers=workers, multiprocessing_context="fork"))
        )
    )


def main(options):
    import numpy as np

    from wmrt.data import open_dataset
    from wmrt.data.clips import Clips
    from wmrt.data.inputs import Inputs
    from wmrt.spec import Architecture, Spec

    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    theirs = float(
        subprocess.check_output([options.peer_python, __file__, options.folder], env=offline).split()[-1]
    )
    with tempfile.TemporaryDirectory() as os.environ["WMRT_CACHE"]:
        began, dataset = time.perf_counter(), open_dataset(options.folder)
        sizes = Architecture(image_size=SIZE, patch_size=4)
        spec = Spec(architecture=sizes, cameras=dataset.cameras, actions=dataset.action_space())
        clips = Clips(
            Inputs(dataset, spec), np.arange(len(dataset.lengths)), spec.actions, length=4, frameskip=5
        )
        first = time.perf_counter() - began
        ours = rate(clips.read(clips.draw(0, step, BATCH)) for step in count())
    print(f"lerobot: {theirs:,.0f} clips/s. wmrt: {ours:,.0f}, which is {ours / theirs:,.0f}×.")
    print(f"wmrt's first pass, which decodes each video once, took {first:.1f} s.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder")
    parser.add_argument("--peer-python", help="without it, this process is lerobot's side")
    given = parser.parse_args(sys.argv[1:])
    main(given) if given.peer_python else lerobot(given.folder)
