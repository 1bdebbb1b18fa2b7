"""The exported pick against `triton.autotune`, with examples/triton_matmul.py on an NVIDIA GPU.

    python scripts/benchmarks/bench_triton.py [--out FOLDER]

`mlgo tune` gets a fifth of the grid of some shapes. On others, its pick, autotune's winner and the best
single config are then timed afresh, side by side. m is anything up to 8,192, and n and k are the widths of
transformers' layers. By default autotune spends 125 ms on each config, which would make 100 shapes take ten
minutes. So it finds the winners with the example's timer, and has its own on a few shapes to show its pause.
"""

import argparse
import csv
import math
import multiprocessing
import os
import random
import runpy
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median

ROOT = Path(__file__).resolve().parents[2]
sys.path[:0] = str(ROOT), str(ROOT / "examples")

import torch  # noqa: E402
import triton  # noqa: E402
import triton_matmul as example  # noqa: E402

from mlgo import Problem  # noqa: E402
from mlgo.host import usable_cores  # noqa: E402
from mlgo.store.store import Store  # noqa: E402

WIDTHS = 256, 384, 512, 768, 1024, 1536, 2048, 2560, 3072, 4096, 5120, 5632, 8192, 11008, 14336
MOST_ROWS, MOST_FLOPS = 8192, 2**37
OPTIONS = "num_warps", "num_stages"
STARTED = time.monotonic()


def say(text: str) -> None:
    print(f"[{time.monotonic() - STARTED:3.0f} s] {text}", flush=True)


def draw(number: int, dtype: str, seed: int) -> list[Problem]:
    rng, problems = random.Random(seed), dict[Problem, None]()
    while len(problems) < number:
        problem = Problem(round(MOST_ROWS ** rng.random()), *rng.choices(WIDTHS, k=2), dtype=dtype)
        if problem.flops <= MOST_FLOPS:
            problems[problem] = None
    return rng.sample(list(problems), number)  # small m's run out, so the last drawn are unlike the first


def build(dtype: str, config: dict[str, int]) -> str:
    """Compile a config, or load it from Triton's disk cache. Returns its error, if any."""
    try:
        example.measure(Problem(100, 256, 256, dtype=dtype), config)
    except Exception as error:
        return f"{config}: {error}"
    return ""


def compile_all(dtype: str) -> None:
    with ProcessPoolExecutor(usable_cores(), multiprocessing.get_context("spawn")) as pool:
        errors = list(filter(None, pool.map(partial(build, dtype), example.candidates)))
    say(f"Compiled {len(example.candidates)} configs for {example.device}; {len(errors)} failed.")
    for error in errors[:3]:
        say(error)


def tune(problems: list[Problem], folder: Path, arguments: argparse.Namespace) -> None:
    rows = "".join(f"{p.m},{p.n},{p.k},{p.dtype}\n" for p in problems)
    (folder / "shapes.csv").write_text(f"m,n,k,dtype\n{rows}")
    grid = len(problems) * len(example.candidates)
    command = ["mlgo", "tune", "shapes.csv", "--bench", example.__file__, "--budget", arguments.budget]
    command += ["--max-measurements", str(math.floor(grid * arguments.share))]
    say(" ".join(command))
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-m", *command], cwd=folder, env=environment, check=True)
    with Store(folder / "timings.db") as store:
        cells = sum(map(len, store.table(list(store.setups())[-1]).times.values()))
    say(f"CELLS TIMED: {cells:,} of {grid:,}, {cells / grid:.1%} of the grid (target: a fifth or fewer).")


def autotuned(**options: object) -> triton.runtime.Autotuner:
    configs = [
        triton.Config({k: v for k, v in c.items() if k not in OPTIONS}, **{k: c[k] for k in OPTIONS})
        for c in example.candidates
    ]
    return triton.autotune(configs, key=["m", "n", "k"], **options)(example.kernel)


def first_call_ms(problem: Problem, multiply) -> float:
    a, b, *_ = example.operands(problem)
    torch.cuda.synchronize()
    started = time.perf_counter()
    multiply(a, b)
    torch.cuda.synchronize()
    return 1000 * (time.perf_counter() - started)


def show_pauses(problems: list[Problem], pick, default_shapes: int) -> None:
    def picked(dtype, a, b):
        example.matmul(a, b, pick(a.shape[1], b.shape[2], a.shape[2], dtype=dtype))

    ours = [first_call_ms(p, partial(picked, p.dtype)) for p in problems]
    say(f"FIRST CALL with pick, the product included: median {median(ours):.2f} ms, most {max(ours):.2f} ms.")
    multiply = partial(example.matmul, config={}, kernel=autotuned())
    theirs = ", ".join(f"{first_call_ms(p, multiply):,.0f}" for p in problems[:default_shapes])
    say(f"FIRST CALL with triton.autotune as it comes, on {default_shapes} of those shapes: {theirs} ms.")


def autotune_times(problems: list[Problem]) -> dict[Problem, list[float]]:
    """The time that autotune saw for each config, in microseconds. Its winner has the least."""

    def do_bench(run, quantiles) -> list[float]:
        run()
        return [example.device_time(run) / 1000] * len(quantiles)

    tuner = autotuned(do_bench=do_bench)
    times = {}
    for problem in problems:
        example.matmul(*example.operands(problem)[:2], {}, kernel=tuner)
        times[problem] = [1000 * tuner.configs_timings[config][0] for config in tuner.configs]
        assert tuner.configs[least(times[problem])] is tuner.best_config
        if len(times) % 25 == 0:
            say(f"autotune has done {len(times)} shapes.")
    return times


def least(values: list[float]) -> int:
    return values.index(min(values))


def retime(problem: Problem, rivals: dict[str, int], rounds: int, rng: random.Random) -> dict[str, float]:
    """In shuffled rounds. Rivals that are the same config share their timings."""
    times: dict[int, list[float]] = {index: [] for index in rivals.values()}
    for _ in range(rounds):
        for index in rng.sample(list(times), len(times)):
            times[index].append(example.measure(problem, example.candidates[index]))
    return {name: median(times[index]) for name, index in rivals.items()}


def compare(problems: list[Problem], pick, folder: Path, arguments: argparse.Namespace) -> None:
    seen = autotune_times(problems)
    with open(folder / "autotune.csv", "w", newline="") as file:
        cells = ((*p.shape, p.dtype, i, time_us) for p, row in seen.items() for i, time_us in enumerate(row))
        csv.writer(file).writerows([(*"mnkb", "dtype", "candidate", "time_us"), *cells])
    single = least([geometric_mean(column) for column in zip(*seen.values(), strict=True)])
    rng, rows = random.Random(arguments.seed), []
    for p in problems:
        picked = example.candidates.index(pick(p.m, p.n, p.k, dtype=p.dtype))
        rivals = {"autotune": least(seen[p]), "pick": picked, "single": single}
        rows.append(retime(p, rivals, arguments.rounds, rng))
    say(f"On {len(problems)} unseen shapes, re-timed, as a share of the speed of autotune's winner:")
    for name, title in ("pick", "PICK (target: 97 %)"), ("single", "BEST SINGLE CONFIG, in hindsight"):
        shares = sorted(row["autotune"] / row[name] for row in rows)
        total = sum(row["autotune"] for row in rows) / sum(row[name] for row in rows)
        say(
            f"{title}: geometric mean {geometric_mean(shares):.1%}, by total time {total:.1%}, "
            f"median {median(shares):.1%}, worst {shares[0]:.1%}."
        )
    say(f"That single config is {example.candidates[single]}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--out", type=Path, help="keep the store, pick.py and the report here")
    parser.add_argument("--train", type=int, default=800, help="shapes to tune on")
    parser.add_argument("--unseen", type=int, default=100, help="shapes to compare on")
    parser.add_argument("--share", type=float, default=0.2, help="of the grid, that tune may measure")
    parser.add_argument("--budget", default="110s", help="for tune")
    parser.add_argument("--pauses", type=int, default=2, help="shapes on which autotune has its default")
    parser.add_argument("--rounds", type=int, default=7, help="of the final timing")
    parser.add_argument("--dtype", default="f16")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--tuned", action="store_true", help="skip tune, and take the pick.py in --out")
    arguments = parser.parse_args()

    problems = draw(arguments.train + arguments.unseen, arguments.dtype, arguments.seed)
    unseen, train = problems[: arguments.unseen], problems[arguments.unseen :]
    compile_all(arguments.dtype)
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.out or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        if not arguments.tuned:
            tune(train, folder, arguments)
        pick = runpy.run_path(str(folder / "pick.py"))["pick"]
        for config in example.candidates:
            build(arguments.dtype, config)
        show_pauses(unseen, pick, arguments.pauses)
        compare(unseen, pick, folder, arguments)


if __name__ == "__main__":
    main()
