"""`Predictor.warm_up`: the tuning and the builds that `matmul` would otherwise pause for."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import pyopencl as cl

from mlgo.gemm.problem import Problem
from mlgo.runtime.chooser import ConfigChooser, Report
from mlgo.runtime.matmul.engine import Engine


def warm_up(
    chooser: ConfigChooser, engine: Engine, problems: Iterable[Problem], queue: cl.CommandQueue | None
) -> None:
    if isinstance(problems, Problem):
        raise TypeError("warm_up takes several problems: put this one in a list")
    if queue is not None and not isinstance(queue, cl.CommandQueue):
        raise TypeError(f"queue is {queue!r:.60}, not a pyopencl.CommandQueue")
    wanted = list(dict.fromkeys(map(chooser.runnable, problems)))
    with _bar("mlgo: tuning") as report:
        chooser.plan(wanted, report)
    with _bar("mlgo: building") as report:
        for done, problem in enumerate(wanted):
            report(done / len(wanted))
            engine.warm_up(problem, chooser.choose(problem), queue)


@contextmanager
def _bar(title: str) -> Iterator[Report]:
    """A progress bar, if standard error is a terminal."""
    if not (sys.stderr and sys.stderr.isatty()):
        yield lambda _: None
        return
    from rich.console import Console
    from rich.progress import Progress

    # Few redraws, since they take a core from a CPU device while it is timed.
    console, on_terminal = Console(stderr=True), bool(sys.stdout and sys.stdout.isatty())
    with Progress(console=console, transient=True, refresh_per_second=2, redirect_stdout=on_terminal) as bars:
        task = bars.add_task(title, total=1)
        yield lambda done: bars.update(task, completed=done)
