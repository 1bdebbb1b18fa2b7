"""The model: a JSON file that has an entry for each ip and data type."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from mlgo.document import ADDED, format_document, read_document
from mlgo.errors import FormatError, MlgoError
from mlgo.files import Kind, StrPath, write_file
from mlgo.gemm.config import Strategy, from_label, from_leaf
from mlgo.gemm.expression import ALWAYS, EXACT, require_expression
from mlgo.gemm.keys import GEMM, Shape
from mlgo.gemm.problem import problem_of
from mlgo.store.records import Rules
from mlgo.store.workload import StoredWorkload
from mlgo.trees.card import StoredFacts
from mlgo.trees.entry import Entry, Facts, Guard, Ranking, fields_of
from mlgo.trees.forest import Forest
from mlgo.trees.formula import Cost
from mlgo.trees.preorder import Preorder, flatten, flatten_rankings, unflatten, unflatten_rankings
from mlgo.trees.tree import Tree, leaves


@dataclass(frozen=True)
class _StoredForest:
    strategy: Preorder
    configs: dict[str, Preorder]


@dataclass(frozen=True)
class _StoredLimits:
    """A guard up to version 3. Each maps a size, or a product such as `mnkb`, to a number."""

    multiples: dict[str, int]
    least: dict[str, int]
    most: dict[str, int]
    erratic: bool

    def restored(self) -> Guard:
        conditions = [
            *(f"{name} % {step} == 0" for name, step in self.multiples.items()),
            *(f"{name} >= {limit}" for name, limit in self.least.items()),
            *(f"{' * '.join(term)} <= {min(limit, EXACT)}" for term, limit in self.most.items()),
        ]
        return Guard(" and ".join(conditions) or ALWAYS, self.erratic)


@dataclass(frozen=True, kw_only=True)
class _StoredEntry1(StoredFacts):
    problems: tuple[Shape, ...] = field()  # which, unlike a card, every model has
    tree: Preorder  # its leaves are the first candidate of each ranking
    pins: tuple[Shape, ...]  # each ends with its candidate
    forest: _StoredForest | None


@dataclass(frozen=True, kw_only=True)
class _StoredEntry2(_StoredEntry1):
    next_best: tuple[Ranking, ...]  # the rest of each ranking
    guards: dict[str, _StoredLimits]
    candidates: Ranking


@dataclass(frozen=True, kw_only=True)
class _StoredEntry3(_StoredEntry2):
    pins_only: tuple[str, ...]
    networks: tuple[StoredWorkload, ...]
    formula: tuple[tuple[str, Cost], ...] = field(default=(), metadata=ADDED)


@dataclass(frozen=True, kw_only=True)
class _StoredEntry(_StoredEntry3):
    guards: dict[str, Guard]  # type: ignore[assignment]
    rules: Rules


@dataclass(frozen=True)
class _StoredModel1:
    entries: tuple[_StoredEntry1, ...]


@dataclass(frozen=True)
class _StoredModel2(_StoredModel1):
    entries: tuple[_StoredEntry2, ...]


@dataclass(frozen=True)
class _StoredModel3(_StoredModel1):
    entries: tuple[_StoredEntry3, ...]


@dataclass(frozen=True)
class _StoredModel(_StoredModel1):
    entries: tuple[_StoredEntry, ...]


def write_model(path: StrPath, entries: Iterable[Entry]) -> None:
    text = format_document("model", _StoredModel(tuple(map(_store, entries))), version=4)
    write_file(path, Kind.MODEL, text)


def read_model(path: StrPath) -> list[Entry]:
    """The entries of a model. Raises `FormatError`, naming the file and the field, if anything is amiss."""
    if not (file := Path(path)).exists():
        other = min(file.parent.glob("*.model.json"), default=None)
        remedy = f"name one, as in --model {other}" if other else "run `mlgo train` first, or give --model"
        raise MlgoError(f"there is no model {path}: {remedy}")
    entries = []
    model = read_document(path, "model", _StoredModel1, _StoredModel2, _StoredModel3, _StoredModel)
    for number, stored in enumerate(model.entries):
        try:
            entries.append(_restore(stored if isinstance(stored, _StoredEntry) else _upgraded(stored)))
        except ValueError as error:
            raise FormatError(f"{path} is damaged: model.entries[{number}]: {error}") from None
    if not entries:
        raise FormatError(f"{path} is damaged: it has no entries")
    return entries


def _upgraded(old: _StoredEntry1) -> _StoredEntry:
    """An entry of an earlier version. Version 1 has one candidate to a leaf, and no others but its pins'."""
    if not isinstance(old, _StoredEntry2):
        labels = [node for node in old.tree if isinstance(node, str)]
        candidates = tuple(dict.fromkeys([*labels, *(_pinned(pin) for pin in old.pins)]))
        old = _StoredEntry2(**vars(old), next_best=((),) * len(labels), guards={}, candidates=candidates)
    if not isinstance(old, _StoredEntry3):
        old = _StoredEntry3(**vars(old), pins_only=(), networks=())
    values = dict(vars(old))
    values["guards"] = {label: limits.restored() for label, limits in old.guards.items()}
    return _StoredEntry(**values, rules=())


def _store(entry: Entry) -> _StoredEntry:
    forest = None
    if entry.forest and entry.forest.strategy:
        configs = {
            str(strategy): flatten(tree, lambda leaf, s=strategy: from_leaf(s, leaf))
            for strategy, tree in entry.forest.configs.items()
        }
        forest = _StoredForest(flatten(entry.forest.strategy), configs)
    tree, next_best = flatten_rankings(entry.tree)
    return _StoredEntry(
        **vars(StoredFacts.of(entry)),
        tree=tree,
        next_best=next_best,
        rules=entry.rules,
        guards=entry.guards,
        candidates=entry.candidates,
        pins=tuple((*problem.shape, label) for problem, label in entry.pins.items()),
        forest=forest,
        pins_only=entry.pins_only,
        networks=tuple(map(StoredWorkload.of, entry.networks)),
        formula=tuple(entry.formula.items()),
    )


def _restore(stored: _StoredEntry) -> Entry:
    for condition in {x.condition for x in stored.rules} | {x.condition for x in stored.guards.values()}:
        require_expression(condition, stored.keys)
    if (stored.forest and stored.keys != GEMM) or (stored.formula and not stored.keys.sizes):
        raise ValueError(f"the keys {stored.keys} allow no such forest or formula")
    forest = None
    if stored.forest:
        configs = {Strategy(name): _config_tree(name, tree) for name, tree in stored.forest.configs.items()}
        forest = Forest(unflatten(stored.forest.strategy, Strategy), configs)
    return Entry(
        **fields_of(Facts, stored.restored()),
        tree=_ranking_tree(stored),
        rules=stored.rules,
        guards=stored.guards,
        candidates=stored.candidates,
        pins={problem_of(stored.keys, pin[:-1], stored.dtype): _pinned(pin) for pin in stored.pins},
        forest=forest,
        formula=dict(stored.formula),
        pins_only=stored.pins_only,
        networks=tuple(network.restored(stored.dtype) for network in stored.networks),
    )


def _ranking_tree(stored: _StoredEntry) -> Tree[Ranking]:
    tree = unflatten_rankings(stored.tree, stored.next_best, stored.keys)
    named = {label for leaf in leaves(tree) for label in leaf.value} | set(map(_pinned, stored.pins))
    if unknown := (named | stored.guards.keys() | dict(stored.formula).keys()) - set(stored.candidates):
        raise ValueError(f"{min(unknown)!r:.60} is not one of the candidates")
    return tree


def _pinned(pin: Shape) -> str:
    if not (pin and isinstance(label := pin[-1], str)):
        raise ValueError("a pin should end with its candidate")
    return label


def _config_tree(strategy: str, preorder: Preorder) -> Tree[tuple[int, ...]]:
    def leaf(label: str) -> tuple[int, ...]:
        if not (config := from_label(label)) or config.strategy != strategy:
            raise ValueError(f"{label!r:.60} is not a {strategy} config")
        return config.leaf

    return unflatten(preorder, leaf)
