"""The pictures, as SVG. Legends and captions are the page's, so no user's text reaches them.

They are only dots and a line, and a plotting library would add seconds to each `tune`.
"""

import base64
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from mlgo.report.winners import Territory

PLANES = ("mn", "mk", "nk")

_INK = "#7d8590"  # legible on a light page and on a dark one
_LEFT, _BOTTOM, _MARGIN = 52, 40, 10  # pixels around the plotted area
_GOLDEN_ANGLE = math.pi * (3 - math.sqrt(5))


@dataclass(frozen=True, slots=True)
class _Axis:
    title: str
    low: float
    high: float
    ticks: Mapping[float, str]
    pixels: int

    def offset(self, value: float) -> float:
        return (value - self.low) / (self.high - self.low) * self.pixels


def winner_map(territories: Sequence[Territory], plane: str) -> str:
    """The problems on two of their dimensions, as a data URL."""
    points = [[[math.log2(getattr(p, name)) for name in plane] for p in t.problems] for t in territories]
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


def drift_plot(slowdowns: Sequence[float]) -> str:
    """By reading and not by the clock, since a store's runs may lie days apart."""
    readings = range(1, len(slowdowns) + 1)
    ticks = {float(reading): str(reading) for reading in readings[:: math.ceil(len(readings) / 6)]}
    across = _Axis("reading", 0.5, len(readings) + 0.5, ticks, 380)
    # A steady device should look steady.
    tenths = range(min(math.floor(10 * min(slowdowns)), 9), max(math.ceil(10 * max(slowdowns)), 11) + 1)
    ticks = {tenth / 10: f"{tenth / 10:.1f}" for tenth in tenths[:: math.ceil(len(tenths) / 5)]}
    up = _Axis("time ÷ first time", tenths[0] / 10, tenths[-1] / 10, ticks, 140)
    line = " ".join(f"{across.offset(x):.1f},{-up.offset(y):.1f}" for x, y in enumerate(slowdowns, 1))
    return _url(
        across,
        up,
        f'<path d="M0 {-up.offset(1):.1f}h{across.pixels}" stroke="{_INK}"/>'
        f'<polyline points="{line}" fill="none" stroke="#2f7fd0" stroke-width="1.4"/>',
    )


def _size_axis(name: str, powers: Iterable[float], pixels: int) -> _Axis:
    low, *_, high = sorted([*powers] * 2)
    margin = max(0.06 * (high - low), (3 - (high - low)) / 2, 0.3)
    low, high = low - margin, high + margin
    marked = range(max(0, math.ceil(low)), math.floor(high) + 1, math.ceil((high - low) / 7))
    ticks = {float(power): f"{1 << power % 10}{('', 'k', 'M', 'G')[power // 10]}" for power in marked}
    return _Axis(name.upper(), low, high, ticks, pixels)


def _url(across: _Axis, up: _Axis, marks: str) -> str:
    """`marks` are placed from the lower left corner of the plotted area, so their y is negative."""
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
