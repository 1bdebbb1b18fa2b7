"""A tree as indented lines of if, elif and else."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Generic, Literal, TypeVar

from mlgo.heuristics.dotmlgo.writer import spell
from mlgo.heuristics.tree import Leaf, Tree

T = TypeVar("T")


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
    stack = [(tree, 0, False)]
    while stack:
        node, depth, otherwise = stack.pop()
        if isinstance(node, Leaf):
            yield OutlineLine(depth, "else" if otherwise else "", "", node)
            continue
        condition = f"{node.feature} {node.op} {spell(node.threshold).removesuffix('.0')}"
        leaf = node.yes if isinstance(node.yes, Leaf) else None
        yield OutlineLine(depth, "elif" if otherwise else "if", condition, leaf)
        stack.append((node.no, depth, True))
        if not leaf:
            stack.append((node.yes, depth + 1, False))
