"""Cells that a bench rules out are never measured. But training must know of them, so they are stored."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache

from mlgo.collect.summary import Summary
from mlgo.errors import MlgoError
from mlgo.options import Level
from mlgo.timings.bench import Bench
from mlgo.timings.records import Cell, Failure, Fault
from mlgo.timings.store import Store

RULED_OUT = Failure(Fault.INVALID, "`valid` turns it down, so it was not run")


@contextmanager
def recording_validity(bench: Bench, store: Store, summary: Summary, level: Level) -> Iterator[None]:
    """Before collecting, since the rules may have been edited; and after, for the problems that are new."""
    if not bench.traits.rules_out:
        yield
        return
    _record(bench, store, summary, level)
    try:
        yield
    except BaseException:
        with suppress(MlgoError):  # the bench may be lost
            _record(bench, store, summary, level)
        raise
    _record(bench, store, summary, level)


def _record(bench: Bench, store: Store, summary: Summary, level: Level) -> None:
    """Only on problems that have been measured: on any other, it would seem that nothing runs."""
    times, setup = store.table(summary.setup_id).times, summary.setup_id
    bench.expect(list(times), level)
    listed = cache(lambda dtype: bench.candidates(dtype, level))
    cells = [
        Cell(problem, candidate, RULED_OUT)
        for problem in times
        for candidate in listed(problem.dtype)
        if bench.form(problem, candidate) is None
    ]
    with store.database.transaction(write=True):
        store.remove_failures(setup, RULED_OUT)
        store.add(setup, cells)
        store.set_baselines(setup, {p: baseline for p in times if (baseline := bench.baseline(p))})
    known = {(problem.dtype, label) for problem, row in times.items() for label in row}
    summary.ruled_out = len(cells)
    summary.unlisted = {label for dtype, label in known if label not in listed(dtype)}
