"""The bench files of examples/."""

import ctypes.util
import re
import runpy
import shutil
import subprocess
from itertools import product
from pathlib import Path

import pytest

import mlgo

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples"

needs_cc = pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler")


def shell(command):
    return subprocess.run(command, shell=True, check=True, capture_output=True, text=True).stdout


@needs_cc
def test_the_c_kernel_is_dispatched_through_the_struct_and_every_choice_runs():
    tuned = mlgo.tune(EXAMPLES / "shapes.csv", bench=EXAMPLES / "blocked.py", budget=8, output="pick.h")
    assert set(tuned.timings.status) == {"ok", "invalid"}
    shell(f"cc -std=c99 -Wall -Werror -I. {EXAMPLES / 'blocked_main.c'} -o product")
    widths = set()
    for m, n, transposed in product((3, 50, 77), (33, 40, 48, 64), (0, 1)):
        _, columns, last = map(int, re.findall(r"\d+", shell(f"./product {m} {n} 128 {transposed}")))
        assert (n % columns, last) == (0, 2 * 128)
        widths.add((columns, transposed))
    assert max(widths) > (4, 1)


@pytest.mark.skipif(not ctypes.util.find_library("clblast"), reason="CLBlast (libclblast1) is not installed")
def test_clblast_takes_the_parameters_of_every_candidate():
    """No product is run, since PoCL takes half a minute to build each of CLBlast's programs."""
    example = runpy.run_path(EXAMPLES / "clblast.py")
    for candidate in example["candidates"]:
        example["override"](candidate)
    with pytest.raises(RuntimeError, match="The override gave status"):
        example["override"]({"XgemmDirect": {"WGD": 8}})
