"""What training makes of one ip and data type: a tree, its guards and pins, and the facts about them."""

from functools import cached_property
from typing import Any, TypeAlias

from mlgo.gemm.features import features, float32
from mlgo.gemm.problem import Problem
from mlgo.heuristics.card import Facts
from mlgo.heuristics.forest import Forest
from mlgo.heuristics.guards import Guard, first_admitted, possible_answers
from mlgo.heuristics.tree import Tree, answer, leaves

Ranking: TypeAlias = tuple[str, ...]  # labels, the best first


class Entry(Facts, kw_only=True):
    tree: Tree[Ranking]  # over all candidates
    guards: dict[str, Guard] = {}  # noqa: RUF012 (where a ranking's candidate is not skipped, by label)
    candidates: Ranking  # all of them: those that run most widely first, and of those the fastest
    pins: dict[Problem, str]  # the measured problems on which `tree` is overruled
    forest: Forest | None  # the same choices as DotMLGO's trees; None if DotMLGO cannot hold them
    problems: tuple[Problem, ...]  # those trained on

    def choose(self, problem: Problem) -> str | None:
        """The label of the chosen candidate; None only if the tree is deeper than ACL would look."""
        return self.pinned_shapes.get(_as_float32(problem)) or self.choose_unpinned(problem)

    def choose_unpinned(self, problem: Problem) -> str | None:
        ranking = answer(self.tree, features(problem))
        return first_admitted(ranking, self.guards, problem.shape, self.candidates[0]) if ranking else None

    def possible_answers(self, ranking: Ranking) -> list[str]:
        """Those of one leaf, in order: each where its guard admits it, and the last anywhere else."""
        return possible_answers(ranking, self.guards, self.candidates[0])

    @cached_property
    def answers(self) -> set[str]:
        """All that `choose` can give."""
        labels = {label for leaf in leaves(self.tree) for label in self.possible_answers(leaf.value)}
        return labels | set(self.pins.values())

    @cached_property
    def pinned_shapes(self) -> dict[tuple[int, ...], str]:
        """The pins as they are matched. Like a tree, they see each size rounded to float32."""
        return {_as_float32(problem): label for problem, label in self.pins.items()}

    @property
    def facts(self) -> Facts:
        return Facts(**fields_of_facts(self))


def _as_float32(problem: Problem) -> tuple[int, ...]:
    return tuple(int(float32(size)) for size in problem.shape)


def fields_of_facts(facts: Facts) -> dict[str, Any]:
    return {name: getattr(facts, name) for name in Facts._types}
