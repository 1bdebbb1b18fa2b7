"""Where each candidate failed, or was turned down, and where the trees may still choose it."""

import ast
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from mlgo.gemm.expression import ALWAYS, NEVER, parse
from mlgo.gemm.problem import Problem
from mlgo.report.verdict import Terms
from mlgo.store.records import Failure, Fault, Skip
from mlgo.store.store import Store
from mlgo.text import count, first_few, label
from mlgo.trees.entry import Entry
from mlgo.trees.scores import Times

_GRAVE = {Fault.CRASH: "crashed", Fault.WRONG: "gave a wrong result", Fault.TIMEOUT: "timed out"}
_VERBS = _GRAVE | {
    Fault.STALLED: "stalled",
    Fault.RUN: "failed to run",
    Fault.BUILD: "failed to build",
    Fault.INVALID: "could not run",
}
_COMPARISONS: dict[type[ast.cmpop], str] = {
    **{ast.Eq: "is", ast.NotEq: "is not", ast.Lt: "is under", ast.LtE: "is at most"},
    **{ast.Gt: "is over", ast.GtE: "is at least"},
}
_NAMED = 3  # in a verdict's box: candidates; in a range: words


@dataclass(frozen=True, slots=True)
class Failures:
    """The cells of one candidate that came to the same end."""

    candidate: str
    first: Failure
    problems: list[Problem]
    guard: str  # where it may still be chosen, as a sentence

    @property
    def is_declined(self) -> bool:
        """Whether the bench's own rules turned these cells down, so that nothing went wrong."""
        return self.first.skip is Skip.RULED_OUT

    @property
    def verb(self) -> str:
        return "would have timed out" if self.first.skip is Skip.WOULD_TIME_OUT else _VERBS[self.first.fault]

    @property
    def span(self) -> str:
        """The range of each key, such as `m 8–512, n 64, layout nt or tn`."""
        keys, parts = self.problems[0].keys, []
        for name in keys.names:
            values = sorted({getattr(problem, name) for problem in self.problems})
            if name in keys.numbers:
                parts.append(f"{name} {values[0]}" + f"–{values[-1]}" * (len(values) > 1))
            else:
                parts.append(f"{name} {first_few(values, _NAMED, ' or ')}")
        return ", ".join(parts)


def failures_of(entry: Entry, store: Store, setup: int, times: Times, terms: Terms) -> list[Failures]:
    """The gravest first, and of those the most frequent."""
    groups: dict[tuple[str, Fault, Skip | None], list[tuple[Problem, Failure]]] = defaultdict(list)
    with store.together():
        for cell in store.cells(setup, [p for p, row in times.items() if math.inf in row.values()]):
            if isinstance(failure := cell.result, Failure) and cell.candidate in times[cell.problem]:
                groups[cell.candidate, failure.fault, failure.skip].append((cell.problem, failure))
    found = [
        Failures(candidate, cells[0][1], [problem for problem, _ in cells], _guard(entry, candidate, terms))
        for (candidate, *_), cells in groups.items()
    ]
    return sorted(found, key=lambda x: (list(_VERBS).index(x.first.fault), -len(x.problems), x.candidate))


def grave_failures(entry: Entry, failures: Sequence[Failures], terms: Terms) -> Iterator[str]:
    """What belongs in the verdict: a bug in a kernel matters even where the trees avoid it."""
    grave = [x for x in failures if x.first.fault in _GRAVE and not x.first.skip]
    for x in grave[:_NAMED]:
        chosen = sum(entry.choose(problem) == x.candidate for problem in x.problems)
        outcome = f"is still chosen on {chosen:,}" if chosen else "is not chosen there"
        yield f"{label(x.candidate)} {x.verb} on {count(len(x.problems), terms.shape)}, and {outcome}."
    if more := {x.candidate for x in grave[_NAMED:]} - {x.candidate for x in grave[:_NAMED]}:
        yield f"{count(len(more), f'more {terms.candidate}')} crashed, timed out or gave a wrong result."


def _guard(entry: Entry, candidate: str, terms: Terms) -> str:
    condition = NEVER if candidate in entry.pins_only else entry.conditions.get(candidate, NEVER)
    if condition not in (ALWAYS, NEVER):
        return f"It may be chosen only where {_in_words(parse(condition))}."
    if candidate not in entry.answers:
        return "It is never chosen."
    if condition == NEVER:
        return f"It is chosen only for measured {terms.shape}s."
    return f"It has no guard, so it may be chosen for a {terms.shape} that was not measured."


def _in_words(condition: ast.expr) -> str:
    match condition:
        case ast.BoolOp(op, parts):
            words = (f"({_in_words(x)})" if isinstance(x, ast.BoolOp) else _in_words(x) for x in parts)
            return (" and " if isinstance(op, ast.And) else " or ").join(words)
        case ast.Compare(ast.BinOp(size, ast.Mod(), step), [ast.Eq() | ast.NotEq() as op], [ast.Constant(0)]):
            return f"{ast.unparse(size)} {_COMPARISONS[type(op)]} a multiple of {ast.unparse(step)}"
        case ast.Compare(left, [op], [right]):
            return f"{ast.unparse(left)} {_COMPARISONS[type(op)]} {ast.unparse(right)}"
        case ast.Name(flag):
            return f"{flag} is set"
        case ast.UnaryOp(ast.Not(), ast.Name(flag)):
            return f"{flag} is not set"
    return ast.unparse(condition)
