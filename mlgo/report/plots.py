"""The pictures. Legends and captions are the page's, so no user's text reaches matplotlib."""

import base64
import io
import math
from collections import Counter
from collections.abc import Iterable, Sequence

from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from mlgo.report.winners import Territory

PLANES = ("mn", "mk", "nk")

_INK = "#7d8590"  # legible on a light page and on a dark one
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "mlgo",  # the same store gives the same page
    "font.size": 9,
    "font.sans-serif": ["Helvetica", "Arial", "DejaVu Sans"],
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.alpha": 0.18,
    **dict.fromkeys(("axes.labelcolor", "xtick.color", "ytick.color", "grid.color"), _INK),
    **dict.fromkeys(("xtick.major.size", "ytick.major.size"), 0),
    **{f"axes.spines.{side}": False for side in ("left", "right", "top", "bottom")},
}
_MOST_SHAPES = 400  # more points than this are drawn as pixels, whose size does not grow with their number
_GOLDEN_ANGLE = math.pi * (3 - math.sqrt(5))


@style.context(["default", _STYLE])
def winner_map(territories: Sequence[Territory], plane: str) -> str:
    """The problems on two of their dimensions, as a data URL."""
    axes = _axes(3.7, 3.3)
    points = [[tuple(math.log2(getattr(p, name)) for name in plane) for p in t.problems] for t in territories]
    number = sum(map(len, points))
    limits = [_limits(side) for side in zip(*(point for some in points for point in some), strict=True)]
    size = min(42, max(5, 330 / math.sqrt(number)))
    steps = [math.sqrt(size) / 330 * (high - low) for low, high in limits]
    taken: Counter[tuple[float, ...]] = Counter()
    for territory, some in zip(territories, points, strict=True):
        placed = []
        for point in some:
            # Problems that differ only in the other dimensions fan out, so that none hides another.
            radius, angle = min(1.3 * math.sqrt(taken[point]), 5), taken[point] * _GOLDEN_ANGLE
            offsets = steps[0] * radius * math.cos(angle), steps[1] * radius * math.sin(angle)
            placed.append((point[0] + offsets[0], point[1] + offsets[1]))
            taken[point] += 1
        mark = territory.mark
        xs, ys = zip(*placed, strict=True)
        area = size * {"s": 0.85, "D": 0.7, ".": 1.4}.get(mark.marker, 1)  # so that they look alike in weight
        dots = axes.scatter(xs, ys, area, mark.colour, marker=mark.marker, lw=0)
        dots.set(rasterized=number > _MOST_SHAPES, zorder=2 if territory.label else 1)
    for axis, name, (low, high) in zip((axes.xaxis, axes.yaxis), plane, limits, strict=True):
        powers = range(max(0, math.ceil(low)), math.floor(high) + 1, math.ceil((high - low) / 7))
        axis.set_ticks(powers, [_size(power) for power in powers])
        axis.set_label_text(name.upper(), weight="bold")
    axes.set(xlim=limits[0], ylim=limits[1])
    return _url(axes)


@style.context(["default", _STYLE])
def drift_plot(slowdowns: Sequence[float]) -> str:
    """By reading and not by the clock, since a store's runs may lie days apart."""
    axes = _axes(4.6, 2.0)
    axes.axhline(1, color=_INK, lw=0.8)
    marker = "o" if len(slowdowns) <= 60 else None
    axes.plot(range(1, len(slowdowns) + 1), slowdowns, color="#2f7fd0", lw=1, marker=marker, markersize=3)
    low, high = axes.get_ylim()
    # A steady device should look steady.
    axes.set(ylim=(min(low, 0.9), max(high, 1.1)), xlabel="reading", ylabel="time ÷ first time")
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    return _url(axes)


def _axes(width: float, height: float) -> Axes:
    return Figure((width, height), layout="constrained").add_subplot()


def _limits(powers: Iterable[float]) -> tuple[float, float]:
    low, *_, high = sorted([*powers] * 2)
    margin = max(0.06 * (high - low), (3 - (high - low)) / 2, 0.3)
    return low - margin, high + margin


def _size(power: int) -> str:
    return f"{1 << power % 10}{('', 'k', 'M', 'G')[power // 10]}"


def _url(axes: Axes) -> str:
    svg = io.BytesIO()
    assert isinstance(axes.figure, Figure)
    axes.figure.savefig(
        svg, format="svg", dpi=160, transparent=True, metadata={"Date": None, "Creator": None}
    )
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()
