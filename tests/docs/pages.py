"""The examples in the README and the docs."""

import re
import shlex
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]


class Block(NamedTuple):
    language: str
    code: str
    runs: bool  # false after a `<!-- not run: reason -->` line

    def commands(self, program):
        """The arguments of each line that calls `program`."""
        lines = self.code.replace("\\\n", " ").splitlines() if self.language == "sh" else []
        return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith(f"{program} ")]


def blocks(page):
    found = re.findall(
        r"^(<!-- not run[^\n]*\n)?```(\w*)\n(.*?)^```", (ROOT / page).read_text("utf-8"), re.M | re.S
    )
    return [Block(language, code, not skipped) for skipped, language, code in found]
