"""What a predictor knows without timing anything: its trees, and the searches in its tuning file."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Literal, NamedTuple, cast

from mlgo.errors import MlgoError, warn, warn_on_error
from mlgo.files import StrPath
from mlgo.gemm.config import Config, config_obstacle, from_label
from mlgo.gemm.neighbours import CLOSE, NEAREST, REACH, Neighbours
from mlgo.gemm.problem import Problem
from mlgo.runtime.device import LazyDevice
from mlgo.store.setup import Setup
from mlgo.trees.entry import Facts, Ranking
from mlgo.trees.forest import Forest
from mlgo.trees.load import load_trees

if TYPE_CHECKING:
    from mlgo.runtime.tuning_file import TuningFile
    from mlgo.store.records import SearchResult

_LEADING_NEIGHBOURS = 3  # whose winners a search times first


@dataclass(frozen=True)
class Choice:
    """The config to run, where it came from, and why."""

    config: Config
    source: Literal["measured", "tree", "tuned", "neighbour", "default"]
    reason: str
    _: KW_ONLY
    launch: str | None = None  # the tuned work-group; None for the derived one
    miss: str = ""  # why the shape needed tuning, if it did not get it


class Trees:
    """What a predictor's file says for its device, and how far that can be trusted."""

    def __init__(self, name: str, forests: dict[str, Forest], facts: dict[str, Facts]) -> None:
        """`forests` and `facts` are by data type. With no forests, `name` says why."""
        self.name, self._forests, self._facts = name, forests, facts

    def ask(self, problem: Problem) -> tuple[Config | None, str]:
        """A valid config if there is one, and the miss: why it is in doubt, or why there is none."""
        if (forest := self._forests.get(problem.dtype)) is None:
            return None, f"{self.name} has no {problem.dtype} trees" if self._forests else self.name
        if (config := forest.config(problem)) is None:
            why = (
                "leaves this shape to ACL's own choice"
                if forest.defers(problem)
                else "lacks a tree that this shape needs"
            )
            return None, f"{self.name} {why}"
        if reason := config_obstacle(config, problem.dtype):
            return None, f"{self.name} gives {config}, which is invalid: {reason}"
        if (facts := self._facts.get(problem.dtype)) and not facts.covers(problem):
            return config, f"the shape lies far outside those that {self.name} was trained on"
        return config, ""

    def shortlist(self, problem: Problem) -> Ranking:
        """The configs that are worth timing on a shape that was not measured, if the card has any."""
        facts = self._facts.get(problem.dtype)
        return facts.shortlist(problem) if facts else ()

    def other_drivers(self, setup: Setup) -> list[str]:
        """Remarks on trees that were timed on this device, but under another driver or other kernels."""
        theirs = {facts.setup for facts in self._facts.values() if facts.setup}
        return sorted(
            f"{self.name} was timed with {' and '.join(other.differences(setup))}. "
            "Its trees still apply; `mlgo tune` would renew them."
            for other in theirs
            if other.device == setup.device and other != setup
        )


class Guess(NamedTuple):
    """A config for a problem that has had no search."""

    config: Config
    source: Literal["tree", "neighbour"]
    origin: str


class Sources:
    """Trees and searches. Any thread may read while one writes, since `searches` is replaced whole."""

    def __init__(
        self,
        device: LazyDevice,
        file: StrPath | None,
        ip: str | None,
        tuning_file: StrPath | None,
        *,
        tuning: bool,
        strict: bool,
    ) -> None:
        self._device, self._tuning_path, self._tuning, self._strict = device, tuning_file, tuning, strict
        self.offline = ip is not None and not tuning and tuning_file is None
        self.searches: dict[Problem, SearchResult] = {}
        self.shortlisted: dict[Problem, SearchResult] = {}  # too brief to guide a neighbour
        self._old_winners: Mapping[Problem, Config] = {}  # with another version of the kernels
        self._neighbours = Neighbours(())
        self.trees = Trees("no .mlgo file was given", {}, {})
        if file is not None:
            name = device.setup.ip if ip is None else ip
            with warn_on_error("going on without trees", strict=strict) as troubles:
                self.trees = _trees_for(file, name)
            if troubles:
                self.trees = Trees(troubles[0], {}, {})
        if not self.offline:
            self.recall()
        if device.found:
            for remark in self.trees.other_drivers(device.setup):
                warn(remark)

    @cached_property
    def tuning_file(self) -> TuningFile:
        from mlgo.runtime.tuning_file import TuningFile

        return TuningFile(self._tuning_path, writable=self._tuning, strict=self._strict)

    def recall(self) -> None:
        """Read the tuning file again."""
        if self.tuning_file.exists():
            searches, self._old_winners = self.tuning_file.read(self._device.setup)
            self.shortlisted |= {p: found for p, found in searches.items() if found.of_shortlist}
            self.remember({p: found for p, found in searches.items() if not found.of_shortlist})

    def remember(self, searches: Mapping[Problem, SearchResult]) -> None:
        self.searches = {**self.searches, **searches}
        self._neighbours = Neighbours(self.searches)

    def close(self) -> None:
        if "tuning_file" in vars(self):
            self.tuning_file.close()

    def ask_trees(self, problem: Problem) -> tuple[Config | None, str]:
        """The answer of `Trees.ask`, with an image checked against the device."""
        config, miss = self.trees.ask(problem)
        checked = config and config.export_cl_image and not self.offline
        if config and checked and (why := self._device.obstacle(problem, config)):
            return None, f"{self.trees.name} gives {config}, which cannot run here: {why}"
        return config, miss

    def measured(
        self, search: SearchResult, source: Literal["measured", "tuned"] = "measured", why: str = ""
    ) -> Choice:
        ending = "ran to its end" if search.complete else "was ended by its budget"
        where = f"in a search at level {search.level} that {ending}"
        if search.of_shortlist:
            where = f"in heats of the shortlist in {self.trees.name}"
        reason = f"{why}it took {search.time_us:.4g} us {where}, kept in {self.tuning_file.name}"
        return Choice(_config(search), source, reason, launch=search.launch)

    def stand_in(self, problem: Problem, miss: str, why: str) -> Choice:
        """The best answer with no timing. `why` says why there is none."""
        if guesses := self.guesses(problem):
            config, source, origin = guesses[0]
            return Choice(config, source, f"{why}. It takes {origin}", miss=miss)
        config = self._device.default(problem.dtype, offline=self.offline)
        return Choice(config, "default", f"{why}. It takes the default config", miss=miss)

    def guesses(self, problem: Problem) -> list[Guess]:
        """Configs to take or try, best first: of close neighbours, of the trees, and of other neighbours."""
        close, others = list[Guess](), list[Guess]()
        nearest = self.close_neighbours(problem)
        for neighbour in self._neighbours.nearest(problem, _LEADING_NEIGHBOURS, REACH):
            config = _config(self.searches[neighbour])
            if not self._device.obstacle(problem, config):
                guess = Guess(config, "neighbour", f"the config of its tuned neighbour {neighbour}")
                (close if neighbour in nearest else others).append(guess)
        if old := self._old_guess(problem):
            close.append(old)
        from_trees, _ = self.ask_trees(problem)
        trees = [Guess(from_trees, "tree", "the trees' config")] if from_trees else []
        return [*close, *trees, *others]

    def close_neighbours(self, problem: Problem) -> list[Problem]:
        return self._neighbours.nearest(problem, NEAREST, CLOSE)

    def _old_guess(self, problem: Problem) -> Guess | None:
        """The winner with another version of the kernels, on this problem or else on a close one."""
        winners = self._old_winners
        for tuned in [problem] if problem in winners else Neighbours(winners).nearest(problem, 1, CLOSE):
            if not self._device.obstacle(problem, winners[tuned]):
                origin = f"the config that won on {tuned} with another version of the kernels"
                return Guess(winners[tuned], "neighbour", origin)
        return None


def _trees_for(path: StrPath, ip: str) -> Trees:
    """The trees of one GPU. Raises if the file is missing, damaged or for another."""
    file = load_trees(path)
    for warning in file.warnings:
        warn(warning)
    if not (ours := [chooser for chooser in file.choosers if chooser.ip == ip]):
        raise MlgoError(
            f"{path} is for another GPU: it has trees for {', '.join(file.ips) or 'no device'}, not for "
            f"{ip}. Run `mlgo tune` on this device, or name one of those as the ip."
        )
    forests = {chooser.dtype: chooser.forest or Forest() for chooser in ours}
    return Trees(str(path), forests, {chooser.dtype: chooser.facts for chooser in ours if chooser.facts})


def _config(search: SearchResult) -> Config:
    return cast(Config, from_label(search.candidate))
