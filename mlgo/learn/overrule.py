"""What a race or an incumbent does to trained trees: single problems get other choices, and losses a fence.

`tune` and `train` both end here, so from one store they give the same trees.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np

from mlgo.gemm.config import ACL_DEFAULT, Candidate, from_label
from mlgo.gemm.expression import ALWAYS
from mlgo.gemm.features import features
from mlgo.gemm.problem import Problem
from mlgo.learn.baseline import fenced_off
from mlgo.learn.dataset import by_precedence, obstacle
from mlgo.learn.forest import deferring_forest
from mlgo.learn.grow import relabel
from mlgo.learn.guards import baseline_ranking, learn_guard
from mlgo.learn.pins import with_pins, without_pins
from mlgo.learn.rules import is_allowed
from mlgo.learn.shapes import Shapes
from mlgo.store.records import Chosen, Table
from mlgo.store.standings import TIE, usual_noise
from mlgo.trees.entry import Entry, Guard, Ranking, ranges_of
from mlgo.trees.forest import Forest
from mlgo.trees.scores import Choices, score
from mlgo.trees.tree import Leaf, Tree, answer

T = TypeVar("T")


def may_run(trained: Entry, table: Table, problem: Problem, label: str, *, images: bool) -> bool:
    """Whether nothing that is known bars a choice which training did not make."""
    time_us = table.times.get(problem, {}).get(label)
    unchecked = time_us is None and (label in trained.pins_only or label in table.wrong)
    barred = label in table.unlisted or obstacle(Candidate(label), problem.dtype, trained.reader, images)
    return not (time_us == math.inf or unchecked or barred) and is_allowed(trained, table, problem, label)


def winners(trained: Entry, table: Table, incumbents: Choices) -> dict[Problem, str]:
    """Each problem's incumbent, unless the trained choice beat it in the heats.

    Training has already held its choices against the baseline. One that has lost a race gives way to the
    best of the rest.
    """
    noise, baselines = usual_noise(table.contested.values()), table.baselines(incumbents)

    def winner(problem: Problem, incumbent: str) -> str:
        rivals, times = [trained.choose(problem) or incumbent], table.times.get(problem, {})
        if (problem, rivals[0]) in table.lost:
            rivals = [label for label in trained.candidates if (problem, label) not in table.lost]
        elif incumbent == baselines.get(problem):
            return rivals[0]
        if problem in table.contested:
            return table.contested[problem].winner([incumbent, *rivals], [incumbent], noise) or incumbent
        best = min([incumbent, *rivals], key=lambda label: times.get(label, math.inf))
        return best if times.get(best, math.inf) * (1 + TIE) < times.get(incumbent, math.inf) else incumbent

    return {problem: winner(problem, incumbent) for problem, incumbent in incumbents.items()}


def as_last_tuned(trained: Entry, table: Table, chosen: Mapping[Problem, Chosen], *, images: bool) -> Entry:
    """The trees with the choices that `tune` last wrote, but for those that later heats have beaten."""
    choices = {
        problem: last.candidate
        for problem, last in chosen.items()
        if problem.dtype == trained.dtype and may_run(trained, table, problem, last.candidate, images=images)
    }
    retimed = {problem: label for problem, label in choices.items() if not chosen[problem].stands}
    return with_choices(trained, table, choices | winners(trained, table, retimed))


def with_choices(trained: Entry, table: Table, choices: Choices) -> Entry:
    """The trees with these choices, scored again. If those are all the baseline, so is every other answer."""
    entry = _baseline_everywhere(trained, table, choices) or overruled(trained, choices)
    if entry is trained:
        return mended(trained, table)
    known = set(entry.candidates)
    times = {p: {c: t for c, t in table.times[p].items() if c in known} for p in trained.problems}
    measured = score(times, {p: entry.choose(p) or "" for p in times}, table.baselines(times))
    unseen = trained.scores.unseen and (trained.scores.unseen if entry.tree is trained.tree else measured)
    return mended(replace(entry, scores=replace(trained.scores, measured=measured, unseen=unseen)), table)


def mended(entry: Entry, table: Table) -> Entry:
    """The entry with the baseline around each new shape on which a race found its choice slower."""
    new = ((p, label) for p, label in table.lost if p.dtype == entry.dtype and p not in entry.measured)
    if not (losses := sorted(problem for problem, label in new if entry.choose(problem) == label)):
        return entry
    baselines = by_precedence(table.baselines(entry.problems), table)
    if not (ranking := _baseline_leaf(entry, baselines)):
        return entry
    choices, forest = entry.choices(entry.problems), entry.forest
    tree = fenced_off(entry.tree, losses, ranking)
    if forest and forest.strategy and (config := from_label(ranking[0])):
        configs = forest.configs.get(config.strategy, Leaf(config.leaf))
        forest = Forest(
            _fenced_off(forest.strategy, losses, config.strategy, entry.problems),
            {**forest.configs, config.strategy: _fenced_off(configs, losses, config.leaf, entry.problems)},
        )
    return _pinned_to(replace(entry, tree=tree, forest=forest), choices)


def overruled(entry: Entry, choices: Choices) -> Entry:
    """The entry with these choices, and with no other answer changed."""
    problems = tuple(sorted({*entry.problems, *choices}))
    if len(problems) == len(entry.problems) and all(entry.choose(p) == c for p, c in choices.items()):
        return entry
    entry = replace(entry, problems=problems)  # which may bring a new flag or word
    if entry.forest and not _defers(entry):
        changes = {problem: label for problem, label in choices.items() if label != entry.choose(problem)}
        entry = replace(entry, forest=_overruled_forest(entry.forest, problems, changes))
    entry = _pinned_to(entry, dict(sorted({**entry.pins, **choices}.items())))
    strangers = tuple(sorted({*entry.pins.values()} - {*entry.candidates}))  # only an incumbent timed them
    return replace(
        entry,
        ranges=ranges_of(problems),
        candidates=entry.candidates + strangers,
        pins_only=entry.pins_only + strangers,
    )


def _pinned_to(entry: Entry, answers: Choices) -> Entry:
    """The entry with a pin for each answer that its tree does not give. A forest that defers follows it."""
    pins = {p: str(label) for p, label in answers.items() if label != entry.choose_unpinned(p)}
    forest = entry.forest
    if forest and _defers(entry):
        forest = deferring_forest(relabel(entry.tree, lambda ranking: ranking[0]), pins, entry.dtype)
    return replace(entry, pins=pins, forest=forest)


def _baseline_everywhere(trained: Entry, table: Table, choices: Choices) -> Entry | None:
    """One leaf in place of the tree, if `choices` give the baseline to every problem on which it runs.

    A table has no baseline, so there any one candidate is taken for it.
    """
    stand_in = next(iter(choices.values()), "")
    baselines = dict.fromkeys((*trained.problems, *choices), stand_in)
    baselines |= table.baselines(baselines)
    runs = [p for p, label in baselines.items() if table.times.get(p, {}).get(label) != math.inf]
    if not (runs and all(choices.get(problem) == baselines[problem] for problem in runs)):
        return None
    labels = by_precedence(baselines, table)
    if not set(labels) <= set(trained.last_resorts):
        return None
    before = trained.choices(trained.problems)
    guards = {} if trained.forest else {label: _guard(label, trained, table) for label in labels}
    trained = replace(trained, guards={label: guard for label, guard in guards.items() if guard != Guard()})
    ranking = _baseline_leaf(trained, labels)
    forest = trained.forest
    if forest and (config := from_label(ranking[0])):
        forest = Forest(Leaf(config.strategy), {**forest.configs, config.strategy: Leaf(config.leaf)})
    elif forest:
        forest = deferring_forest(Leaf(ranking[0]), {}, trained.dtype) if _defers(trained) else None
    plain = replace(trained, tree=Leaf(ranking), pins={}, forest=forest, formula={})
    return overruled(plain, {**before, **choices})


def _baseline_leaf(entry: Entry, baselines: Sequence[str]) -> Ranking:
    conditional = [label for label in baselines if entry.conditions.get(label) != ALWAYS]
    return baseline_ranking([label for label in baselines if label in entry.last_resorts], conditional)


def _guard(label: str, entry: Entry, table: Table) -> Guard:
    """A baseline's guard. It is taken to run wherever it has not failed."""
    shapes = Shapes.of(entry.problems)
    allowed = shapes.meet(entry.rule(label))
    failed = np.array([table.times[problem].get(label) == math.inf for problem in entry.problems])
    return learn_guard(shapes, allowed & ~failed, allowed & failed, Candidate(label))


def _defers(entry: Entry) -> bool:
    return ACL_DEFAULT in entry.candidates or bool(entry.forest and entry.forest.may_defer(entry.dtype))


def _overruled_forest(forest: Forest, problems: Collection[Problem], changes: Choices) -> Forest | None:
    configs = {problem: config for problem, label in changes.items() if (config := from_label(label))}
    if len(configs) < len(changes) or not forest.strategy:
        return None
    trees = dict(forest.configs)
    for strategy in sorted({config.strategy for config in configs.values()}):
        leaves = {problem: config.leaf for problem, config in configs.items() if config.strategy is strategy}
        trees[strategy] = _repinned(trees.get(strategy, Leaf(min(leaves.values()))), problems, leaves)
    strategies = {problem: config.strategy for problem, config in configs.items()}
    return Forest(_repinned(forest.strategy, problems, strategies), trees)


def _repinned(tree: Tree[T], problems: Collection[Problem], changes: Mapping[Problem, T]) -> Tree[T]:
    return with_pins(without_pins(tree), _answers(tree, problems) | dict(changes))


def _fenced_off(
    tree: Tree[T], losses: Collection[Problem], baseline: T, kept: Collection[Problem]
) -> Tree[T]:
    return with_pins(fenced_off(without_pins(tree), losses, baseline), _answers(tree, kept))


def _answers(tree: Tree[T], problems: Collection[Problem]) -> dict[Problem, T]:
    return {p: value for p in problems if (value := answer(tree, features(p))) is not None}
