"""While a workflow measures: a bar on a terminal, or else a line now and then."""

import sys
import time
from typing import Self

from rich import progress as bars
from rich.console import Console

from mlgo.cli.output import note, warn
from mlgo.collect.progress import Listener, Progress
from mlgo.store.records import Setup
from mlgo.text import count, elapsed

_LINE_S = 15  # between lines


class ProgressPrinter(Listener):
    def __init__(self, *, verbose: bool = True) -> None:
        self._verbose = verbose
        self._warned: set[str] = set()
        columns = bars.BarColumn(), bars.TextColumn("{task.description}"), _TimeLeft()
        self._bars = bars.Progress(
            *columns,
            console=Console(file=sys.__stderr__),  # the bar needs the control characters that others lose
            transient=True,
            refresh_per_second=4,
            redirect_stdout=sys.stdout.isatty(),  # so that lines appear above the bar
        )
        self._next_line_at = time.monotonic() + _LINE_S
        self._tasks: dict[Setup, bars.TaskID] = {}

    def __enter__(self) -> Self:
        if sys.stderr.isatty():
            self._bars.start()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if sys.stderr.isatty():
            self._bars.stop()

    def say(self, remark: str) -> None:
        note(remark)

    def warn(self, warning: str) -> None:
        if warning not in self._warned:
            self._warned.add(warning)
            warn(warning)

    def detail(self, remark: str) -> None:
        if self._verbose:
            note(remark)

    def progress(self, progress: Progress) -> None:
        ends = progress.seconds_left and time.monotonic() + progress.seconds_left
        measured = count(progress.measured, "measurement")
        if not sys.stderr.isatty() and time.monotonic() >= self._next_line_at:
            self._next_line_at = time.monotonic() + _LINE_S
            left = f", {elapsed(progress.seconds_left)} left" if progress.seconds_left else ""
            note(f"{progress.done:.0%} done: {measured}{left}.")
        if progress.setup not in self._tasks:
            self._tasks[progress.setup] = self._bars.add_task(measured, total=1, ends=ends)
        self._bars.update(
            self._tasks[progress.setup], completed=progress.done, description=measured, ends=ends
        )

    def _remove_bar(self, setup: Setup) -> None:
        if setup in self._tasks:
            self._bars.refresh()
            self._bars.remove_task(self._tasks.pop(setup))


class _TimeLeft(bars.ProgressColumn):
    """Counts down by itself, since a build or a slow cell sends no news."""

    def render(self, task: bars.Task) -> str:
        ends = task.fields.get("ends")
        return f"{elapsed(max(ends - time.monotonic(), 0))} left" if ends else ""
