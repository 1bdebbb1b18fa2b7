"""A decision tree over the features of a problem. A file may nest 50,000 deep, so nothing here recurses."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from decimal import Decimal
from functools import cached_property
from typing import Any, Generic, Literal, TypeAlias, TypeVar

from mlgo.gemm.features import Features, float32, indicated

T = TypeVar("T")

MAX_BRANCHES_PASSED = 1001
MAX_NODES = 100_000
EPSILON = float32(0.0001)

# ACL takes two values for equal if their difference, rounded to float32, is below EPSILON.
_EQUAL_WITHIN = EPSILON - 2**-38  # half a float32 step less

COMPARISONS: dict[str, Callable[[float], tuple[float, float]]] = {
    "<": lambda threshold: (-math.inf, math.nextafter(threshold, -math.inf)),
    "<=": lambda threshold: (-math.inf, threshold),
    "==": lambda threshold: (threshold - _EQUAL_WITHIN, threshold + _EQUAL_WITHIN),
    ">=": lambda threshold: (threshold, math.inf),
    ">": lambda threshold: (math.nextafter(threshold, math.inf), math.inf),
}
"""For each operator, the least and the greatest value that pass a threshold."""


@dataclass(frozen=True)
class Leaf(Generic[T]):
    value: T
    line: int = field(default=0, compare=False)  # in the file that it was read from


@dataclass(frozen=True)
class Branch(Generic[T]):
    """Goes to `yes` if `feature op threshold` holds. The threshold is a float32 value."""

    feature: str
    op: str
    threshold: float
    yes: "Tree[T]"
    no: "Tree[T]"

    @cached_property
    def steps(self) -> Any:
        """The tree with each branch as (feature, low, high, yes, no), which is twice as quick to walk."""
        stack: list[Any] = []
        for node in reversed(list(nodes(self))):
            if isinstance(node, Leaf):
                stack.append(node)
            else:
                low, high = COMPARISONS[node.op](node.threshold)
                stack.append((node.feature, low, high, stack.pop(), stack.pop()))
        return stack.pop()


Tree: TypeAlias = Leaf[T] | Branch[T]
Condition: TypeAlias = tuple[str, str, float]


def answer(tree: Tree[T], features: Features) -> T | None:
    """The value at the leaf that `features` reach; None if it lies deeper than ACL will look."""
    step = tree.steps if isinstance(tree, Branch) else tree
    for _ in range(MAX_BRANCHES_PASSED + 1):
        if type(step) is not tuple:
            return step.value
        feature, low, high, yes, no = step
        step = yes if low <= features[feature] <= high else no
    return None


def nodes(tree: Tree[T]) -> Iterator[Tree[T]]:
    """Every node in preorder: a branch, then its `yes` side, then its `no` side."""
    stack = [tree]
    while stack:
        yield (node := stack.pop())
        if isinstance(node, Branch):
            stack += node.no, node.yes


def leaves(tree: Tree[T]) -> list[Leaf[T]]:
    return [node for node in nodes(tree) if isinstance(node, Leaf)]


def assemble(preorder: Iterable[Leaf[T] | Condition]) -> Tree[T]:
    """The tree whose leaves and conditions come in this order."""
    stack: list[Tree[T]] = []
    for node in reversed(list(preorder)):
        stack.append(node if isinstance(node, Leaf) else Branch(*node, stack.pop(), stack.pop()))
    (tree,) = stack
    return tree


def spell(threshold: float) -> str:
    """The fewest digits that read back as this float32, with a dot and no exponent."""
    shortest = next(t for n in range(1, 18) if float32(float(t := f"{threshold:.{n}g}")) == threshold)
    digits = f"{Decimal(shortest):f}"
    return digits if "." in digits else digits + ".0"


@dataclass(frozen=True)
class OutlineLine(Generic[T]):
    depth: int
    keyword: Literal["if", "elif", "else", ""]  # empty for a tree of one leaf
    condition: str
    leaf: Leaf[T] | None  # None where a further test follows

    def __str__(self) -> str:
        test = f"{self.keyword} {self.condition}".strip()
        parts = f"{test}:" if test else "", str(self.leaf.value) if self.leaf else ""
        return "  " * self.depth + " ".join(filter(None, parts))


def outline(tree: Tree[T]) -> Iterator[OutlineLine[T]]:
    """A tree as indented lines of if, elif and else."""
    stack = [(tree, 0, False)]
    while stack:
        node, depth, otherwise = stack.pop()
        if isinstance(node, Leaf):
            yield OutlineLine(depth, "else" if otherwise else "", "", node)
            continue
        comparison = f"{node.feature} {node.op} {spell(node.threshold).removesuffix('.0')}"
        condition = indicated(node.feature, is_set=False) or comparison
        leaf = node.yes if isinstance(node.yes, Leaf) else None
        yield OutlineLine(depth, "elif" if otherwise else "if", condition, leaf)
        stack.append((node.no, depth, True))
        if not leaf:
            stack.append((node.yes, depth + 1, False))
