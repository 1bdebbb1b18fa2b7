"""The commands that make trees and use them: `train`, `evaluate`, `export`, `predict` and `report`.

The learner, the runtime and the page are slow to load, so each is imported by the command that needs it.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from mlgo.acl.advice import export_warnings
from mlgo.collect.progress import SILENT, Listener
from mlgo.errors import MlgoError
from mlgo.files import Kind, require_outputs
from mlgo.gemm.config import ACL_DEFAULT
from mlgo.gemm.ip import Reader
from mlgo.gemm.problem import DTYPES, Problem, dtypes_of, keys_of
from mlgo.learn import evaluation
from mlgo.options import MODEL, REPORT, STORE
from mlgo.outputs import Output
from mlgo.store.records import Chosen, Table
from mlgo.store.store import Store
from mlgo.store.workload import Workload
from mlgo.tables.timings import read_table
from mlgo.trees.entry import Entry, in_order
from mlgo.trees.load import TreeFile
from mlgo.trees.model import read_model, write_model
from mlgo.workflows.data import choose_setup
from mlgo.workflows.incumbent import output_of

_NO_ANSWER = "none is known to be valid"


class Answer(NamedTuple):
    problem: Problem
    candidate: str
    source: str
    miss: str = ""  # why the shape needed tuning, if it did not get it
    opaque: bool = False  # the answer is one of the user's own kernels


class Report(NamedTuple):
    verdict: list[str]  # in sentences
    warnings: list[str]  # for whoever deploys the trees


def train(
    tables: Sequence[Path] = (),
    listener: Listener = SILENT,
    *,
    store: Path = STORE,
    setup: str | None = None,
    model: Path = MODEL,
    reader: Reader | None = None,
    images: bool = True,
    max_leaves: int | None = None,
    seed: int = 0,
    keys: Sequence[str] = (),
    candidate: Sequence[str] = (),
) -> list[Entry]:
    """Learn from timing tables, or else from a store, and write the model.

    From a store, what `tune` decided holds, and the model keeps the other devices that `tune` put there.
    """
    if tables and (store != STORE or setup is not None):
        raise MlgoError("--store and --setup choose timings from a store: leave them out, or the TABLE")
    if (keys or candidate) and not tables:
        flag = "--keys" if keys else "--candidate"
        raise MlgoError(f"{flag} names the columns of a TABLE: a store has its own keys and candidates")
    require_outputs((model, Kind.MODEL), inputs=tables or [store], remedy="give --model another name")
    sources: list[tuple[Table, dict[Problem, Chosen], list[Workload]]] = []
    if tables:
        sources.append((_read_tables(tables, keys, candidate, listener), {}, []))
    else:
        with Store(store) as opened:
            for number in _setups_to_train(opened, setup, listener):
                sources.append((opened.table(number), opened.choices(number), opened.networks(number)))
    from mlgo.learn.overrule import as_last_tuned
    from mlgo.learn.train import train

    entries = []
    for table, chosen, networks in sources:
        for entry in train(table, reader=reader, images=images, max_leaves=max_leaves, seed=seed):
            if max_leaves is None:  # a cap leaves no room for every choice that was raced
                entry = as_last_tuned(entry, table, chosen, images=images)
            entries.append(replace(entry, networks=tuple(x for x in networks if x.dtype == entry.dtype)))
    write_model(model, _with_other_devices(entries, model))
    return entries


def _setups_to_train(store: Store, wanted: str | None, listener: Listener) -> list[int]:
    """One setup. After a Triton program, it is the latest version of each kernel on each GPU."""
    setups = store.setups()
    if wanted is None and setups and list(setups.values())[-1].kernel:
        timed = {
            n: x for n, x in setups.items() if x.kernel and any(t.timings for t in store.tallies(n).values())
        }
        if latest := {(setup.kernel, setup.ip): number for number, setup in timed.items()}:
            return list(latest.values())
    return [choose_setup(store, wanted, listener)]


def _with_other_devices(entries: list[Entry], model: Path) -> list[Entry]:
    """`entries`, with the others that `tune` has put in a model from the same kind of bench."""
    try:
        old = read_model(model)
    except MlgoError:  # there is none, or nothing can be saved of it
        return entries
    first = entries[0]
    alike = (e for e in old if e.setup and first.setup and e.setup.bench == first.setup.bench)
    kept = [entry for entry in alike if entry.networks and (entry.kernel or entry.keys == first.keys)]
    return in_order(list({(e.ip, e.kernel, e.dtype): e for e in (*kept, *entries)}.values()))


def evaluate(
    file: TreeFile, table: Path, listener: Listener = SILENT, *, candidate: Sequence[str] = ()
) -> list[evaluation.Evaluation]:
    times = _read_tables([table], file.keys.names, candidate, listener)
    _require_keys(file, times.times)
    for warning in file.warnings:
        listener.warn(warning)
    return evaluation.evaluate(file, times)


def export(output: Output, models: Sequence[Path], ip: str | None = None) -> list[Entry]:
    """Write the trees of some models, and return their entries as the file has them."""
    output.require_replaceable(inputs=models)
    return output.write([entry for model in models for entry in read_model(model)], ip)


def predict(file: TreeFile, problems: Sequence[Problem], *, ip: str | None, tune: bool) -> list[Answer]:
    """What a file chooses. Unless it may `tune`, no device is touched, and the ip is the file's only one."""
    from mlgo.runtime.predictor import Predictor

    path = file.path
    _require_keys(file, problems)
    if ip is None and not tune:
        if len(file.ips) != 1:
            held = f"trees for {', '.join(file.ips)}: choose with --ip" if file.ips else "no trees"
            raise MlgoError(f"{path} has {held}")
        (ip,) = file.ips
    choosers = {chooser.dtype: chooser for chooser in file.choosers if ip in (chooser.ip, None)}
    # A model may choose labels that are not configs, or have types of its own. A Predictor can run neither.
    opaque = {dtype for dtype, chooser in choosers.items() if not chooser.forest}
    for dtype in dtypes_of(problems):
        if tune and dtype in opaque:
            raise MlgoError(f"--tune times mlgo's kernels, but {path} chooses among others: leave it out")
        if choosers and dtype not in choosers and (opaque or dtype not in DTYPES):
            raise MlgoError(
                f"{path} has no {dtype} trees: name one of {', '.join(sorted(choosers))} with --dtype"
            )
    answers = []
    with Predictor(path, ip=ip, strict=not tune, tuning_level="exhaustive" if tune else "none") as predictor:
        for problem in problems:
            chooser = choosers.get(problem.dtype)
            if chooser and not chooser.forest:
                answers.append(Answer(problem, chooser.choose(problem) or _NO_ANSWER, "tree", opaque=True))
            elif chooser and chooser.forest and not tune and chooser.forest.defers(problem):
                answers.append(Answer(problem, ACL_DEFAULT, "tree"))
            else:
                choice = predictor.predict(problem)
                answers.append(Answer(problem, str(choice.config), choice.source, choice.miss))
    return answers


def report(
    page: Path = REPORT,
    listener: Listener = SILENT,
    *,
    store: Path = STORE,
    setup: str | None = None,
    model: Path = MODEL,
) -> Report:
    """Write the page, with the verdict of the model's last race."""
    require_outputs((page, Kind.PAGE), inputs=[store, model], remedy="give -o another name")
    with Store(store) as opened:
        entries, chosen = read_model(model), choose_setup(opened, setup, listener)
        from mlgo.report.page import write_report

        sentences = write_report(page, opened, chosen, entries, model=model, output=output_of(model))
    warnings = (line for entry in entries if entry.ip for line in export_warnings(entry))
    return Report(sentences, list(dict.fromkeys(warnings)))


def _require_keys(file: TreeFile, problems: Iterable[Problem]) -> None:
    keys = keys_of(problems)
    for name, wanted, found in zip(keys.names, file.keys.kinds, keys.kinds, strict=True):
        if found is not wanted:
            raise MlgoError(f"the key {name} is a {wanted} in {file.path}, and here a {found}")


def _read_tables(
    paths: Sequence[Path], keys: Sequence[str], candidate: Sequence[str], listener: Listener
) -> Table:
    table, remarks = read_table(paths, keys, candidate)
    for remark in remarks:
        listener.warn(remark)
    return table
