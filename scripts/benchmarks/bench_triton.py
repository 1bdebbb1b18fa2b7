"""Picks against `triton.autotune`, on flash-linear-attention unedited. It needs a GPU and `fla-core`.

    python scripts/benchmarks/bench_triton.py [--out FOLDER] [STEP...]

Each step is a process with an empty Triton cache, and keeps what it found in the folder.

  tune      `mlgo tune --triton` on a program: `chunk_gla` forward and backward, and `matmul` on 300 shapes
  autotune  the same program as Triton runs it, and then `matmul` on 24 new shapes
  picks     `chunk_gla` and the new shapes after `picks.install()`; then both sides' configs, timed afresh

m is anything up to 8,192, and n and k are the widths of transformers' layers.
"""

import argparse
import json
import os
import random
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import geometric_mean, median

ROOT = Path(__file__).resolve().parents[2]
STEPS = "tune", "autotune", "picks"
WIDTHS = 256, 384, 512, 768, 1024, 1536, 2048, 2560, 3072, 4096, 5120, 5632, 8192, 11008, 14336
MOST_ROWS, MOST_FLOPS = 8192, 2**37
TUNED, NEW, ROUNDS = 300, 24, 5
ATTENTION = 1, 1024, 4, 64  # batch, length, heads, head size


def shapes(seed):
    """Those to tune on, and the new ones."""
    draw, found = random.Random(seed), {}
    while len(found) < TUNED + NEW:
        m, (n, k) = round(MOST_ROWS ** draw.random()), draw.choices(WIDTHS, k=2)
        if 2 * m * n * k <= MOST_FLOPS:
            found[m, n, k] = None
    mixed = draw.sample(list(found), len(found))
    return mixed[:TUNED], mixed[TUNED:]


def seconds_of(work):
    import torch

    torch.cuda.synchronize()
    started = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return time.perf_counter() - started


def attention(results_file):
    """The seconds of one pass, forward and backward. It saves the output and the gradients."""
    import torch
    from fla.ops.gla import chunk_gla

    torch.manual_seed(0)
    q, k, v, gate, slope = (torch.randn(ATTENTION, device="cuda", dtype=torch.bfloat16) for _ in range(5))
    inputs = [x.requires_grad_() for x in (q, k, v, torch.nn.functional.logsigmoid(gate))]
    results = []

    def one_pass():
        output, _ = chunk_gla(*inputs)
        results.extend([output.detach(), *torch.autograd.grad(output, inputs, slope)])

    seconds = seconds_of(one_pass)
    torch.save(results, results_file)
    return seconds


def product(m, n, k):
    """A function that launches fla's matmul on operands of this shape."""
    import torch
    from fla.ops.utils.matmul import matmul

    a, b = (torch.randn(size, device="cuda", dtype=torch.float16) for size in ((m, k), (k, n)))
    return lambda: matmul(a, b)


def autotuner():
    from fla.ops.utils.matmul import matmul_kernel

    return matmul_kernel.fn  # under its heuristics


def first_calls(sizes):
    """The seconds of each shape's first call, and the place of the config that it took."""
    kernel = autotuner()
    return [(seconds_of(product(*size)), kernel.configs.index(kernel.best_config)) for size in sizes]


def retimed(size, draw):
    """Each config's median time. A CUDA graph keeps the host out of it, and `do_bench` clears the cache."""
    import torch
    from triton.testing import do_bench

    kernel, launch, graphs = autotuner(), product(*size), {}
    (key,) = (key for key in kernel.cache if key[:3] == size)
    for place, config in enumerate(kernel.configs):
        kernel.cache[key] = config
        launch()
        with torch.cuda.graph(graphs.setdefault(place, torch.cuda.CUDAGraph())):
            launch()
    times = {place: [] for place in graphs}
    for _ in range(ROUNDS):
        for place in draw.sample(list(graphs), len(graphs)):
            times[place].append(do_bench(graphs[place].replay, warmup=1, rep=5, return_mode="median"))
    return [median(times[place]) for place in graphs]


def program(step, seed):
    """What a step's process does."""
    import torch
    import triton.testing

    (tuned, new), found = shapes(seed), {"device": torch.cuda.get_device_name()}
    if step == "picks":
        sys.path.insert(0, ".")
        import picks

        picks.install()
    timed, do_bench = [], triton.testing.do_bench
    triton.testing.do_bench = lambda *args, **kwargs: timed.append(1) or do_bench(*args, **kwargs)
    found["attention_s"] = attention(f"{step}.pt")
    if step != "picks":
        first_calls(tuned)
        found["ended"] = time.time()
    if step != "tune":
        found["new"] = first_calls(new)
    found["timed"] = len(timed)
    if step == "picks":
        found["times"] = [retimed(size, random.Random(seed)) for size in new]
    Path(f"{step}.json").write_text(json.dumps(found))


def run(step, folder, seed):
    command = [sys.executable, __file__, "--program", step, "--seed", str(seed)]
    if step == "tune":
        command = [sys.executable, "-m", "mlgo", "tune", "--triton", shlex.join(command)]
    with tempfile.TemporaryDirectory() as cache:
        paths = os.pathsep.join([str(ROOT), os.getenv("PYTHONPATH", "")])
        started, variables = time.time(), {"TRITON_CACHE_DIR": cache, "PYTHONPATH": paths}
        subprocess.run(command, cwd=folder, env=os.environ | variables, check=True)
    found = json.loads((file := folder / f"{step}.json").read_text())
    found["seconds"] = (found["ended"] if step == "autotune" else time.time()) - started
    file.write_text(json.dumps(found))
    print(f"{step} on {found['device']}: {found['seconds']:.0f} s; chunk_gla {found['attention_s']:.1f} s")


def compare(folder):
    import torch

    tune, theirs, ours = (json.loads((folder / f"{step}.json").read_text()) for step in STEPS)
    pauses = [1000 * median(seconds for seconds, _ in side["new"]) for side in (theirs, ours)]
    print("A new shape's first call, median: autotune {:.0f} ms, picks {:.1f} ms.".format(*pauses))
    print(f"Configs timed: autotune {theirs['timed']:,}, picks {ours['timed']} (target: none).")

    winners, picked = (
        [row[place] for row, (_, place) in zip(ours["times"], side["new"], strict=True)]
        for side in (theirs, ours)
    )
    single = min(zip(*ours["times"], strict=True), key=geometric_mean)
    for name, times in ("The picks (target: 97 %)", picked), ("The best single config, in hindsight", single):
        shares = [winner / time for winner, time in zip(winners, times, strict=True)]
        print(
            f"{name}: {geometric_mean(shares):.1%} of the speed of autotune's winners; "
            f"by total time {sum(winners) / sum(times):.1%}; at worst {min(shares):.1%}."
        )

    passes = theirs["attention_s"], ours["attention_s"]
    print("chunk_gla's first pass: autotune {:.0f} s, picks {:.1f} s (target: 25 s).".format(*passes))
    for step in "tune", "picks":
        pairs = zip(torch.load(folder / f"{step}.pt"), torch.load(folder / "autotune.pt"), strict=True)
        gap = max(float((a.float() - b.float()).norm() / b.float().norm()) for a, b in pairs)
        print(f"Its output and gradients under {step} differ from autotune's by {gap:.2g}, relatively.")
    share = tune["seconds"] / theirs["seconds"]
    print(
        f"Tuning: Triton {theirs['seconds']:.0f} s, mlgo {tune['seconds']:.0f} s, {share:.0%} (target: 33 %)."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("steps", nargs="*", metavar="STEP", help="by default, all")
    parser.add_argument("--out", type=Path, default=Path("triton-benchmark"))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--program", choices=STEPS, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.program:
        program(arguments.program, arguments.seed)
        return
    arguments.out.mkdir(parents=True, exist_ok=True)
    for step in arguments.steps or STEPS:
        run(step, arguments.out, arguments.seed)
    if all((arguments.out / f"{step}.json").exists() for step in STEPS):
        compare(arguments.out)


if __name__ == "__main__":
    main()
