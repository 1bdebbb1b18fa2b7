"""The challenge: new trees take on the incumbent's, and the file changes only where they won.

A problem gets a new choice if that won its heats, held up in the race, and made a network faster.
"""

import math
from collections import Counter
from collections.abc import Sequence, Set
from dataclasses import dataclass, replace

from mlgo.benches.base import Bench
from mlgo.collect.race import Race, Withdrawals
from mlgo.collect.referee import Contest, Entrant
from mlgo.gemm.config import Candidate
from mlgo.gemm.problem import Problem
from mlgo.learn.overrule import may_run, mended, overruled, winners, with_choices
from mlgo.learn.rules import is_allowed, with_rules
from mlgo.store.records import Table
from mlgo.store.verdicts import Challenge, Gain, Outcome, Verdict
from mlgo.store.workload import problems_of, with_network
from mlgo.trees.entry import Entry
from mlgo.trees.load import Chooser
from mlgo.workflows.agenda import Agenda, unlisted


@dataclass(frozen=True, slots=True)
class Decision:
    """What the file is to hold for one device and data type."""

    entry: Entry
    verdicts: list[Verdict]  # of that entry, on each network
    choices: dict[Problem, str]  # its answers on every problem that is measured or remembered
    losses: list[tuple[Problem, str]]  # the choices that the race found slower
    displaced: dict[Problem, str]  # the incumbent's choices that were beaten
    is_repair: bool  # nothing won, but the incumbent had a choice that could not stay


class _Outcome:
    """What the races of one data type show together.

    A problem may be in several networks, as different layers. Its new choice must hold up in every one of
    them. Then one of them must be faster for the new choices, and none slower.
    """

    def __init__(self, contests: Sequence[Contest]) -> None:
        races = [contest.race for contest in contests if contest.race and contest.race.has_times]
        self.lineups = {lineup.problem: lineup for race in races for lineup in race.lineups}
        self.lost = {problem: label for race in races for problem, label in race.withdrawals().items()}
        unraced: set[Problem] = set()
        for contest in contests:
            raced = contest.race.lineups if contest.race and contest.race.has_times else ()
            unraced |= contest.network.problems.keys() - {lineup.problem for lineup in raced}
        self._not_borne_out = self._back_to_incumbents(unraced) | self.lost
        self._proposed = {race: _gain(race, self._not_borne_out) for race in races}

        won = self._problems_of("faster") - self._problems_of("slower")
        self.withdrawn = self._back_to_incumbents(self.lineups.keys() - won) | self._not_borne_out
        self._final = {race: _gain(race, self.withdrawn) for race in races}
        outcomes = {gain.outcome for gain in self._final.values() if gain}
        self.has_won = "faster" in outcomes and "slower" not in outcomes

    def challenge(self, race: Race, *, had_trees: bool) -> Challenge:
        """One network's part: the choices that the file takes, or else those that were offered."""
        taken = self.has_won and _changes(race, self.withdrawn) > 0
        return Challenge(
            had_trees=had_trees,
            changes=_changes(race, self.withdrawn if taken else self._not_borne_out),
            withdrawn=len(_part_in(race, self._not_borne_out)),
            gain=(self._final if taken else self._proposed).get(race),
            adopted=taken,
        )

    def _problems_of(self, outcome: Outcome) -> set[Problem]:
        races = (race for race, gain in self._proposed.items() if gain and gain.outcome == outcome)
        return {lineup.problem for race in races for lineup in race.lineups}

    def _back_to_incumbents(self, problems: Set[Problem]) -> dict[Problem, Candidate]:
        lineups = (self.lineups[problem] for problem in problems & self.lineups.keys())
        return {x.problem: x.incumbent for x in lineups if x.incumbent and x.choice != x.incumbent}


class Challenger:
    """The new trees of one data type."""

    def __init__(self, trained: Entry, table: Table, agenda: Agenda, bench: Bench, *, images: bool) -> None:
        self._trained, self._images = trained, images
        self._incumbent = self._as_written = agenda.entries.get(trained.dtype)
        gone = unlisted(self._incumbent, bench) if self._incumbent else set()
        self._table = replace(table, unlisted=table.unlisted | gone)
        if self._incumbent:
            self._incumbent = with_rules(
                self._incumbent, self._table, self._incumbent.choices(self._incumbent.problems)
            )
        self._networks = [network for network in agenda.networks if network.dtype == trained.dtype]
        self._tuned = [network for network in self._networks if network in agenda.tuned]
        self._problems = list(dict.fromkeys((*trained.problems, *problems_of(self._networks))))
        asked = {p: [label] for p, label in agenda.incumbents.items() if p.dtype == trained.dtype}
        self._unrunnable = {p for p, x in bench.inspect(asked).items() if not (x.obstacle or x.forms)}

        self._kept = self._what_stays(problems_of(self._networks))
        contested = {p: self._kept[p] for p in problems_of(self._tuned) if p in self._kept}
        self._trees = with_choices(trained, table, self._kept | winners(trained, table, contested))

    @property
    def entrants(self) -> list[Entrant]:
        incumbents = {problem: Candidate(label) for problem, label in self._kept.items()}
        chooser = Chooser.of(self._trees)
        return [Entrant(network, chooser, incumbents, network in self._tuned) for network in self._networks]

    def decide(self, contests: Sequence[Contest]) -> Decision:
        """`contests` may have been held before these trees learnt of the failures that they showed."""
        contests = [contest for contest in contests if contest.network.dtype == self._trained.dtype]
        races = [contest.race for contest in contests if contest.race]
        outcome = _Outcome(contests)
        beaten = {} if outcome.has_won else self._beaten_by_baseline(races)
        entry = self._as_raced(outcome) if outcome.has_won else self._as_it_was(races, beaten)
        unseen_losses = [loss for contest in contests for loss in contest.unseen_losses]
        table = replace(self._table, lost=self._table.lost.union(unseen_losses))
        entry = mended(entry, table)
        is_repair = not outcome.has_won and self._as_written not in (None, entry)
        has_new_rules = self._as_written and self._as_written.rules != entry.rules
        if has_new_rules or (outcome.lineups and entry.setup != self._trained.setup):  # it was raced there
            entry = replace(entry, setup=self._trained.setup, warnings=self._trained.warnings)
        entry = replace(entry, ip=self._trained.ip or entry.ip, networks=tuple(self._networks))

        choices = entry.choices(self._problems)
        lost = ((problem, outcome.lineups[problem].choice) for problem in outcome.lost)
        before = {p: x.incumbent for p, x in outcome.lineups.items() if x.incumbent and outcome.has_won}
        return Decision(
            entry,
            [_with_unseen(self._verdict(x, outcome, beaten), x.unseen, entry, table) for x in contests],
            choices,
            losses=[(problem, label) for problem, label in lost if self._may_run(problem, label)]
            + unseen_losses,
            displaced={problem: label for problem, label in before.items() if label != choices.get(problem)},
            is_repair=is_repair,
        )

    def _as_raced(self, outcome: _Outcome) -> Entry:
        """The new trees. A network's problem that was not raced keeps its choice."""
        raced = {p: outcome.withdrawn.get(p, lineup.choice) for p, lineup in outcome.lineups.items()}
        choices = self._trees.choices(self._problems) | self._kept
        choices |= {problem: label for problem, label in raced.items() if self._may_run(problem, label)}
        return with_choices(self._trained, self._table, choices)

    def _as_it_was(self, races: Sequence[Race], beaten: Withdrawals) -> Entry:
        """The incumbent, with pins where it must change. Trees that rank a barred candidate cannot stay."""
        stand_in = races[0].lineups[0].baseline if races else self._trained.candidates[0]
        choices = self._what_stays(self._problems, stand_in) | dict(beaten)
        incumbent, wrong = self._incumbent, self._table.wrong - set(self._trained.last_resorts)
        gone = self._table.unlisted | self._broken()
        if not incumbent or wrong & set(incumbent.last_resorts) or gone & set(incumbent.candidates):
            return with_choices(self._trained, self._table, choices)
        return overruled(
            incumbent, {p: label for p, label in choices.items() if label != incumbent.choose(p)}
        )

    def _broken(self) -> set[str]:
        """The user's kernels that now fail on several shapes for which the incumbent's tree has them."""
        if not (self._incumbent and self._incumbent.rules):
            return set()
        unpinned = (p for p in self._incumbent.problems if p not in self._incumbent.pins)
        choices = self._incumbent.choices(unpinned).items()
        failures = Counter(c for p, c in choices if self._table.times.get(p, {}).get(c) == math.inf)
        return {label for label, number in failures.items() if number > 1}

    def _what_stays(self, problems: Sequence[Problem], stand_in: str | None = None) -> dict[Problem, str]:
        """The choices if nothing wins: the incumbent's, or else the baseline, or else whatever runs.

        `stand_in` serves where the bench has no baseline.
        """
        runnable = [problem for problem in problems if problem not in self._unrunnable]
        own = self._incumbent.choices(runnable) if self._incumbent else {}
        baselines, stays = self._table.baselines(problems), {}
        for problem in problems:
            labels = [label for label in (own.get(problem), baselines.get(problem, stand_in)) if label]
            if labels:
                labels += self._trained.choices([problem]).values()
                allowed = [c for c in labels if is_allowed(self._trained, self._table, problem, c)]
                if label := next((c for c in labels if self._may_run(problem, c)), next(iter(allowed), None)):
                    stays[problem] = label
        return stays

    def _beaten_by_baseline(self, races: Sequence[Race]) -> Withdrawals:
        """The baseline, where it beat the incumbent's choice in the heats, and then in the race too."""
        beaten = {}
        for race in races:
            for raced in race.incumbents_result({}).problems:
                times = self._table.times.get(raced.problem, {})
                if raced.loses and times.get(raced.baseline, math.inf) < times.get(raced.candidate, 0):
                    beaten[raced.problem] = Candidate(raced.baseline)
        return beaten

    def _verdict(self, contest: Contest, outcome: _Outcome, beaten: Withdrawals) -> Verdict:
        verdict, race = contest.verdict, contest.race
        if not race:
            return verdict
        withdrawn = _part_in(race, outcome.withdrawn)
        challenge = outcome.challenge(race, had_trees=self._incumbent is not None)
        result = race.result(withdrawn) if outcome.has_won else race.incumbents_result(_part_in(race, beaten))
        return replace(verdict, race=result, challenge=challenge)

    def _may_run(self, problem: Problem, label: str) -> bool:
        return may_run(self._trained, self._table, problem, label, images=self._images)


def _with_unseen(verdict: Verdict, race: Race | None, entry: Entry, table: Table) -> Verdict:
    """The verdict with what a race on new shapes says of `entry`, which may differ from the trees in it."""
    if not race:
        return verdict
    changed = {x.problem: x.baseline for x in race.lineups if entry.choose(x.problem) != x.choice}
    if any(entry.choose(problem) != baseline for problem, baseline in changed.items()):
        return replace(verdict, unseen=None)
    lost = {problem for problem, _ in table.lost}
    fenced = sum(x.problem in lost and entry.choose(x.problem) == x.baseline for x in race.lineups)
    return replace(verdict, unseen=race.result(changed), mended=fenced)


def _gain(race: Race, withdrawals: Withdrawals) -> Gain | None:
    return race.gain_over_incumbent(_part_in(race, withdrawals))


def _changes(race: Race, withdrawals: Withdrawals) -> int:
    return sum(withdrawals.get(x.problem, x.choice) != x.incumbent for x in race.lineups)


def _part_in(race: Race, withdrawals: Withdrawals) -> Withdrawals:
    """Those of all the races' withdrawals that concern one race."""
    return {
        x.problem: label
        for x in race.lineups
        if (label := withdrawals.get(x.problem)) and label in (x.incumbent, x.baseline)
    }


def with_decision(
    entries: Sequence[Entry], earlier: Sequence[Entry], decision: Decision
) -> tuple[list[Entry], Entry]:
    """A file's entries with the one that was decided, and that one as they have it.

    They were `earlier` when this run began. If another run has written the same trees meanwhile, its networks
    keep the choices that it gave them, but for those that this run has beaten.
    """
    ours = decision.entry
    if ours.kernel:  # whose other versions on this GPU are of no more use
        entries = [x for x in entries if (x.kernel, x.ip) != (ours.kernel, ours.ip) or x.setup == ours.setup]

    def is_rival(entry: Entry) -> bool:
        return (entry.kernel, entry.dtype) == (ours.kernel, ours.dtype) and entry.ip in (ours.ip, "")

    if not (theirs := next(filter(is_rival, entries), None)):
        return [*entries, ours], ours
    if theirs not in earlier:
        networks = list(theirs.networks)
        for network in ours.networks:
            if not any(network in entry.networks for entry in filter(is_rival, earlier)):
                networks, _ = with_network(networks, network)
        standing = theirs.choices(problems_of(theirs.networks)).items()
        choices = ours.choices(problems_of(ours.networks))
        choices |= {problem: label for problem, label in standing if label != decision.displaced.get(problem)}
        ours = replace(overruled(ours if decision.displaced else theirs, choices), networks=tuple(networks))
    return [ours if entry is theirs else entry for entry in entries], ours
