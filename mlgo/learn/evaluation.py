"""Scores a .mlgo file or a model on a table of times."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace

from mlgo.acl.obeys import obeyed
from mlgo.errors import MlgoError
from mlgo.files import StrPath, read_file
from mlgo.gemm.candidate import Candidate
from mlgo.gemm.problem import Problem
from mlgo.heuristics.card import Facts, read_card
from mlgo.heuristics.dotmlgo.reader import MAX_BYTES, parse
from mlgo.heuristics.model import is_model, read_model
from mlgo.heuristics.scores import Choices, Score, Scores, Times, score, summarise
from mlgo.timings.records import Table
from mlgo.value import Value


class Evaluation(Value):
    ip: str
    dtype: str
    overall: Score
    obeyed: Score | None  # against the best that ACL obeys, for trees trained for it, where that differs
    uncovered: int | None  # problems beyond the trained range; None with no card
    scores: Scores  # it has no `unseen` or `measured` for a .mlgo file, which does not list its problems


@dataclass(frozen=True, slots=True)
class _Chooser:
    ip: str
    dtype: str
    choose: Callable[[Problem], object]
    facts: Facts | None
    trained_on: Collection[Problem] | None


def evaluate(path: StrPath, table: Table) -> list[Evaluation]:
    """One for each ip and data type in the file whose choices the table has timed."""
    held, evaluations, example = list(_read(path)), [], ""
    for trees in held:
        times = {problem: row for problem, row in table.times.items() if problem.dtype == trees.dtype}
        chosen = {problem: str(trees.choose(problem) or "no answer") for problem in times}
        example = next((f"for {problem} it gives {label}" for problem, label in chosen.items()), example)
        if evaluation := _evaluate(trees, times, chosen):
            evaluations.append(evaluation)
    if not example:
        ours, theirs = {trees.dtype for trees in held}, {problem.dtype for problem in table.times}
        raise MlgoError(
            f"{path} has trees for {', '.join(sorted(ours)) or 'no data type'}, but the table's problems "
            f"are {', '.join(sorted(theirs))}"
        )
    if not evaluations:
        raise MlgoError(f"the table has no time for anything that {path} chooses: {example}")
    return evaluations


def _read(path: StrPath) -> Iterator[_Chooser]:
    if is_model(path):
        yield from (_Chooser(e.ip, e.dtype, e.choose, e, set(e.problems)) for e in read_model(path))
        return
    content = read_file(path, limit=MAX_BYTES)
    forests, card = parse(content, str(path)), read_card(path)
    for (ip, dtype), forest in forests.items():
        facts = card.facts(ip, dtype) if card and card.describes(content) else None
        yield _Chooser(ip, dtype, forest.config, facts, None)


def _evaluate(trees: _Chooser, times: Times, chosen: Choices) -> Evaluation | None:
    facts = trees.facts
    default = facts and facts.scores.default
    baselines = dict.fromkeys(times, default.candidate) if default else {}
    if not (overall := score(times, chosen, baselines)):
        return None
    scores = summarise(times, unseen={}, measured={}, baselines=baselines)
    if trees.trained_on is not None:
        seen = {problem: label for problem, label in chosen.items() if problem in trees.trained_on}
        unseen = {problem: label for problem, label in chosen.items() if problem not in seen}
        scores = replace(
            scores, unseen=score(times, unseen, baselines), measured=score(times, seen, baselines)
        )
    within_acl = (
        score(_obeyed(times, trees.dtype), chosen, baselines) if facts and facts.reader == "acl" else None
    )
    uncovered = sum(not facts.covers(problem) for problem in times) if facts else None
    return Evaluation(
        trees.ip, trees.dtype, overall, within_acl if within_acl != overall else None, uncovered, scores
    )


def _obeyed(times: Times, dtype: str) -> Times:
    labels = {label for row in times.values() for label in row}
    kept = {label for label in labels if (config := Candidate(label).config) and obeyed(config, dtype)}
    return {problem: {c: time for c, time in row.items() if c in kept} for problem, row in times.items()}
