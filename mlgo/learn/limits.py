"""Keeps every tree within the size that ACL loads. Only pins can make one outgrow it."""

from collections.abc import Callable
from dataclasses import replace

from mlgo.errors import MlgoError
from mlgo.heuristics.forest import Forest
from mlgo.heuristics.tree import MAX_NODES, nodes
from mlgo.learn.policy import Policy
from mlgo.learn.time_matrix import TimeMatrix

_FULLEST = 0.98  # of the limit. The rest is for the pins that `tune` adds after its race.


def within_limit(
    joint: Policy, matrix: TimeMatrix, project: Callable[[Policy], Forest | None]
) -> tuple[Policy, Forest | None, list[str]]:
    """`joint` with as many of its most urgent pins as fit, its forest, and a warning if some did not."""
    chosen, avoidable = joint.choices(matrix.shapes), matrix.avoidable
    needed = [row for row in joint.pins if avoidable[row, chosen[row]]]
    spare = [row for row in joint.pins if not avoidable[row, chosen[row]]]
    kept, room = joint, _FULLEST * MAX_NODES
    while (forest := project(kept)) and (size := _largest(forest)) > room:
        if not spare:
            raise MlgoError(
                f"ACL loads at most {MAX_NODES:,} nodes a tree, and with so few a tree would choose a "
                "candidate where it failed: train on fewer problems, or without the candidates that fail"
            )
        spare = spare[: max(int(len(kept.pins) * room / size) - len(needed), 0)]
        kept = replace(joint, pins={row: joint.pins[row] for row in needed + spare})
    warning = (
        f"ACL loads at most {MAX_NODES:,} nodes a tree, so only the {len(kept.pins):,} most useful of "
        f"{len(joint.pins):,} pins were kept. The other problems get the tree's answer"
    )
    return kept, forest, [] if kept is joint else [warning]


def _largest(forest: Forest) -> int:
    return max(len(list(nodes(tree))) for tree in forest.trees.values())
