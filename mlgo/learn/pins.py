"""Pins: `==` branches that give a measured problem its winner where the tree would lose time."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import TypeVar

from mlgo.gemm.features import FEATURES, features
from mlgo.gemm.problem import Problem
from mlgo.heuristics.tree import COMPARISONS, Branch, Leaf, Tree, answer, leaves
from mlgo.learn.growth import Array, between

T = TypeVar("T")

NOISE = 0.03  # what repeated timings differ by
TIE = 0.004  # a loss too small to be worth a pin, or another kernel to compile
_CHAIN = 64  # the most `==` branches in a row; ACL gives up after 1001 branches


def choose_pins(tree: Tree[int], problems: list[Problem], regret: Array, weights: Array) -> dict[int, int]:
    """Candidates by row, most urgent first. `regret` is infinite where a candidate failed.

    Every loss above the noise is pinned, then smaller ones until the mean loss is a tie.
    """
    values = [features(problem) for problem in problems]
    losses = [float(row[answer(tree, v)] - row.min()) for row, v in zip(regret, values, strict=True)]
    used = {leaf.value for leaf in leaves(tree)}
    twins = defaultdict(list)
    for row, v in enumerate(values):
        twins[tuple(v)].append(row)
    # Beyond 2**24, float32 cannot tell neighbouring sizes apart, so neither can a pin.
    rows = [row for row, *others in twins.values() if not others and losses[row] > TIE]
    excess = sum(loss for loss in losses if loss <= NOISE) - TIE * len(losses)
    pins = {}
    for row in sorted(rows, key=lambda row: losses[row], reverse=True):
        if losses[row] > NOISE or excess > 0:
            own = regret[row] - regret[row].min()
            ranked = own.argsort(kind="stable").tolist()
            pins[row] = next((c for c in ranked if c in used and own[c] <= TIE), ranked[0])
            used.add(pins[row])
            excess += own[pins[row]] - (losses[row] if losses[row] <= NOISE else 0)
    return dict(sorted(pins.items(), key=lambda pin: -losses[pin[0]] * weights[pin[0]]))


def room_for_pins(spare_leaves: int) -> int:
    """A pin asks about m, n, k and b, so it adds four leaves at most; breaking up chains adds a few."""
    pins = spare_leaves // 4
    return pins - pins // (_CHAIN // 2)


def with_pins(tree: Tree[T], pins: Mapping[Problem, T]) -> Tree[T]:
    """`tree`, with other answers for just these problems."""
    if isinstance(tree, Leaf):
        return _match(
            tree, {tuple(features(p)[:4]): value for p, value in pins.items() if value != tree.value}
        )
    column, holds = FEATURES.index(tree.feature), COMPARISONS[tree.op]
    yes = {p: value for p, value in pins.items() if holds(features(p)[column], tree.threshold)}
    no = {p: value for p, value in pins.items() if p not in yes}
    return replace(tree, yes=with_pins(tree.yes, yes), no=with_pins(tree.no, no))


def _match(otherwise: Leaf[T], pins: Mapping[tuple[float, ...], T], axis: int = 0) -> Tree[T]:
    if axis == 4:
        return Leaf(next(iter(pins.values())))
    sizes = sorted({shape[axis] for shape in pins})
    if len(sizes) > _CHAIN:
        middle = between(*sizes[len(sizes) // 2 - 1 :][:2])
        halves = ({s: v for s, v in pins.items() if (s[axis] <= middle) == low} for low in (True, False))
        return Branch(FEATURES[axis], "<=", middle, *(_match(otherwise, half, axis) for half in halves))
    tree: Tree[T] = otherwise
    for size in reversed(sizes):
        same = {shape: value for shape, value in pins.items() if shape[axis] == size}
        tree = Branch(FEATURES[axis], "==", size, _match(otherwise, same, axis + 1), tree)
    return tree
