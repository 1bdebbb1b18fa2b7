"""How long MiniLM's forward pass pauses on a bare `Predictor()`: from cold, and after `warm_up`.

python scripts/benchmarks/bench_pauses.py [--device cpu] [--all-lengths]

Each case runs in a fresh process, with an empty tuning file and empty caches of builds. A length's pause is
the time of its first pass, less that of a repeat.
"""

import argparse
import logging
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import psutil
import pyopencl as cl

import mlgo
from mlgo.opencl.discovery import find_device

if TYPE_CHECKING:
    from encoder import Encoder, Parameters

EXAMPLES = Path(__file__).parents[2] / "examples/minilm"
WIDTH, HIDDEN, LAYERS, WORDS = 384, 1536, 6, 1000  # as MiniLM, but for the vocabulary, which no product sees
LENGTHS = range(1, 513)
COLD_LENGTHS = random.Random(0).sample(range(3, 129), 30)  # its tokenizer cuts a sentence at 128
EDGE_LENGTHS = [*range(1, 10), 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 129, 255, 256, 257, 511, 512]
SAMPLE_LENGTHS = sorted({*EDGE_LENGTHS, *random.Random(0).sample(LENGTHS, 15)})
TUNER_EXIT_S = 30


class Sweep(NamedTuple):
    pauses: dict[int, float]  # seconds, by length
    built: list[int]  # the lengths at which a file appeared in the caches
    messages: int
    children: int


def report(device: str | int | None = None, *, all_lengths: bool = False) -> None:
    """Print both cases' rows. `device` is as for `Predictor`."""
    options = ["--all-lengths"] * all_lengths + ([] if device is None else ["--device", str(device)])
    path = os.pathsep.join([str(EXAMPLES), *sys.path])
    for case in ("cold", "warm"):
        with tempfile.TemporaryDirectory(prefix="mlgo-pauses-") as folder:
            caches = {"XDG_CACHE_HOME": folder, "POCL_CACHE_DIR": f"{folder}/pocl"}
            environment = os.environ | caches | {"CUDA_CACHE_PATH": f"{folder}/nvidia", "PYTHONPATH": path}
            sys.stdout.flush()
            subprocess.run([sys.executable, __file__, "--case", case, *options], env=environment, check=True)


def row(what: str, figure: float, unit: str = "", target: str = "") -> None:
    digits = 2 if unit else 0
    print(f"{what:52}{figure:9.{digits}f} {unit:4} {target and f'target: {target}'}".rstrip())


def random_parameters() -> "Parameters":
    tables = {"word": WORDS, "position": max(LENGTHS), "token_type": 2}
    shapes = {f"embeddings.{kind}_embeddings": (rows, WIDTH) for kind, rows in tables.items()}
    shapes["embeddings.LayerNorm"] = (WIDTH,)
    for layer in (f"encoder.layer.{index}" for index in range(LAYERS)):
        for part in ("self.query", "self.key", "self.value", "output.dense"):
            shapes[f"{layer}.attention.{part}"] = WIDTH, WIDTH
        shapes[f"{layer}.intermediate.dense"] = WIDTH, HIDDEN
        shapes[f"{layer}.output.dense"] = HIDDEN, WIDTH
        shapes[f"{layer}.attention.output.LayerNorm"] = shapes[f"{layer}.output.LayerNorm"] = (WIDTH,)
    rng, parameters = np.random.default_rng(0), {}
    for name, shape in shapes.items():
        parameters[f"{name}.weight"] = 0.05 * rng.standard_normal(shape, np.float32)
        parameters[f"{name}.bias"] = 0.05 * rng.standard_normal(shape[-1], np.float32)
    return parameters


def cached_builds() -> set[str]:
    walk = os.walk(os.environ["XDG_CACHE_HOME"])  # which, unlike rglob, passes over a folder that vanishes
    return {f"{folder}/{name}" for folder, _, names in walk for name in names if "tuning.db" not in name}


def sweep(encoder: "Encoder", lengths: Sequence[int]) -> Sweep:
    def seconds(length: int) -> float:
        start = time.perf_counter()
        encoder(range(length)).get()
        return time.perf_counter() - start

    log = logging.getLogger("mlgo")
    log.setLevel(logging.INFO)
    log.addHandler(messages := BufferingHandler(capacity=sys.maxsize))
    pauses, built, children, files = {}, [], set(), cached_builds()
    for length in lengths:
        pauses[length] = seconds(length) - seconds(length)
        children.update(psutil.Process().children())
        if new := cached_builds() - files:
            built.append(length)
            files |= new
    return Sweep(pauses, built, len(messages.buffer), len(children))


def show_causes(found: Sweep, target: str) -> None:
    """The cold case shows that each of these can be seen on this driver."""
    slowest = max(found.pauses, key=found.pauses.__getitem__)
    row(f"  the longest pause, at length {slowest}", found.pauses[slowest], "s")
    row("  lengths that added to the caches of builds", len(found.built), target=target)
    if target and found.built:
        print("    which were", *found.built)
    row("  messages on the mlgo logger", found.messages, target=target)
    row("  child processes", found.children, target=target)


def run_case(case: str, device: str | None, all_lengths: bool) -> None:
    from encoder import Encoder  # `report` puts the examples on this process's path

    context = cl.Context([find_device(device)])
    queue = cl.CommandQueue(context)
    with mlgo.Predictor(device=device) as predictor:
        encoder = Encoder(predictor, queue, random_parameters())
        if case == "cold":
            found = sweep(encoder, COLD_LENGTHS)
            row(
                f"MiniLM from cold, pauses over {len(COLD_LENGTHS)} lengths",
                sum(found.pauses.values()),
                "s",
                "60",
            )
            show_causes(found, target="")
            return
        start = time.perf_counter()
        encoder.warm_up(LENGTHS)
        row(f"warm_up over lengths 1 to {max(LENGTHS)}", time.perf_counter() - start, "s")
        psutil.wait_procs(psutil.Process().children(), timeout=TUNER_EXIT_S)  # they end when idle
        found = sweep(encoder, LENGTHS if all_lengths else SAMPLE_LENGTHS)
        row(f"MiniLM after warm_up, pauses over {len(found.pauses)} lengths", sum(found.pauses.values()), "s")
        show_causes(found, target="0")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", help="a number from `mlgo devices`, cpu, gpu or part of a name")
    parser.add_argument("--all-lengths", action="store_true", help="after warm_up, try all 512, not a sample")
    parser.add_argument("--case", choices=("cold", "warm"), help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.case:
        run_case(arguments.case, arguments.device, arguments.all_lengths)
    else:
        report(arguments.device, all_lengths=arguments.all_lengths)


if __name__ == "__main__":
    main()
