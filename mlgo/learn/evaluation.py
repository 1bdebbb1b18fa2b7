"""Scores a .mlgo file or a model on a table of times."""

from dataclasses import dataclass, replace

from mlgo.acl.rules import obeyed
from mlgo.errors import MlgoError
from mlgo.gemm.config import ACL_DEFAULT, Candidate
from mlgo.store.records import Table
from mlgo.trees.load import Chooser, TreeFile
from mlgo.trees.scores import Choices, Score, Scores, Times, score, summarise


@dataclass(frozen=True)
class Evaluation:
    ip: str
    dtype: str
    overall: Score
    obeyed: Score | None  # against the best that ACL obeys, for trees trained for it, where that differs
    uncovered: int | None  # problems far from those in training; None with no card
    scores: Scores  # it has no `unseen` or `measured` unless a card or a model lists the problems


def evaluate(file: TreeFile, table: Table) -> list[Evaluation]:
    """An evaluation for each ip and data type in the file whose choices the table has timed."""
    held, evaluations, example = file.choosers, [], ""
    for trees in held:
        times = {problem: row for problem, row in table.times.items() if problem.dtype == trees.dtype}
        chosen = {problem: str(trees.choose(problem) or "no answer") for problem in times}
        example = next((f"for {problem} it gives {label}" for problem, label in chosen.items()), example)
        if evaluation := _evaluate(trees, times, chosen, table.baselines(times)):
            evaluations.append(evaluation)
    if not example:
        ours, theirs = {trees.dtype for trees in held}, {problem.dtype for problem in table.times}
        raise MlgoError(
            f"{file.path} has trees for {', '.join(sorted(ours)) or 'no data type'}, but the table's "
            f"problems are {', '.join(sorted(theirs))}"
        )
    if all(len(row) < 2 for row in table.times.values()):
        raise MlgoError("no problem in the table has two candidates, so there is no best to score against")
    if not evaluations:
        raise MlgoError(f"the table has no time for anything that {file.path} chooses: {example}")
    return evaluations


def _evaluate(trees: Chooser, times: Times, chosen: Choices, baselines: Choices) -> Evaluation | None:
    facts = trees.facts
    default = facts and facts.scores.default
    baselines = dict.fromkeys(times, default.candidate) if default else baselines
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
    kept.add(ACL_DEFAULT)
    return {problem: {c: time for c, time in row.items() if c in kept} for problem, row in times.items()}
