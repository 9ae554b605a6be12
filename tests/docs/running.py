"""Running a page's examples, with less data and fewer steps than they ask for."""

import re
from pathlib import Path

from PIL import Image

from tests.commands import wmrt
from tests.docs.pages import blocks
from tests.models import images
from wmrt.runtime.backends import why_unavailable

SHORTER = {
    "demo": ["--episodes=20", "--steps=2", "--scenarios=2"],
    "train": ["--steps=2"],
    "fit": ["--steps=2"],
    "eval success": ["--scenarios=2"],
    "tune": ["--scenarios=2"],
    "bench": ["--envs=1", "--seconds=0", "--samples=32", "--iterations=1"],
    "collect": ["--episodes=12"],
}


def run(page, names, adapt=list, edits=None, command=wmrt):
    """Run a page's examples in order, after `edits` of their text and with `adapt`ed arguments.

    A Python block that begins `# name.py` is saved under that name.
    """
    examples = [each for each in blocks(page) if each.runs]
    for old, new in (edits or {}).items():
        assert any(old in each.code for each in examples), old
        examples = [each._replace(code=each.code.replace(old, new)) for each in examples]
    for block in examples:
        if name := re.match(r"# (\w+\.py)\n", block.code):
            Path(name[1]).write_text(block.code, "utf-8")
        elif block.language == "python":
            exec(compile(block.code, page, "exec"), names)
        for arguments in block.commands("wmrt"):
            command(*adapt(arguments))
    return names


def shortened(arguments):
    line = " ".join(arguments)
    extra = [option for command, options in SHORTER.items() if line.startswith(command) for option in options]
    given = {each.partition("=")[0] for each in arguments}
    return [
        *arguments,
        *(each for each in extra if each.partition("=")[0] not in given),
        *["--backend=cpu"] * bool(re.search(r"--engine \S+\.trt", line) and why_unavailable("tensorrt")),
    ]


def with_images():
    obs, goal = images(2, size=64)
    Image.fromarray(obs).save("obs.png")
    Image.fromarray(goal).save("goal.png")
    return {"obs": obs, "goal": goal}
