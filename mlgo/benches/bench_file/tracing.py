"""Turns `valid` into a rule for each candidate: runs it on symbols along every branch, then probes it.

A branch that cannot be followed counts as false, so a rule never allows what `valid` would not.
"""

import random
import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from itertools import chain, islice

from mlgo.benches.bench_file.symbols import OutOfRangeError, Path, symbolic_problem
from mlgo.gemm.expression import (
    ALWAYS,
    NEVER,
    all_of,
    any_of,
    conjuncts,
    equality,
    holds,
    negation,
    require_expression,
)
from mlgo.gemm.keys import MAX_DIMENSION, KeyKind, Value
from mlgo.gemm.problem import Problem, problem_of
from mlgo.store.records import Rule, Rules

_MOST_PATHS = 2000  # for one candidate
_MOST_VALUES = 64  # of a key that is given each of its values in turn
_PROBES, _FEWEST_PROBES, _PROBING_S = 5000, 100, 2.0  # for each candidate; and the time for them all
_MODEST = 5000  # up to this, no probe comes near the limit of a double

Valid = Callable[[Problem], object]
"""`valid`, for one candidate."""


def rules_of(
    valids: Mapping[str, Valid], problems: Sequence[Problem], explain: Callable[[BaseException], str]
) -> Rules:
    """The rule of each candidate, for the data type and keys of `problems`, which are those in training."""
    columns = zip(*(problem.shape for problem in problems), strict=True)
    seen = {name: sorted(set(column)) for name, column in zip(problems[0].keys.names, columns, strict=True)}
    rules = [_Tracer(valid, problems[0], seen, explain).rule(label) for label, valid in valids.items()]
    constants = {int(digits) for rule in rules for digits in re.findall(r"\b\d{1,10}\b", rule.condition)}
    probes = [(probe, probe.values) for probe in islice(_probes(problems, seen, sorted(constants)), _PROBES)]
    return tuple(_checked(rule, valids[rule.candidate], probes, _PROBING_S / len(rules)) for rule in rules)


class _NeedsValuesError(Exception):
    """`valid` can be followed only if this key has a real value."""

    def __init__(self, key: str) -> None:
        self.key = key


class _Tracer:
    def __init__(
        self,
        valid: Valid,
        like: Problem,
        seen: Mapping[str, Sequence[Value]],
        explain: Callable[[BaseException], str],
    ) -> None:
        self._valid, self._keys, self._dtype = valid, like.keys, like.dtype
        self._seen, self._explain = seen, explain
        self._paths_left, self._gap = _MOST_PATHS, ""

    def rule(self, label: str) -> Rule:
        try:
            require_expression(condition := self._condition({}), self._keys)
        except (ValueError, SyntaxError, RecursionError, MemoryError):
            return Rule(label, NEVER, "it has too many branches")
        return Rule(label, condition, self._gap)

    def _condition(self, fixed: Mapping[str, Value], unknown: Set[str] = frozenset()) -> str:
        """Where `valid` holds, given the values of some keys. A path that needs an `unknown` one is false."""
        try:
            return self._after([], fixed, unknown)
        except _NeedsValuesError as need:
            key = need.key
        if key in self._keys.of_kind(KeyKind.FLAG):
            return _choice(key, *(self._condition({**fixed, key: value}, unknown) for value in (True, False)))
        on_any_value, by_condition = self._condition(fixed, unknown | {key}), defaultdict(list)
        for value in self._seen[key]:
            if (condition := self._condition({**fixed, key: value}, unknown)) != on_any_value:
                by_condition[condition].append(equality(key, value))
        on_seen_values = (all_of((any_of(tests), condition)) for condition, tests in by_condition.items())
        return any_of((on_any_value, *on_seen_values))

    def _after(self, outcomes: list[bool], fixed: Mapping[str, Value], unknown: Set[str]) -> str:
        """Where `valid` holds, given the outcomes of its first tests."""
        path = Path(outcomes)
        condition = ALWAYS if self._follow(path, fixed, unknown) else NEVER
        for place in reversed(range(len(outcomes), len(path.tests))):
            otherwise = self._after([*outcomes, *[True] * (place - len(outcomes)), False], fixed, unknown)
            condition = _choice(path.tests[place], condition, otherwise)
        return condition

    def _follow(self, path: Path, fixed: Mapping[str, Value], unknown: Set[str]) -> bool:
        self._paths_left -= 1
        if self._paths_left < 0:
            raise ValueError("there are too many paths")
        try:
            is_valid = bool(self._valid(symbolic_problem(path, self._keys, self._dtype, fixed)))
        except (ZeroDivisionError, OutOfRangeError):
            is_valid = False
        except BaseException as error:
            is_valid = False
            if not path.ending:
                self._gap = self._gap or f"with symbols for the keys, {self._explain(error)}"
        if ending := path.ending:
            if ending.key and ending.key not in unknown and len(self._seen[ending.key]) <= _MOST_VALUES:
                raise _NeedsValuesError(ending.key)
            self._gap = self._gap or self._explain(ending)
        return is_valid and not ending


def _choice(test: str, yes: str, no: str) -> str:
    """The condition `yes if test else no`. What both sides end with is said once."""
    if yes == no:
        return yes
    if NEVER in (yes, no):
        return all_of((test, yes)) if no == NEVER else all_of((negation(test), no))
    first, second, shared = conjuncts(yes), conjuncts(no), list[str]()
    while first and second and first[-1] == second[-1]:
        shared.insert(0, first.pop())
        second.pop()
    sides = all_of((test, *first)), all_of((negation(test), *second))
    if not first:
        sides = test, all_of(second)
    elif not second:
        sides = negation(test), all_of(first)
    return all_of((any_of(sides), *shared))


def _probes(
    problems: Sequence[Problem], seen: Mapping[str, Sequence[Value]], constants: Sequence[int]
) -> Iterator[Problem]:
    """Problems near the measured ones, on and beside the rules' constants, and anywhere at all."""
    draw, keys = random.Random(0), problems[0].keys

    def number() -> int:
        base = draw.choice(
            (draw.choice(constants or [1]), 2 ** draw.randrange(14), round(2 ** draw.uniform(0, 32)))
        )
        return min(
            max(base * draw.choice((1, 1, draw.randrange(40))) + draw.choice((0, 0, 1, -1)), 0), MAX_DIMENSION
        )

    def value(name: str, kind: KeyKind) -> Value:
        if kind is KeyKind.WORD:
            return draw.choice([*seen[name], "another"])
        return draw.random() < 0.5 if kind is KeyKind.FLAG else number()

    def moved() -> Iterator[Problem]:
        while True:
            origin, share = draw.choice(problems), draw.choice((0.3, 1))
            keyed = zip(keys.names, keys.kinds, origin.shape, strict=True)
            shape = [value(name, kind) if draw.random() < share else old for name, kind, old in keyed]
            yield problem_of(keys, shape, origin.dtype)

    return chain(draw.sample(problems, min(len(problems), _FEWEST_PROBES // 2)), moved())


def _checked(
    rule: Rule, valid: Valid, probes: Sequence[tuple[Problem, Mapping[str, Value]]], seconds: float
) -> Rule:
    """The rule if `valid` agrees with it. Code that hides a symbol, or has a memory, may not."""
    deadline = time.monotonic() + seconds
    for number, (problem, values) in enumerate(probes):
        if number >= _FEWEST_PROBES and time.monotonic() > deadline:
            break
        is_allowed = holds(rule.condition, values)
        if not is_allowed and (rule.gap or any(values[name] > _MODEST for name in problem.keys.numbers)):  # type: ignore[operator]
            continue
        try:
            is_valid = bool(valid(problem))
        except Exception:
            is_valid = False
        if is_valid != is_allowed:
            gap = "it answers otherwise for real values than for symbols"
            rule = Rule(rule.candidate, NEVER if is_allowed else rule.condition, gap)
    return rule
