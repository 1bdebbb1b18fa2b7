"""The model: a JSON file that has an entry for each ip and data type."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

from mlgo.document import format_document, read_document
from mlgo.errors import FormatError, MlgoError
from mlgo.files import Kind, StrPath, write_file
from mlgo.gemm.config import Strategy, from_label, from_leaf
from mlgo.gemm.problem import FEATURES, Problem, float32
from mlgo.store.workload import StoredWorkload
from mlgo.trees.entry import Entry, Facts, Guard, Ranking, fields_of_facts
from mlgo.trees.forest import Forest
from mlgo.trees.tree import COMPARISONS, MAX_NODES, Condition, Leaf, Tree, assemble, leaves, nodes, spell

T = TypeVar("T")
_Preorder: TypeAlias = tuple[tuple[str, str, float] | str, ...]


@dataclass(frozen=True)
class _StoredForest:
    strategy: _Preorder
    configs: dict[str, _Preorder]


@dataclass(frozen=True, kw_only=True)
class _StoredEntry1(Facts):
    tree: _Preorder  # its leaves are the first candidate of each ranking
    pins: tuple[tuple[int, int, int, int, str], ...]
    forest: _StoredForest | None
    problems: tuple[tuple[int, int, int, int], ...]


@dataclass(frozen=True, kw_only=True)
class _StoredEntry2(_StoredEntry1):
    next_best: tuple[Ranking, ...]  # the rest of each ranking
    guards: dict[str, Guard]
    candidates: Ranking


@dataclass(frozen=True, kw_only=True)
class _StoredEntry(_StoredEntry2):
    pins_only: tuple[str, ...]
    networks: tuple[StoredWorkload, ...]


@dataclass(frozen=True)
class _StoredModel1:
    entries: tuple[_StoredEntry1, ...]


@dataclass(frozen=True)
class _StoredModel2(_StoredModel1):
    entries: tuple[_StoredEntry2, ...]


@dataclass(frozen=True)
class _StoredModel(_StoredModel1):
    entries: tuple[_StoredEntry, ...]


def write_model(path: StrPath, entries: Iterable[Entry]) -> None:
    text = format_document("model", _StoredModel(tuple(map(_store, entries))), version=3)
    write_file(path, Kind.MODEL, text)


def read_model(path: StrPath) -> list[Entry]:
    """The entries of a model. Raises `FormatError`, naming the file and the field, if anything is amiss."""
    if not (file := Path(path)).exists():
        other = min(file.parent.glob("*.model.json"), default=None)
        remedy = f"name one, as in --model {other}" if other else "run `mlgo train` first, or give --model"
        raise MlgoError(f"there is no model {path}: {remedy}")
    entries = []
    model = read_document(path, "model", _StoredModel1, _StoredModel2, _StoredModel)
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
        candidates = tuple(dict.fromkeys([*labels, *(pin[4] for pin in old.pins)]))
        old = _StoredEntry2(**vars(old), next_best=((),) * len(labels), guards={}, candidates=candidates)
    return _StoredEntry(**vars(old), pins_only=(), networks=())


def _store(entry: Entry) -> _StoredEntry:
    forest = None
    if entry.forest and entry.forest.strategy:
        configs = {
            str(strategy): _flatten(tree, lambda leaf, s=strategy: from_leaf(s, leaf))
            for strategy, tree in entry.forest.configs.items()
        }
        forest = _StoredForest(_flatten(entry.forest.strategy), configs)
    return _StoredEntry(
        **fields_of_facts(entry),
        tree=_flatten(entry.tree, lambda ranking: ranking[0]),
        next_best=tuple(leaf.value[1:] for leaf in leaves(entry.tree)),
        guards=entry.guards,
        candidates=entry.candidates,
        pins=tuple((*problem.shape, label) for problem, label in entry.pins.items()),
        forest=forest,
        problems=tuple(problem.shape for problem in entry.problems),
        pins_only=entry.pins_only,
        networks=tuple(map(StoredWorkload.of, entry.networks)),
    )


def _restore(stored: _StoredEntry) -> Entry:
    def problem(m: int, n: int, k: int, b: int) -> Problem:
        return Problem(m, n, k, b=b, dtype=stored.dtype)

    forest = None
    if stored.forest:
        configs = {Strategy(name): _config_tree(name, tree) for name, tree in stored.forest.configs.items()}
        forest = Forest(_tree(stored.forest.strategy, Strategy), configs)
    return Entry(
        **fields_of_facts(stored),
        tree=_ranking_tree(stored),
        guards=stored.guards,
        candidates=stored.candidates,
        pins={problem(*pin[:4]): pin[4] for pin in stored.pins},
        forest=forest,
        problems=tuple(problem(*shape) for shape in stored.problems),
        pins_only=stored.pins_only,
        networks=tuple(network.restored(stored.dtype) for network in stored.networks),
    )


def _ranking_tree(stored: _StoredEntry) -> Tree[Ranking]:
    rests = iter(stored.next_best)
    tree = _tree(stored.tree, lambda label: (label, *next(rests, ())))
    rankings = [leaf.value for leaf in leaves(tree)]
    if len(rankings) != len(stored.next_best):
        raise ValueError("next_best should have a list for each leaf of the tree")
    named = {label for ranking in rankings for label in ranking} | {pin[4] for pin in stored.pins}
    if unknown := (named | stored.guards.keys()) - set(stored.candidates):
        raise ValueError(f"{min(unknown)!r:.60} is not one of the candidates")
    return tree


def _flatten(tree: Tree[Any], label: Callable[..., object] = str) -> _Preorder:
    if len(preorder := list(nodes(tree))) > MAX_NODES:
        raise MlgoError(
            f"no model was written: a tree has {len(preorder):,} nodes, but ACL loads at most {MAX_NODES:,}. "
            "Use fewer problems, or `mlgo train --max-leaves`"
        )
    return tuple(
        str(label(n.value)) if isinstance(n, Leaf) else (n.feature, n.op, float(spell(n.threshold)))
        for n in preorder
    )


def _config_tree(strategy: str, preorder: _Preorder) -> Tree[tuple[int, ...]]:
    def leaf(label: str) -> tuple[int, ...]:
        if not (config := from_label(label)) or config.strategy != strategy:
            raise ValueError(f"{label!r:.60} is not a {strategy} config")
        return config.leaf

    return _tree(preorder, leaf)


def _tree(preorder: _Preorder, leaf: Callable[[str], T]) -> Tree[T]:
    if len(preorder) > MAX_NODES:
        raise ValueError(f"a tree has more than {MAX_NODES:,} nodes")
    parts = [Leaf(leaf(node)) if isinstance(node, str) else _condition(*node) for node in preorder]
    try:
        return assemble(parts)
    except (IndexError, ValueError):
        raise ValueError("a tree's nodes do not join up: each branch needs two sides") from None


def _condition(feature: str, op: str, threshold: float) -> Condition:
    if feature not in FEATURES or op not in COMPARISONS or threshold < 0:
        raise ValueError(f"a tree cannot ask whether {feature:.20} {op:.20} {threshold}")
    return feature, op, float32(threshold)
