"""The bench files of examples/."""

import ctypes.util
import re
import runpy
import shutil
import subprocess
from pathlib import Path

import pytest

import mlgo

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples"

needs_cc = pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler")


def shell(command):
    return subprocess.run(command, shell=True, check=True, capture_output=True, text=True).stdout


@needs_cc
def test_the_c_kernel_gets_a_pick_whose_every_choice_runs(write):
    tuned = mlgo.tune(EXAMPLES / "shapes.csv", bench=EXAMPLES / "blocked.py", budget=2, output="pick.h")
    assert set(tuned.timings.status) == {"ok", "invalid"}
    shapes = tuned.timings[["m", "n", "k"]].drop_duplicates().to_numpy().tolist()
    calls = "".join(f"puts(pick_labels[pick({m}, {n}, {k}, 1)]);" for m, n, k in shapes)
    write(f'#include <stdio.h>\n#include "pick.h"\nint main(void) {{ {calls} }}', "main.c")
    labels = shell("cc -std=c99 -Wall -Werror main.c -o main && ./main").splitlines()
    for (_, n, _), label in zip(shapes, labels, strict=True):
        assert n % int(re.search(r"'columns': (\d+)", label)[1]) == 0


@pytest.mark.skipif(not ctypes.util.find_library("clblast"), reason="CLBlast (libclblast1) is not installed")
def test_clblast_takes_the_parameters_of_every_candidate():
    """No product is run, since PoCL takes half a minute to build each of CLBlast's programs."""
    example = runpy.run_path(EXAMPLES / "clblast.py")
    for candidate in example["candidates"]:
        example["override"](candidate)
    with pytest.raises(RuntimeError, match="The override gave status"):
        example["override"]({"XgemmDirect": {"WGD": 8}})
