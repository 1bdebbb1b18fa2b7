"""Whether a model can be judged by a store's timings."""

from collections.abc import Iterator, Sequence

from mlgo.errors import MlgoError
from mlgo.heuristics.entry import Entry
from mlgo.timings.records import Table
from mlgo.timings.store import Store
from mlgo.wording import count


def matching(entries: Sequence[Entry], store: Store, setup: int, table: Table) -> list[Entry]:
    """The entries that `table`, the times of `setup`, can judge. It is an error if there is none."""
    path, setups = store.database.path, store.setups()
    ours = [entry for entry in entries if entry.setup in (None, setups[setup])]
    if not ours and (theirs := entries[0].setup):
        numbers = {other: number for number, other in setups.items()}
        remedy = f"give --setup {numbers[theirs]}" if theirs in numbers else "name its store with --store"
        raise MlgoError(
            f"the model was trained on {theirs}, but setup {setup} of {path} is {setups[setup]}. Timings "
            f"do not carry over: {remedy}, or run `mlgo train` again"
        )
    timed = {problem.dtype for problem in table.times}
    if not (found := [entry for entry in ours if entry.dtype in timed]):
        wanted = " or ".join(entry.dtype for entry in ours)
        raise MlgoError(
            f"the model has trees for {wanted}, but setup {setup} of {path} has no such timings: "
            "name the model's store with --store, or run `mlgo train` again"
        )
    return found


def notices(entries: Sequence[Entry], matched: Sequence[Entry], table: Table) -> Iterator[str]:
    """Where the model and the store have parted ways."""
    judged = {entry.dtype for entry in matched}
    for dtype in sorted({problem.dtype for problem in table.times} - judged):
        yield f"The store has {dtype} timings, but the model has no trees from them: run `mlgo train` again."
    for dtype in sorted({entry.dtype for entry in entries} - judged):
        yield f"The model's {dtype} trees are left out, since this setup has no timings to judge them by."
    if any(entry.setup is None for entry in matched):
        yield "The model was trained on a table, which names no device; the times here are the store's."
    for entry in matched:
        if entry.setup and (news := _unlearnt(entry, table)):
            yield f"The store has {news} that the model did not learn from: run `mlgo train` again."


def _unlearnt(entry: Entry, table: Table) -> str | None:
    rows = {problem: row for problem, row in table.times.items() if problem.dtype == entry.dtype}
    if entry.left_out:  # the model does not count the cells of candidates that it barred
        trained = set(entry.problems)
        noun, more = "problem", sum(p not in trained and entry.choose(p) in row for p, row in rows.items())
    else:
        noun, more = "cell", sum(map(len, rows.values())) - entry.scores.cells
    return count(more, f"{entry.dtype} {noun}") if more > 0 else None
