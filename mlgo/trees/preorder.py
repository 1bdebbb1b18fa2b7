"""Trees as the model and the card keep them in JSON: a list of nodes, in preorder."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

from mlgo.errors import MlgoError
from mlgo.gemm.features import float32, indicated, require_feature
from mlgo.gemm.keys import GEMM, Keys
from mlgo.trees.entry import Ranking
from mlgo.trees.tree import (
    COMPARISONS,
    MAX_NODES,
    Branch,
    Condition,
    Leaf,
    Tree,
    assemble,
    leaves,
    nodes,
    spell,
)

T = TypeVar("T")
Preorder: TypeAlias = tuple[tuple[str, str, float] | str, ...]


def flatten(tree: Tree[Any], label: Callable[..., object] = str) -> Preorder:
    if len(preorder := list(nodes(tree))) > MAX_NODES:
        raise MlgoError(
            f"no model was written: a tree has {len(preorder):,} nodes, but ACL loads at most {MAX_NODES:,}. "
            "Use fewer problems, or `mlgo train --max-leaves`"
        )
    return tuple(
        str(label(n.value)) if isinstance(n, Leaf) else (n.feature, n.op, float(spell(n.threshold)))
        for n in preorder
    )


def unflatten(preorder: Preorder, leaf: Callable[[str], T], keys: Keys = GEMM) -> Tree[T]:
    """Raises ValueError unless the nodes make a tree."""
    if len(preorder) > MAX_NODES:
        raise ValueError(f"a tree has more than {MAX_NODES:,} nodes")
    parts = [Leaf(leaf(node)) if isinstance(node, str) else _condition(*node, keys) for node in preorder]
    try:
        return assemble(parts)
    except (IndexError, ValueError):
        raise ValueError("a tree's nodes do not join up: each branch needs two sides") from None


def flatten_rankings(tree: Tree[Ranking]) -> tuple[Preorder, tuple[Ranking, ...]]:
    """The tree with the first label of each leaf, and the rest of each leaf's labels."""
    return flatten(tree, lambda ranking: ranking[0]), tuple(leaf.value[1:] for leaf in leaves(tree))


def unflatten_rankings(preorder: Preorder, next_best: Sequence[Ranking], keys: Keys) -> Tree[Ranking]:
    rests = iter(next_best)
    tree = unflatten(preorder, lambda label: (label, *next(rests, ())), keys)
    if ops := {node.op for node in nodes(tree) if isinstance(node, Branch)} - {"<="}:
        raise ValueError(f"a tree of rankings asks only <=, and not {min(ops)}")
    if len(leaves(tree)) != len(next_best):
        raise ValueError("next_best should have a list for each leaf of the tree")
    return tree


def _condition(feature: str, op: str, threshold: float, keys: Keys) -> Condition:
    require_feature(feature, keys)
    is_in_range = 0 <= threshold < 1 if indicated(feature, is_set=True) else threshold >= 0 or keys != GEMM
    if op not in COMPARISONS or not is_in_range:
        raise ValueError(f"a tree cannot ask whether {feature:.20} {op:.20} {threshold}")
    return feature, op, float32(threshold)
