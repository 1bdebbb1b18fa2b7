"""A predictor's .mlgo file: what it says for one device, and how far that can be trusted."""

from collections.abc import Callable
from functools import lru_cache

from mlgo.errors import MlgoError
from mlgo.files import StrPath, read_file
from mlgo.gemm.config import Config, config_obstacle
from mlgo.gemm.problem import Problem
from mlgo.heuristics.card import Facts, card_path, read_card
from mlgo.heuristics.dotmlgo.reader import MAX_BYTES, parse
from mlgo.heuristics.forest import Forest, Forests
from mlgo.runtime.choice import Choice
from mlgo.runtime.shortcut import Shortcut
from mlgo.timings.setup import Setup

_obstacle = lru_cache(maxsize=1024)(config_obstacle)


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
        from mlgo.heuristics.model import is_model, read_model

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
