"""A decision tree over the nine features. A file may nest 50,000 deep, so nothing here recurses."""

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Generic, TypeAlias, TypeVar

from mlgo.gemm.problem import FEATURES, float32
from mlgo.value import Value

T = TypeVar("T")

MAX_BRANCHES_PASSED = 1001
MAX_NODES = 100_000
EPSILON = float32(0.0001)
_COLUMN = {name: column for column, name in enumerate(FEATURES)}

COMPARISONS: dict[str, Callable[[float, float], bool]] = {
    "<": operator.lt,
    "<=": operator.le,
    "==": lambda a, b: abs(a - b) < 1 and abs(float32(a - b)) < EPSILON,
    ">=": operator.ge,
    ">": operator.gt,
}


class Leaf(Value, Generic[T], ignore="line"):
    value: T
    line: int = 0  # in the file that it was read from


class Branch(Value, Generic[T]):
    """Goes to `yes` if `feature op threshold` holds. The threshold is a float32 value."""

    feature: str
    op: str
    threshold: float
    yes: "Tree[T]"
    no: "Tree[T]"


Tree: TypeAlias = Leaf[T] | Branch[T]
Condition: TypeAlias = tuple[str, str, float]


def answer(tree: Tree[T], features: Sequence[float]) -> T | None:
    """The value at the leaf that `features` reach; None if it lies deeper than ACL will look."""
    passed = 0
    while isinstance(tree, Branch):
        value, op = features[_COLUMN[tree.feature]], tree.op
        holds = value <= tree.threshold if op == "<=" else COMPARISONS[op](value, tree.threshold)
        tree = tree.yes if holds else tree.no
        passed += 1
    return tree.value if passed <= MAX_BRANCHES_PASSED else None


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
