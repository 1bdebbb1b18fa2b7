"""Whether the file that `tune` writes with the agent beats no file, on real ACL.

    python scripts/benchmarks/bench_agent.py NETWORK --acl DIR --ip g710 g71 --budget 90s 5m [--ssh HOST]

NETWORK is a suite or an absolute path. Each run starts from nothing, the agent's own compile included. A new
agent then loads both files and runs every layer.
"""

import argparse
import contextlib
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from mlgo.acl.files import parse_work_groups
from mlgo.benches.acl import compiler, jobs
from mlgo.benches.acl.agent import Agent, Kernel, config_of, multiply
from mlgo.benches.acl.shell import Shell, transport
from mlgo.cli.terminal import print_table
from mlgo.gemm.config import Candidate, clamp
from mlgo.options import HEURISTICS, WORK_GROUPS, ShapeOptions
from mlgo.shapes.workload import load_workload
from mlgo.store.workload import Workload
from mlgo.trees.load import load_trees


@contextlib.contextmanager
def from_nothing() -> Iterator[None]:
    """A new working folder and, on this machine, a new cache."""
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        os.environ["XDG_CACHE_HOME"] = folder
        yield


def workload(arguments: argparse.Namespace, ip: str) -> Workload:
    return load_workload(
        ShapeOptions(
            sources=[arguments.network], dims=arguments.dim, dtypes=arguments.dtype, reader="acl", ip=ip
        )
    )


def tune(arguments: argparse.Namespace, ip: str) -> Iterator[list[object]]:
    flags = ["--acl", arguments.acl, "--ip", ip, *(["--ssh", arguments.ssh] if arguments.ssh else [])]
    flags += [*(f"--dim={dim}" for dim in arguments.dim), *(f"--dtype={dtype}" for dtype in arguments.dtype)]
    for budget in arguments.budget:
        with from_nothing():
            command = [
                sys.executable,
                "-m",
                "mlgo",
                "tune",
                arguments.network,
                *flags,
                "--budget",
                budget,
                "--json",
            ]
            started = time.monotonic()
            (verdict,) = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
            seconds = f"{time.monotonic() - started:.0f} s"
            yield [ip, budget, seconds, said(verdict), said(verdict["unseen"]), *deployed(arguments, ip)]


def said(race: dict | None) -> str:
    if not race or race["reason"]:
        return race["reason"] if race else "-"
    return f"{race['verdict']}, {race['gain']:.2f}x ({race['low']:.2f} to {race['high']:.2f})"


def deployed(arguments: argparse.Namespace, ip: str) -> tuple[str, int | str]:
    """How many layers run the file's kernels, and how many work-group sizes the table lacks."""
    if not Path(WORK_GROUPS).exists():
        return "-", "-"
    file, table = HEURISTICS.read_text(), Path(WORK_GROUPS).read_text()
    (trees,) = load_trees(HEURISTICS).choosers
    layers, obeyed, misses = workload(arguments, ip).layers, 0, set()
    with contextlib.closing(Shell(transport(ssh=arguments.ssh, adb=None), arguments.acl)) as shell:
        agent = Agent(shell, compiler.compile_once(shell), ip, None)

        def ask(verb: str, job: jobs.Job) -> tuple[Kernel | None, dict]:
            answer = agent.ask(verb, job.fields | {"work_groups": jobs.as_word(table)}, 600, math.inf)
            return multiply(Kernel(**kernel) for kernel in answer["kernels"]), answer

        for layer, problem in layers:
            function = jobs.layer_function(layer)
            ran, answer = ask("time", jobs.Job(function, file))
            misses |= parse_work_groups(answer["work_groups"]).keys() - parse_work_groups(table).keys()
            if problem and (config := Candidate(trees.choose(problem)).config):
                obeyed += config_of(ran) == clamp(config, problem)
            else:
                obeyed += ran == ask("plan", jobs.Job(function))[0]
    return f"{obeyed} of {len(layers)}", len(misses)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("network")
    parser.add_argument("--acl", required=True, help="an installation")
    parser.add_argument("--ssh")
    parser.add_argument("--ip", nargs="+", default=["g710", "g71"])
    parser.add_argument("--budget", nargs="+", default=["90s", "5m"])
    parser.add_argument("--dim", action="append", default=[])
    parser.add_argument("--dtype", action="append", default=[])
    arguments = parser.parse_args()
    header = ["target", "budget", "took", "its layers", "unseen shapes", "obeyed", "misses"]
    print_table(header, [row for ip in arguments.ip for row in tune(arguments, ip)])


if __name__ == "__main__":
    main()
