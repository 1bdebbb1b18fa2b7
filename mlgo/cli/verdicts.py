"""How `tune` and `verify` print their verdicts."""

from collections.abc import Sequence

from mlgo.cli.output import print_json, print_text
from mlgo.report.verdict import KEEP, plain_verdict, state, worth_installing
from mlgo.store.records import Setup
from mlgo.store.verdicts import Verdict


def print_verdicts(verdicts: Sequence[tuple[Setup, Verdict]], *, verbose: bool = True) -> None:
    several = len({setup for setup, _ in verdicts}) > 1
    paragraphs = []
    for setup, verdict in verdicts:
        statement = state(verdict, setup)
        heading = [f"On {setup}:"] if several else []
        paragraphs.append(heading + (statement.sentences if verbose else statement.essentials))
    if not worth_installing(verdict for _, verdict in verdicts):
        paragraphs.append([KEEP])
    print_text("\n\n".join(map("\n".join, paragraphs)))


def print_verdicts_as_json(verdicts: Sequence[tuple[Setup, Verdict]]) -> None:
    print_json([plain_verdict(setup, verdict) for setup, verdict in verdicts])
