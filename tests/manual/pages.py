"""Reads the manual's pages, and does what their code blocks say.

A block with a file's name after its language is saved under that name. An `sh` block holds commands. A
`console` block holds commands after `$ `, each followed by what it prints, with `...` for anything. A `text`
block is a sample of what one device printed.
"""

import re
import subprocess
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
PAGES = [
    ROOT / "README.md",
    *sorted(ROOT.glob("docs/*.md")),
    *(ROOT / folder / "README.md" for folder in ("datasets", "examples", "examples/minilm", "models")),
]


class Block(NamedTuple):
    language: str
    name: str
    text: str


def read(page):
    return (ROOT / page).read_text()


def blocks(text, language=None):
    found = map(Block._make, re.findall(r"^```(\w*) ?(\S*)\n(.*?)^```", text, re.DOTALL | re.MULTILINE))
    return [block for block in found if language in (None, block.language)]


def shell(command):
    """All that it prints, in order."""
    done = subprocess.run(command, shell=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert done.returncode == 0, f"{command}\n{done.stdout}"
    assert "MlgoWarning" not in done.stdout
    return done.stdout


def follow(steps, *, figures=True):
    """Does all that these blocks say but install. Returns what was printed.

    Without `figures`, any number matches.
    """
    printed = ""
    for block in steps:
        if block.name:
            Path(block.name).write_text(block.text)
        elif block.language == "sh":
            printed += "".join(shell(line) for line in block.text.splitlines() if " install " not in line)
        elif block.language == "console":
            for step in re.split(r"^\$ ", block.text, flags=re.MULTILINE)[1:]:
                command, _, shown = step.partition("\n")
                printed += (output := shell(command))
                output = re.sub(r"^Next: .*\n", "", output, flags=re.MULTILINE)
                assert _matches(shown, output, figures), f"{command} printed:\n{output}"
    return printed


def wording(text):
    """Its lines, without their figures, labels and alignment."""
    text = re.sub(r"py:\{.*\}|[a-z-]+\[[\d ]+\]", "0", text).replace("most often ", "")
    return [" ".join(line.split()) for line in re.sub(r"\d([\d.,]*\d)?( [um]s)?", "0", text).splitlines()]


def _matches(shown, output, figures):
    shown, output = (" ".join(text.split() if figures else wording(text)) for text in (shown, output))
    pattern = ".*".join(re.escape(part.strip()) for part in shown.split("..."))
    return re.fullmatch(pattern, output.strip())
