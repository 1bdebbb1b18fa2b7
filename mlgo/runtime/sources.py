"""What a predictor knows without timing anything: its trees, and the searches in its tuning file."""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING, Literal, NamedTuple, cast

from mlgo.errors import warn
from mlgo.files import StrPath
from mlgo.gemm.config import Config, from_label
from mlgo.gemm.problem import Problem
from mlgo.runtime.choice import Choice
from mlgo.runtime.lazy_device import LazyDevice
from mlgo.runtime.neighbours import CLOSE, REACH, Neighbours
from mlgo.runtime.trees import Trees, load_trees
from mlgo.runtime.trouble import tolerated

if TYPE_CHECKING:
    from mlgo.runtime.config_search import Hints
    from mlgo.runtime.tuning_file import Outcomes, TuningFile
    from mlgo.timings.searches import SearchResult

_NEIGHBOURS = 8  # that a search learns from
_LEADING_NEIGHBOURS = 3  # whose winners it times first


class Guess(NamedTuple):
    """A config for a problem that has had no search."""

    config: Config
    source: Literal["tree", "neighbour"]
    origin: str


class Sources:
    """Any thread may read while one writes, since the tables are replaced and never changed."""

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
        self.outcomes: Outcomes = {}
        self._neighbours = Neighbours(())
        self.trees = Trees("no .mlgo file was given", {}, {})
        if file is not None:
            name = device.setup.ip if ip is None else ip
            with tolerated("going on without trees", strict=strict) as troubles:
                self.trees = load_trees(file, name, warn)
            if troubles:
                self.trees = Trees(troubles[0], {}, {})
        if not self.offline:
            self.recall()
        for remark in self.trees.other_drivers(device.setup) if device.found else ():
            warn(remark)

    @cached_property
    def tuning_file(self) -> TuningFile:
        from mlgo.runtime.tuning_file import TuningFile

        return TuningFile(self._tuning_path, writable=self._tuning, strict=self._strict)

    def recall(self) -> None:
        if self.tuning_file.exists():
            self.remember(self.tuning_file.outcomes(self._device.setup))

    def remember(self, outcomes: Outcomes) -> None:
        self.outcomes = self.outcomes | outcomes
        self._neighbours = Neighbours(self.outcomes)

    def close(self) -> None:
        if "tuning_file" in vars(self):
            self.tuning_file.close()

    def ask_trees(self, problem: Problem) -> tuple[Config | None, str]:
        """As `Trees.ask`, with an image checked against the device."""
        config, miss = self.trees.ask(problem)
        checked = config and config.export_cl_image and not self.offline
        if config and checked and (why := self._device.obstacle(problem, config)):
            return None, f"{self.trees.name} gives {config}, which cannot run here: {why}"
        return config, miss

    def measured(
        self, outcome: SearchResult, source: Literal["measured", "tuned"] = "measured", why: str = ""
    ) -> Choice:
        ending = "ran to its end" if outcome.complete else "was ended by its budget"
        if outcome.inherited:
            ending += " with another version of the kernels"
        reason = (
            f"{why}it took {outcome.time_us:.4g} us in a search at level {outcome.level} that {ending}, "
            f"kept in {self.tuning_file.name}"
        )
        return Choice(_config(outcome), source, reason, launch=outcome.launch)

    def stand_in(self, problem: Problem, miss: str, why: str) -> Choice:
        """The best answer with no timing. `why` says why there is none."""
        if guesses := self.guesses(problem):
            config, source, origin = guesses[0]
            return Choice(config, source, f"{why}. It takes {origin}", miss=miss)
        config = self._device.default(problem.dtype, offline=self.offline)
        return Choice(config, "default", f"{why}. It takes the default config", miss=miss)

    def guesses(self, problem: Problem) -> list[Guess]:
        """Best first: the configs of close neighbours, of the trees, and of other neighbours."""
        close, others = list[Guess](), list[Guess]()
        nearest = self.close_neighbours(problem)
        for neighbour in self._neighbours.nearest(problem, _LEADING_NEIGHBOURS, REACH):
            config = _config(self.outcomes[neighbour])
            if not self._device.obstacle(problem, config):
                guess = Guess(config, "neighbour", f"the config of its tuned neighbour {neighbour}")
                (close if neighbour in nearest else others).append(guess)
        from_trees, _ = self.ask_trees(problem)
        trees = [Guess(from_trees, "tree", "the trees' config")] if from_trees else []
        return [*close, *trees, *others]

    def close_neighbours(self, problem: Problem) -> list[Problem]:
        return self._neighbours.nearest(problem, _NEIGHBOURS, CLOSE)

    def hints(self, problem: Problem) -> Hints:
        from mlgo.runtime.config_search import Hints

        leads = [str(guess.config) for guess in self.guesses(problem)]
        if earlier := self.outcomes.get(problem):
            leads.insert(0, earlier.candidate)
        in_use = frozenset(o.candidate for other, o in self.outcomes.items() if other.dtype == problem.dtype)
        nearest = self._neighbours.nearest(problem, _NEIGHBOURS)
        return Hints(leads, in_use, nearest, self.close_neighbours(problem))


def _config(outcome: SearchResult) -> Config:
    return cast(Config, from_label(outcome.candidate))
