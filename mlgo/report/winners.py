"""The few candidates that win most, and the marks by which the whole page knows them."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from mlgo.gemm.problem import Problem
from mlgo.heuristics.scores import Times

TIE = 0.02
# Each differs in colour and in shape, for readers who cannot tell the colours apart.
# A shape is SVG's path in a box from -1 to 1.
_CIRCLE, _SQUARE = "M-.9 0a.9.9 0 0 0 1.8 0a.9.9 0 0 0-1.8 0", "M-.8-.8h1.6v1.6h-1.6z"
_TRIANGLE, _DIAMOND = "M0-.9L1 .9H-1z", "M0-1L1 0 0 1-1 0z"


@dataclass(frozen=True, slots=True)
class Mark:
    colour: str
    path: str


OTHER = Mark("#9aa1ab", "M-.5 0a.5.5 0 0 0 1 0a.5.5 0 0 0-1 0")
MARKS = (
    Mark("#2f7fd0", _CIRCLE),
    Mark("#e8862a", _SQUARE),
    Mark("#1fa37a", _TRIANGLE),
    Mark("#cf5a9d", _DIAMOND),
    Mark("#8566d6", _SQUARE),
    Mark("#c9ab1c", _CIRCLE),
    Mark("#46b9d8", _DIAMOND),
    Mark("#d6493d", _TRIANGLE),
)


@dataclass(frozen=True, slots=True)
class Territory:
    label: str | None  # None for all the candidates that got no mark of their own
    mark: Mark
    problems: list[Problem]


def territories(times: Times, chosen: Iterable[str]) -> list[Territory]:
    """Largest first. A tie goes to the candidate that wins most, or noise would scatter the map."""
    contenders = {
        problem: {label for label, time_us in row.items() if time_us <= best * (1 + TIE)}
        for problem, row in times.items()
        if (best := min(row.values())) < math.inf
    }
    favour = Counter(chosen)  # among equal winners, so that the map and the file agree where they can
    found = []
    for mark in MARKS:
        if not (wins := Counter(label for labels in contenders.values() for label in labels)):
            break
        _, _, leader = max((number, favour[label], label) for label, number in wins.items())
        found.append(Territory(leader, mark, [p for p, labels in contenders.items() if leader in labels]))
        contenders = {p: labels for p, labels in contenders.items() if leader not in labels}
    return [*found, Territory(None, OTHER, list(contenders))] if contenders else found
