"""The page's pictures, as SVG. Legends and captions are the page's, so no text but a key's name reaches them.

They are only dots and a line, and a plotting library would add seconds to each `tune`.
"""

import base64
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations

from mlgo.gemm.problem import Problem, keys_of
from mlgo.trees.scores import Times

TIE = 0.02
# Each differs in colour and in shape, for readers who cannot tell the colours apart.
# A shape is SVG's path in a box from -1 to 1.
_CIRCLE, _SQUARE = "M-.9 0a.9.9 0 0 0 1.8 0a.9.9 0 0 0-1.8 0", "M-.8-.8h1.6v1.6h-1.6z"
_TRIANGLE, _DIAMOND = "M0-.9L1 .9H-1z", "M0-1L1 0 0 1-1 0z"

Plane = tuple[str, str]
"""Two keys that are numbers."""

_INK = "#7d8590"  # legible on a light page and on a dark one
_LEFT, _BOTTOM, _MARGIN = 52, 40, 10  # pixels around the plotted area
_GOLDEN_ANGLE = math.pi * (3 - math.sqrt(5))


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
    """The few candidates that win most, largest first.

    A tie goes to the candidate that wins most, or noise would scatter the map.
    """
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


@dataclass(frozen=True, slots=True)
class _Axis:
    title: str
    low: float
    high: float
    ticks: Mapping[float, str]
    pixels: int

    def offset(self, value: float) -> float:
        return (value - self.low) / (self.high - self.low) * self.pixels


def planes(problems: Sequence[Problem]) -> list[Plane]:
    """The pairs of three numbers: m, n and k, or else those with the most values."""
    keys = keys_of(problems)
    by_variety = sorted(keys.numbers, key=lambda name: -len({getattr(problem, name) for problem in problems}))
    names = [name for name in keys.numbers if name in (keys.sizes or by_variety)[:3]]
    return list(combinations(names * 2 if len(names) == 1 else names, 2))


def winner_map(territories: Sequence[Territory], plane: Plane) -> str:
    """The problems on two of their dimensions, as a data URL."""
    points = [
        [[math.log2(max(getattr(p, name), 0.5)) for name in plane] for p in t.problems] for t in territories
    ]
    sides = zip(*(point for some in points for point in some), strict=True)
    across, up = map(_size_axis, plane, sides, (292, 266))
    radius = min(4.6, max(1.6, 13 / sum(map(len, points)) ** 0.25))
    taken: Counter[tuple[float, float]] = Counter()
    groups = []
    for number, (territory, some) in enumerate(zip(territories, points, strict=True)):
        placed = {}  # points in one place are drawn once, which bounds the picture's size
        for x, y in ((across.offset(x), up.offset(y)) for x, y in some):
            # Problems that differ only in the other dimensions fan out, so that none hides another.
            reach, angle = radius * min(1.8 * math.sqrt(taken[x, y]), 7), taken[x, y] * _GOLDEN_ANGLE
            taken[x, y] += 1
            x, y = x + reach * math.cos(angle), y + reach * math.sin(angle)
            placed[round(x / radius / 2), round(y / radius / 2)] = x / radius, -y / radius
        uses = "".join(f'<use href="#m{number}" x="{x:.1f}" y="{y:.1f}"/>' for x, y in placed.values())
        groups.append(
            f'<defs><path id="m{number}" d="{territory.mark.path}" fill="{territory.mark.colour}"/></defs>'
            f'<g transform="scale({radius:.3f})">{uses}</g>'
        )
    return _url(across, up, "".join(reversed(groups)))  # the largest territory on top


def _size_axis(name: str, powers: Iterable[float], pixels: int) -> _Axis:
    low, *_, high = sorted([*powers] * 2)
    margin = max(0.06 * (high - low), (3 - (high - low)) / 2, 0.3)
    low, high = low - margin, high + margin
    marked = range(max(0, math.ceil(low)), math.floor(high) + 1, math.ceil((high - low) / 7))
    ticks = {float(power): f"{1 << power % 10}{('', 'k', 'M', 'G')[power // 10]}" for power in marked}
    return _Axis(name.upper(), low, high, ticks, pixels)


def _url(across: _Axis, up: _Axis, marks: str) -> str:
    """A plot as a data URL. `marks` are placed from its lower left corner, so their y is negative."""
    width, height = _LEFT + across.pixels + _MARGIN, _MARGIN + up.pixels + _BOTTOM
    xs = {round(across.offset(value), 1): label for value, label in across.ticks.items()}
    ys = {round(-up.offset(value), 1): label for value, label in up.ticks.items()}
    grid = "".join([*(f"M{x} 0v{-up.pixels}" for x in xs), *(f"M0 {y}h{across.pixels}" for y in ys)])
    labels = [
        *(f'<text x="{x}" y="16">{label}</text>' for x, label in xs.items()),
        *(f'<text x="-6" y="{y}" dy="4" text-anchor="end">{label}</text>' for y, label in ys.items()),
        f'<text x="{across.pixels / 2}" y="34">{across.title}</text>',
        f'<text transform="rotate(-90)" x="{up.pixels / 2}" y="-38">{up.title}</text>',
    ]
    svg = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="{-_LEFT} {-up.pixels - _MARGIN} {width} {height}">'
        f'<path d="{grid}" stroke="{_INK}" opacity=".18"/>'
        f'<g fill="{_INK}" font-family="Helvetica, Arial, sans-serif" font-size="12" text-anchor="middle">'
        f"{''.join(labels)}</g>{marks}</svg>"
    )
    return "data:image/svg+xml;base64," + base64.b64encode(svg.encode()).decode()
