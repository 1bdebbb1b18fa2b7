"""Gives single problems another candidate in a trained entry, and changes no other answer."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import TypeVar

from mlgo.gemm.candidate import Candidate
from mlgo.gemm.features import features
from mlgo.gemm.problem import Problem
from mlgo.heuristics.entry import Entry
from mlgo.heuristics.forest import Forest
from mlgo.heuristics.scores import score
from mlgo.heuristics.tree import Leaf, Tree, answer
from mlgo.learn.dataset import Dataset
from mlgo.learn.levels import deferring_forest
from mlgo.learn.tree.pins import with_pins, without_pins
from mlgo.learn.tree.surgery import relabel

T = TypeVar("T")


def overrule(entry: Entry, changes: Mapping[Problem, Candidate], data: Dataset) -> Entry:
    """`data` is what the entry was trained on, by which its measured problems are scored again."""
    problems = tuple(sorted({*entry.problems, *changes}))
    answers = sorted({**entry.pins, **changes}.items())
    pins = {problem: str(label) for problem, label in answers if label != entry.choose_unpinned(problem)}
    forest = entry.forest
    if forest and data.matrix.defers:
        forest = deferring_forest(relabel(entry.tree, lambda ranking: ranking[0]), pins, entry.dtype)
    elif forest:
        forest = _overruled_forest(forest, problems, changes)
    candidates = tuple(dict.fromkeys((*entry.candidates, *pins.values())))  # a baseline may have been barred
    changed = replace(entry, candidates=candidates, problems=problems, pins=pins, forest=forest)
    measured = score(data.times, {p: changed.choose(p) or "" for p in data.times}, data.baselines)
    return replace(changed, scores=replace(entry.scores, measured=measured))


def _overruled_forest(
    forest: Forest, problems: Collection[Problem], changes: Mapping[Problem, Candidate]
) -> Forest | None:
    configs = {problem: label.config for problem, label in changes.items() if label.config}
    if len(configs) < len(changes) or not forest.strategy:
        return None
    trees = dict(forest.configs)
    for strategy in {config.strategy for config in configs.values()}:
        leaves = {problem: config.leaf for problem, config in configs.items() if config.strategy is strategy}
        trees[strategy] = _repinned(trees.get(strategy, Leaf(min(leaves.values()))), problems, leaves)
    strategies = {problem: config.strategy for problem, config in configs.items()}
    return Forest(_repinned(forest.strategy, problems, strategies), trees)


def _repinned(tree: Tree[T], problems: Collection[Problem], changes: Mapping[Problem, T]) -> Tree[T]:
    answers = {p: value for p in problems if (value := answer(tree, features(p))) is not None}
    return with_pins(without_pins(tree), answers | dict(changes))
