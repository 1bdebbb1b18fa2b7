"""What the commands add for a Triton program: its benches, and the race against autotune."""

import math
import random
import time
from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace

from mlgo.benches.base import Bench, DeviceLostError, Request
from mlgo.benches.triton.bench import TritonBench, benches_of
from mlgo.benches.triton.program import Program
from mlgo.collect.progress import Listener
from mlgo.collect.race import Lineup, Race
from mlgo.collect.recorder import heat
from mlgo.errors import MlgoError
from mlgo.gemm.config import Candidate
from mlgo.gemm.problem import Problem
from mlgo.options import BUDGET_S, CollectOptions, VerifyOptions
from mlgo.store.verdicts import FEWEST_KEYS, AgainstAutotune, RaceResult, Stop
from mlgo.text import count
from mlgo.trees.entry import Entry

_PROGRAM_S = 600.0  # with no budget
_PROGRAM_SHARE = 2 / 3  # of a budget
_LEAST_S, _LEAST_KERNEL_S = 5.0, 3.0  # for measuring: in all, and of each kernel
_CELLS_A_KERNEL = 100  # what a kernel's training and races count as, when the time is shared
_LEFT_OUT_SHARE, _MOST_RACED = 1 / 5, 48  # of a kernel's keys
_OVERTIME_S = 10.0  # for a verdict's first rounds


class OutlastedError(MlgoError):
    """The program was stopped. What it had launched by then is tuned all the same."""


def kernels_of(
    options: CollectOptions | VerifyOptions, listener: Listener
) -> Generator[TritonBench, None, None]:
    """Run the command, and give a bench for each of its kernels in turn, with its share of the budget.

    Whatever went wrong with the program is raised last, so that nothing that was measured is lost.
    """
    assert options.triton is not None
    for flag, is_given in (
        ("a SOURCE", options.sources),
        ("--dtype", options.dtypes),
        ("--ip", options.ip),
        ("--scheduler", options.scheduler),
    ):
        if is_given:
            raise MlgoError(f"--triton takes its problems and its GPU from the program: leave out {flag}")
    started, found = time.monotonic(), 0
    seconds = _PROGRAM_SHARE * options.budget if options.budget else _PROGRAM_S
    with closing(Program(options.triton, seconds, verbose=options.verbose)) as program:
        listener.say(f"Running {program.name}. Each new key's configs are compiled and checked.")
        while guests := program.finished():
            benches, warnings = benches_of(guests)
            for warning in warnings:
                listener.warn(warning)
            # Processes that start only after these have ended get a budget of their own.
            end = started + options.budget if options.budget else time.monotonic() + BUDGET_S
            end = max(end, time.monotonic() + _LEAST_S)
            weights = [bench.cells + _CELLS_A_KERNEL for bench in benches]
            by_size = sorted(zip(weights, benches, strict=True), key=lambda pair: pair[0])
            for number, (weight, bench) in enumerate(by_size):  # what the small ones leave goes to the large
                share_s = (end - time.monotonic()) * weight / sum(weight for weight, _ in by_size[number:])
                bench.description = replace(bench.description, allowance_s=max(share_s, _LEAST_KERNEL_S))
                yield bench
            started, found = time.monotonic(), found + len(benches)
        fault, output = program.fault(), program.last_output()
    if program.lost:
        lost = f"{count(program.lost, 'process', 'processes')} ended too abruptly for any key to be timed"
        if not found:
            raise MlgoError(
                f"{program.name} {fault or 'ended'}: {lost}, as by a kill or `os._exit`. {output}"
            )
        listener.warn(lost)
    if not found:
        cause = f"{fault}, and had launched" if fault else "launched"
        raise MlgoError(
            f"{program.name} {cause} no kernel that has `triton.autotune` with two configs or more. {output}"
        )
    if fault:
        kept = f"The timings of its {count(found, 'kernel')} are kept in {options.store}."
        if program.has_outlasted:
            raise OutlastedError(
                f"{program.name} {fault}: give it less work, or a larger --budget. {kept} {output}"
            )
        raise MlgoError(f"{program.name} {fault}. {kept} {output}")


def keys_to_leave_out(problems: Sequence[Problem], seed: int) -> list[Problem]:
    """Some of a kernel's keys; none if too few would be left to learn from."""
    if len(problems) < FEWEST_KEYS:
        return []
    return random.Random(seed).sample(
        sorted(problems), min(round(_LEFT_OUT_SHARE * len(problems)), _MOST_RACED)
    )


def against_autotune(
    bench: Bench,
    picks: Entry,
    raced: Mapping[Problem, str],
    *,
    left_out: bool,
    enough: float,
    seed: int,
) -> AgainstAutotune:
    """Race the choices `raced` against autotune's: those that win when every config is timed once."""
    usage = {p: use for p, use in (bench.describe().usage or {}).items() if p.dtype == picks.dtype}
    listed = next(iter(bench.inspect(dict.fromkeys(usage, ())).values())).offer.levels["exhaustive"]
    configs = {p: list(x.forms) for p, x in bench.inspect(dict.fromkeys(usage, listed)).items() if x.forms}
    draw, deadline = random.Random(seed), max(enough, bench.clock()) + _OVERTIME_S
    problems = [problem for problem in raced if problem in configs]
    problems = draw.sample(problems, min(len(problems), _MOST_RACED))
    try:
        winners = _winners(bench, {problem: configs[problem] for problem in problems}, deadline, draw)
    except DeviceLostError as error:
        result = RaceResult(reason=str(error))
    else:
        lineups = [
            Lineup(p, usage[p], winner, _as_installed(picks, raced[p], configs[p]))
            for p, winner in winners.items()
        ]
        result = RaceResult(
            reason="no key could be timed", stop=Stop.OUT_OF_TIME if problems else Stop.ALL_LEFT_OUT
        )
        if lineups:
            (race := Race(bench, lineups, None, seed)).run(enough, deadline, lambda _: None)
            result = race.result()
    return AgainstAutotune(
        race=result,
        left_out=left_out,
        keys=len(configs),
        configs=sum(len(labels) for labels in configs.values() if len(labels) > 1),
        compiled=len({label for labels in configs.values() for label in labels}),
        picked=len(set(picks.choices(configs).values())),
    )


def _winners(
    bench: Bench, configs: Mapping[Problem, Sequence[Candidate]], deadline: float, draw: random.Random
) -> dict[Problem, Candidate]:
    winners = {}
    for problem, labels in configs.items():
        cells = list(bench.measure(heat([Request(problem, label) for label in labels], draw), deadline))
        if (
            len(cells) == len(labels)
            and (best := min(cells, key=lambda cell: cell.time_us)).time_us < math.inf
        ):
            winners[problem] = Candidate(best.candidate)
    return winners


def _as_installed(picks: Entry, choice: str, configs: Sequence[Candidate]) -> Candidate:
    """What picks.py comes to, which passes over a config that cannot run."""
    return Candidate(next((label for label in (choice, *picks.last_resorts) if label in configs), choice))
