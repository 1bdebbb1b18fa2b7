"""What is printed while a command measures: its progress, and a summary of each collection."""

import sys
import time
from collections.abc import Iterator
from typing import Self

import typer
from rich import progress as bars
from rich.console import Console

from mlgo.cli.terminal import Printer, note, print_text, warn
from mlgo.collect.progress import Progress, Summary
from mlgo.options import CollectOptions
from mlgo.store.records import Failure, Fault
from mlgo.store.setup import Setup
from mlgo.text import count, elapsed

_LINE_S = 15  # between lines


class ProgressPrinter(Printer):
    def __init__(self, *, verbose: bool = True) -> None:
        super().__init__()
        self._verbose = verbose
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


class CollectionPrinter(ProgressPrinter):
    def __init__(self, options: CollectOptions, *, verbose: bool = True, json: bool = False) -> None:
        """A summary is printed only if `verbose`. With `json`, standard output is left for the JSON."""
        super().__init__(verbose=verbose)
        self._options, self._print = options, note if json else print_text

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        super().__exit__(kind)
        if kind is KeyboardInterrupt:
            note(f"Interrupted. What was measured is in {self._options.store}, and the same command resumes.")
            raise typer.Exit(130) from None

    def collected(self, summary: Summary) -> None:
        self._remove_bar(summary.setup)
        _print_warnings(summary)
        if summary.cells and self._verbose:
            self._print("\n".join(_describe(summary, self._options)))


def _describe(summary: Summary, options: CollectOptions) -> Iterator[str]:
    seconds = summary.seconds
    where = (
        f"{summary.devices} devices of {summary.setup.device}"
        if summary.devices > 1
        else summary.setup.device
    )
    again = f", and {count(summary.retimed, 'repeat')}" if summary.retimed else ""
    yield (
        f"Measured {count(summary.measured, 'cell')}{again} on {where} in {elapsed(seconds)}: "
        f"{_rate(summary.measured / seconds)} cells a second."
    )
    yield "A cell is one candidate on one problem."
    if summary.background:
        yield f"{summary.background:,} of them are of `general`, so that the trees know other shapes too."
    if summary.grown:
        yield f"Since the budget lasted, `general` grew by {count(summary.grown, 'problem')}."
    if summary.ruled_out:
        yield f"`valid` turns down {count(summary.ruled_out, 'cell')}: those are never run, and not counted."
    if summary.busy_s:
        yield (
            f"The device was busy {summary.busy_s / summary.devices / seconds:.1%} of the time; "
            f"choosing cells took {summary.planning_s / seconds:.1%}."
        )
    if noise := summary.noise:
        yield (
            f"Noise: timings scatter by {noise.timing:.1%} when taken back to back. The device's speed moved "
            f"by {noise.pace:.1%}, which drops out."
        )
    left = f"Left unmeasured: {summary.unmeasured:,} of {count(summary.cells, 'cell')}"
    if not summary.unmeasured:
        yield f"{left}."
    elif summary.complete:
        yield f"{left}, none likely to win (--level exhaustive measures them all)."
    else:
        limit = "--max-measurements" if summary.measured == options.max_measurements else "The budget"
        bare = f", with {count(len(summary.untimed), 'problem')} still untimed" if summary.untimed else ""
        yield f"{left}{bare}. {limit} ended the run; the same command measures more."


def _print_warnings(summary: Summary) -> None:
    for warning in summary.warnings():
        warn(warning)
    failures = [cell.result for cell in summary.failures if isinstance(cell.result, Failure)]
    if failures and not summary.setup.kernel:
        note(
            "A cell is one candidate on one shape. One that failed never wins, and is skipped next time "
            "unless you give --retry-failed."
        )
    if any(failure.fault is Fault.STALLED for failure in failures):
        note("One that stalled gets a second try all the same, since other load may have been the cause.")


def _rate(rate: float) -> str:
    return f"{rate:,.0f}" if rate >= 10 or not rate else f"{rate:.2g}"
