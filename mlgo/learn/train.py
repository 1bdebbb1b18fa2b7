"""From a table of times to a model: for each data type, a tree, its pins, DotMLGO's trees and scores."""

import multiprocessing
from dataclasses import replace
from typing import Any

import numpy as np
import sklearn.tree  # noqa: F401  # now, and scipy with it: the jobs must not each load them
from joblib import Parallel, cpu_count, delayed
from threadpoolctl import threadpool_limits

from mlgo.acl.advice import NO_STAND_IN
from mlgo.errors import MlgoError
from mlgo.gemm.ip import Reader
from mlgo.gemm.problem import dtypes_of
from mlgo.learn.dataset import Dataset, dataset, perfect_share
from mlgo.learn.distil import folds
from mlgo.learn.forest import fit_within, guardable, project, strategies
from mlgo.learn.gaussian_process import Array
from mlgo.learn.grow import relabel
from mlgo.learn.pins import heat_winners
from mlgo.learn.policy import fit, fit_unpinned, within_limit
from mlgo.learn.rules import rule_warnings, with_rules
from mlgo.learn.shortlists import fit_shortlists
from mlgo.store.records import Table
from mlgo.text import first_few
from mlgo.trees.entry import Entry, Ranking, ranges_of
from mlgo.trees.scores import summarise
from mlgo.trees.tree import MAX_NODES, Tree

_FOLDS = 5
_PROBLEMS_PER_THREAD = 64  # on fewer, the arrays are so small that threads only queue for the interpreter


def train(
    table: Table,
    *,
    reader: Reader | None = None,
    images: bool = True,
    max_leaves: int | None = None,
    max_nodes: int = MAX_NODES,
    seed: int = 0,
    fork: bool = False,
) -> list[Entry]:
    """Train an entry for each data type. `reader` is acl or mlgo; by default, whom the timings are for.

    Pins give way until no tree of a .mlgo file has over `max_nodes` nodes. With `fork`, the fits run in
    copies of this process, and not in threads. It must not have used a driver.
    """
    reader = reader or table.reader
    if reader == "acl" and table.setup and reader not in table.setup.readers:
        raise MlgoError(f"--for acl: {NO_STAND_IN}")
    if not table.times:
        raise MlgoError("there are no timings to learn from: run `mlgo collect` or `mlgo import` first")
    datasets = [dataset(table, dtype, reader, images) for dtype in dtypes_of(table.times)]
    with threadpool_limits(1):  # on matrices this small, BLAS's own threads only wait for each other
        return [_entry(table, data, max_leaves, max_nodes, seed % 2**32, fork) for data in datasets]


class Service:
    """Training in a worker process, which has used no driver and so may fork."""

    def train(self, table: Table, options: dict[str, Any]) -> list[Entry]:
        return train(table, fork=True, **options)


def _entry(
    table: Table, data: Dataset, max_leaves: int | None, max_nodes: int, seed: int, fork: bool
) -> Entry:
    matrix, problems, dtype = data.matrix, data.problems, data.dtype
    labels = list(map(str, data.candidates))
    splits = list(folds(len(problems), _FOLDS, np.random.RandomState(seed)))
    jobs = [
        delayed(fit)(matrix, max_leaves, seed, guardable=guardable(data), winners=heat_winners(table, data)),
        delayed(_shortlists)(data),
        *(delayed(_held_out_choices)(data, rest, held, max_leaves, seed) for rest, held in splits),
        *(delayed(fit_within)(data, strategy, max_leaves, seed) for strategy in strategies(data)),
    ]
    workers = min(cpu_count(), len(jobs), len(jobs) if fork else 1 + len(problems) // _PROBLEMS_PER_THREAD)
    backend = multiprocessing.get_context("fork") if fork else "threading"
    joint, shortlists, *others = Parallel(workers, backend)(jobs)
    unseen = {problems[row]: labels[column] for fold in others[: len(splits)] for row, column in fold.items()}
    fallback_trees = dict(zip(strategies(data), others[len(splits) :], strict=True))
    joint, forest, shortfall = within_limit(
        joint, matrix, max_nodes, lambda kept: project(data, kept, fallback_trees, max_leaves, seed)
    )
    pins = {problems[row]: labels[column] for row, column in sorted(joint.pins.items())}
    by_tree = {p: labels[column] for p, column in zip(problems, joint.choices(matrix.shapes), strict=True)}
    scores = summarise(data.times, unseen=unseen, measured=by_tree | pins, baselines=data.baselines)
    entry = Entry(
        ip=table.setup.ip if table.setup else "",
        dtype=dtype,
        reader=data.reader,
        setup=table.setup,
        keys=matrix.shapes.keys,
        ranges=ranges_of(problems),
        scores=replace(scores, perfect=perfect_share(matrix)),
        left_out=data.left_out,
        warnings=(
            *table.cautions,
            *rule_warnings(table, dtype),
            *_failed_everywhere(table, dtype),
            *shortfall,
        ),
        tree=relabel(joint.tree, lambda ranking: tuple(labels[column] for column in ranking)),
        guards={labels[column]: guard for column, guard in joint.guards.items()},
        candidates=tuple(labels[column] for column in joint.columns),
        pins=pins,
        forest=forest,
        formula={labels[column]: cost for column, cost in joint.formula.items()},
        problems=tuple(problems),
        shortlists=shortlists,
        pins_only=tuple(labels[column] for column in sorted(matrix.pins_only)),
    )
    return with_rules(entry, table, by_tree | pins)


def _shortlists(data: Dataset) -> Tree[Ranking] | None:
    """None unless `matmul` could time the candidates. ACL and exported code time nothing."""
    if data.reader != "mlgo" or guardable(data):
        return None
    matrix = data.matrix.only(data.matrix.trusted)
    return relabel(fit_shortlists(matrix), lambda columns: tuple(str(matrix.labels[c]) for c in columns))


def _held_out_choices(
    data: Dataset, rest: Array, held: Array, max_leaves: int | None, seed: int
) -> dict[int, int]:
    """The column chosen for each of the rows `held`, by a learner that has seen none of them."""
    policy = fit_unpinned(data.matrix.rows(rest), max_leaves, seed, guardable(data))
    return dict(zip(held.tolist(), policy.choices(data.matrix.shapes[held]).tolist(), strict=True))


def _failed_everywhere(table: Table, dtype: str) -> tuple[str, ...]:
    lost = sorted(p for p, row in table.times.items() if p.dtype == dtype and min(row.values()) == np.inf)
    if not lost:
        return ()
    named = first_few(lost, 3, "; ")
    return (f"every candidate that was tried failed on {named}, so no answer there is known to run",)
