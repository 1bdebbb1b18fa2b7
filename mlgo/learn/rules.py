"""Holds trees to a bench's rules, which say where each candidate may run."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from mlgo.gemm.expression import NEVER, holds
from mlgo.gemm.problem import Problem
from mlgo.store.records import Table
from mlgo.store.setup import BENCH_FILE
from mlgo.text import count, first_few
from mlgo.trees.entry import Entry
from mlgo.trees.scores import Choices

_NO_RULES = (
    "these timings are from before mlgo recorded `valid`, so the picker may choose what it turns down: "
    "run `mlgo tune` again with the bench file"
)


def is_allowed(entry: Entry, table: Table, problem: Problem, label: str) -> bool:
    """Whether the bench surely lets a candidate run: by its rule, or since it has timed that very cell."""
    has_run = table.times.get(problem, {}).get(label, math.inf) < math.inf
    return has_run or holds(entry.rule(label), problem.values)


def with_rules(entry: Entry, table: Table, choices: Choices) -> Entry:
    """The entry under the table's rules, with pins for `choices`. One that the rules forbid gives way."""
    if not (rules := table.rules.get(entry.dtype)):
        return entry
    # A fallback may be any listed candidate, but not one that has only failed.
    entry, known = replace(entry, rules=rules), set(entry.candidates)
    barred = [
        x.candidate for x in rules if x.candidate not in known and _has_failed(x.candidate, entry, table)
    ]
    entry = replace(entry, candidates=(*entry.candidates, *barred), pins_only=(*entry.pins_only, *barred))
    pins = {}
    for problem, choice in sorted(choices.items()):
        row, own = table.times.get(problem, {}), entry.choose_unpinned(problem)
        labels = (choice, own, *sorted(row.keys() & known, key=lambda label: (row[label], label)))
        if (label := next((c for c in labels if c and is_allowed(entry, table, problem, c)), own)) != own:
            pins[problem] = str(label)
    return replace(entry, pins=pins)


def rule_warnings(table: Table, dtype: str) -> Iterator[str]:
    rules = table.rules.get(dtype, ())
    if not rules and table.setup and table.setup.bench == BENCH_FILE:
        yield _NO_RULES
    by_gap = defaultdict(list)
    for rule in rules:
        if rule.gap:
            by_gap[rule.gap, rule.condition == NEVER].append(rule.candidate)
    for (gap, is_whole), labels in by_gap.items():
        who = f"{count(len(labels), 'candidate')} ({first_few(labels, 2)})"
        if is_whole:
            yield f"`valid` cannot be exported for {who}, so they are chosen only for measured shapes: {gap}"
        else:
            yield (
                f"part of `valid` cannot be exported for {who}, so where that part decides, they are chosen "
                f"only for measured shapes: {gap}"
            )


def _has_failed(label: str, entry: Entry, table: Table) -> bool:
    failed = (p for p, row in table.times.items() if p.dtype == entry.dtype and row.get(label) == math.inf)
    return any(holds(entry.rule(label), problem.values) for problem in failed)
