"""What a predictor knows without timing anything: its trees, and the searches in its tuning file."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Literal, NamedTuple, cast

from mlgo.errors import MlgoError, warn
from mlgo.files import StrPath, read_file
from mlgo.gemm.config import Config, config_obstacle, from_label
from mlgo.gemm.problem import Problem
from mlgo.runtime.device import LazyDevice
from mlgo.runtime.neighbours import CLOSE, REACH, Neighbours
from mlgo.runtime.shortcut import Shortcut
from mlgo.runtime.trouble import warn_on_error
from mlgo.store.records import Setup
from mlgo.trees.dotmlgo import MAX_BYTES, parse
from mlgo.trees.entry import Facts, card_path, read_card
from mlgo.trees.forest import Forest, Forests
from mlgo.value import Value

if TYPE_CHECKING:
    from dataclasses import KW_ONLY

    from mlgo.runtime.search import Hints
    from mlgo.runtime.tuning_file import Outcomes, TuningFile
    from mlgo.store.store import SearchResult

_obstacle = lru_cache(maxsize=1024)(config_obstacle)

_NEIGHBOURS = 8  # that a search learns from
_LEADING_NEIGHBOURS = 3  # whose winners it times first


# § A predictor's answer.


class Choice(Value):
    """The config to run, where it came from, and why."""

    config: Config
    source: Literal["measured", "tree", "tuned", "neighbour", "default"]
    reason: str
    _: KW_ONLY
    launch: str | None = None  # the tuned work-group; None for the derived one
    miss: str = ""  # why the shape needed tuning, if it did not get it


# § A predictor's .mlgo file: what it says for one device, and how far that can be trusted.


class Trees:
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
        if reason := _obstacle(config, problem.dtype):
            return None, f"{self.name} gives {config}, which is invalid: {reason}"
        if (facts := self._facts.get(problem.dtype)) and not facts.covers(problem):
            trained = ", ".join(f"{name} {low} to {high}" for name, (low, high) in facts.ranges.items())
            return config, f"the shape lies far outside those that {self.name} was trained on ({trained})"
        return config, ""

    def covering(self, config: Config) -> Choice:
        """The answer where `ask` finds no miss."""
        return _covering(config, self.name)

    def shortcut(self, dtype: str, *, images: bool) -> Shortcut:
        """To the answers with no miss. Without `images` it leaves those out, for a device to check."""

        def choice_of(config: Config) -> Choice | None:
            usable = not _obstacle(config, dtype) and (images or not config.export_cl_image)
            return self.covering(config) if usable else None

        return Shortcut(self._forests.get(dtype, Forest()), self._facts.get(dtype), choice_of)

    def other_drivers(self, setup: Setup) -> list[str]:
        """Remarks on trees that were timed on this device, but under another driver or other kernels."""
        theirs = {facts.setup for facts in self._facts.values() if facts.setup}
        return sorted(
            f"{self.name} was timed with {' and '.join(other.differences(setup))}. "
            "Its trees still apply; `mlgo tune` would renew them."
            for other in theirs
            if other.device == setup.device and other != setup
        )


@lru_cache(maxsize=1024)
def _covering(config: Config, file: str) -> Choice:
    return Choice(config, "tree", f"the trees in {file} cover this shape")


def load_trees(path: StrPath, ip: str, warn: Callable[[str], None]) -> Trees:
    """Raises if the file is missing, damaged or for another GPU. Trouble with its card is only warned of."""
    forests, facts = read_trees(path, warn)
    if not (ours := {dtype: forest for (name, dtype), forest in forests.items() if name == ip}):
        others = ", ".join(sorted({name for name, _ in forests})) or "no device"
        raise MlgoError(
            f"{path} is for another GPU: it has trees for {others}, not for {ip}. "
            "Run `mlgo tune` on this device, or name one of those as the ip."
        )
    return Trees(str(path), ours, {entry.dtype: entry for entry in facts if entry.ip == ip})


def read_trees(path: StrPath, warn: Callable[[str], None]) -> tuple[Forests, tuple[Facts, ...]]:
    """From a .mlgo file and its card, or from a model."""
    try:
        content = read_file(path, limit=MAX_BYTES)
    except FileNotFoundError:
        raise MlgoError(f"{path} is missing: check the path, or make the file with `mlgo tune`") from None
    except OSError as error:
        raise MlgoError(f"cannot read {path}: {error.strerror}") from None
    if not content.lstrip().startswith(b"<"):
        from mlgo.trees.model import is_model, read_model

        if is_model(path):
            entries = read_model(path)
            return {(entry.ip, entry.dtype): entry.forest or Forest() for entry in entries}, tuple(entries)
    try:
        forests = parse(content, str(path))
    except MlgoError as error:
        raise type(error)(f"{error}. The file is damaged: export it again.") from None
    try:
        card = read_card(path)
    except (MlgoError, OSError) as error:
        warn(f"the card is set aside, so the trees answer for every shape: {error}")
        return forests, ()
    if card and not card.describes(content):
        warn(f"{card_path(path)} is stale, since {path} has changed: the trees now answer for every shape")
        return forests, ()
    return forests, card.entries if card else ()


# § What a predictor knows without timing anything: its trees, and the searches in its tuning file.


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
            with warn_on_error("going on without trees", strict=strict) as troubles:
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
        from mlgo.runtime.search import Hints

        leads = [str(guess.config) for guess in self.guesses(problem)]
        if earlier := self.outcomes.get(problem):
            leads.insert(0, earlier.candidate)
        in_use = frozenset(o.candidate for other, o in self.outcomes.items() if other.dtype == problem.dtype)
        nearest = self._neighbours.nearest(problem, _NEIGHBOURS)
        return Hints(leads, in_use, nearest, self.close_neighbours(problem))


def _config(outcome: SearchResult) -> Config:
    return cast(Config, from_label(outcome.candidate))
