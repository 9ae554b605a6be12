"""A small training's steps a second, alone and beside two processes that keep the cores busy.

python -m bench.busy [OPTION ...]      the options are `wmrt train lewm`'s
"""

import json
import statistics
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path


def rate(busy):
    with tempfile.TemporaryDirectory() as out, ExitStack() as stack:
        for _ in range(busy):
            process = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
            stack.callback(process.kill)
        options = [
            "--steps=160",
            "--set=run.log_every=20",
            "--set=refit.steps=0",
            f"--out={out}",
            *sys.argv[1:],
        ]
        subprocess.run(
            [sys.executable, "-m", "wmrt", "train", "lewm", *options], check=True, capture_output=True
        )
        lines = Path(out, "train-log/log.jsonl").read_text().splitlines()[1:]
        return statistics.harmonic_mean(json.loads(line)["run/steps_per_second"] for line in lines)


if __name__ == "__main__":
    alone, beside = rate(0), rate(2)
    print(f"{alone:.1f} steps/s alone, and {beside:.1f} beside them: {alone / beside:.1f}× slower")
