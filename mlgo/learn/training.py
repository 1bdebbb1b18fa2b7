"""From a table of times to a model: for each data type, a tree, its pins, DotMLGO's trees and scores."""

import numpy as np

from mlgo.acl.obeys import obeyed
from mlgo.errors import MlgoError
from mlgo.gemm.config import Config, Strategy, flaw, from_label
from mlgo.gemm.features import features
from mlgo.gemm.problem import DTYPES, Problem
from mlgo.heuristics.forest import Forest
from mlgo.heuristics.model import Entry
from mlgo.heuristics.scores import Times, summarise
from mlgo.heuristics.tree import Leaf, answer, leaves
from mlgo.learn.fitting import estimate_regret, fit_tree
from mlgo.learn.pins import choose_pins, room_for_pins, with_pins
from mlgo.learn.projection import graft, relabel
from mlgo.timings.records import Table, Usage

FOLDS = 5
_FLOAT_NATIVE = Config(Strategy.RESHAPED_ONLY_RHS, 4, 4, 4, h0=4, interleave_rhs=True, transpose_rhs=True)


def train(
    table: Table,
    *,
    reader: str | None = None,
    images: bool = True,
    max_leaves: int | None = None,
    seed: int = 0,
) -> list[Entry]:
    """One entry for each data type. `reader` is acl or mlgo; by default, whom the timings are for."""
    reader = reader or (table.setup.reader if table.setup else "mlgo")
    dtypes = [dtype for dtype in DTYPES if any(p.dtype == dtype for p in table.times)]
    if not dtypes:
        raise MlgoError("there are no timings to learn from: run `mlgo collect` or `mlgo import` first")
    return [_entry(table, dtype, reader, images, max_leaves, seed) for dtype in dtypes]


def usable(label: str, dtype: str, reader: str, images: bool) -> bool:
    if not (config := from_label(label)):
        return reader != "acl"
    return (obeyed(config, dtype) if reader == "acl" else not flaw(config, dtype)) and (
        images or not config.export_cl_image
    )


def _entry(table: Table, dtype: str, reader: str, images: bool, max_leaves: int | None, seed: int) -> Entry:
    rows = {p: table.times[p] for p in sorted(table.times) if p.dtype == dtype}
    labels = sorted(c for c in {c for row in rows.values() for c in row} if usable(c, dtype, reader, images))
    kept = set(labels)
    times: Times = {p: r for p, row in rows.items() if (r := {c: t for c, t in row.items() if c in kept})}
    if not times:
        raise MlgoError(f"no {dtype} candidate can be used")
    problems = list(times)
    shapes = np.array([p.shape for p in problems])
    matrix = np.array([[row.get(c, np.nan) for c in labels] for row in times.values()])
    weights = np.array([table.usage.get(p, Usage()).count for p in problems], dtype=float)
    regret = estimate_regret(shapes, matrix, labels)
    tree = fit_tree(shapes, regret, weights, max_leaves, seed)
    pinned = list(choose_pins(tree, problems, regret, weights).items())
    if max_leaves:
        pinned = pinned[: room_for_pins(max_leaves - len(leaves(tree)))]
    pins = {problems[row]: labels[c] for row, c in sorted(pinned)}
    named = relabel(tree, labels.__getitem__)
    unseen: dict[Problem, str] = {}
    for held in np.array_split(np.random.RandomState(seed).permutation(len(problems)), FOLDS):
        rest = np.setdiff1d(np.arange(len(problems)), held)
        if len(held) and len(rest):
            t = fit_tree(shapes[rest], regret[rest], weights[rest], max_leaves, seed)
            unseen |= {problems[i]: labels[answer(t, features(problems[i])) or 0] for i in held}
    measured = {p: pins.get(p) or answer(named, features(p)) or "" for p in problems}
    forest = None
    configs = {c: config for c in labels if (config := from_label(c))}
    if all(c in configs for c in (*pins.values(), *(leaf.value for leaf in leaves(named)))):
        joint = relabel(named, configs.__getitem__)
        trees = {}
        for strategy in Strategy:
            if own := [c for c in configs if configs[c].strategy is strategy]:
                within = regret[:, [labels.index(c) for c in own]]
                scion = relabel(fit_tree(shapes, within, weights, 1, seed), lambda i: configs[own[i]])
                ours = {p: configs[c].leaf for p, c in pins.items() if c in own}
                trees[strategy] = with_pins(
                    relabel(graft(joint, strategy, scion, problems), lambda c: c.leaf), ours
                )
        if reader == "acl" and dtype != "qasymm8":
            trees.setdefault(_FLOAT_NATIVE.strategy, Leaf(_FLOAT_NATIVE.leaf))
        forest = Forest(
            with_pins(
                relabel(joint, lambda c: c.strategy), {p: configs[c].strategy for p, c in pins.items()}
            ),
            trees,
        )
    return Entry(
        ip=table.setup.ip if table.setup else "",
        dtype=dtype,
        reader="acl" if reader == "acl" else "mlgo",
        setup=table.setup,
        ranges={name: (int(c.min()), int(c.max())) for name, c in zip("mnkb", shapes.T, strict=True)},
        scores=summarise(times, unseen=unseen, measured=measured, default=table.defaults.get(dtype)),
        tree=named,
        pins=pins,
        forest=forest,
        problems=tuple(problems),
    )
