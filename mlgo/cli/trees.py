"""The commands that make trees and use them: `train`, `evaluate`, `export`, `predict` and `report`."""

import shlex
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from mlgo import options
from mlgo.cli.terminal import Printer, next_step, note, print_json, print_table, print_text, warn
from mlgo.document import encode
from mlgo.errors import MlgoError
from mlgo.gemm.config import from_label
from mlgo.gemm.expression import ALWAYS, NEVER
from mlgo.gemm.keys import GEMM, MAX_DIMENSION, Keys
from mlgo.gemm.problem import Problem
from mlgo.learn.evaluation import Evaluation
from mlgo.outputs import Output, output_at, warnings_of
from mlgo.tables.dtypes import parse_dtype
from mlgo.tables.reader import parse_value, read_content
from mlgo.tables.shapes import parse_shapes
from mlgo.text import (
    FAILURE_COUNTS,
    NO_SCORE,
    count,
    describe_config,
    first_few,
    label,
    percent,
    ratio,
    shape,
)
from mlgo.trees.entry import Entry, Origin, fields_of
from mlgo.trees.load import load_trees
from mlgo.trees.scores import Score, Scores
from mlgo.trees.tree import leaves

if TYPE_CHECKING:
    from mlgo.workflows.compare import Difference

_UNSEEN, _MEASURED = "trees, unseen problems", "trees, measured problems"
_MOST_GUARDS_SHOWN = 5


def train(
    tables: Annotated[
        list[Path] | None,
        Argument(metavar="TABLE", help="Timing tables, in place of the store.", show_default=False),
    ] = None,
    store: options.StorePath = options.STORE,
    setup: options.SetupName = None,
    model: options.ModelPath = options.MODEL,
    reader: options.For = None,
    no_images: options.NoImages = False,
    max_leaves: Annotated[
        int | None, Option("--max-leaves", metavar="N", min=1, help="Cap each tree, pins included.")
    ] = None,
    keys: options.KeyNames = None,
    candidate: options.CandidateColumns = None,
    seed: options.Seed = 0,
    json: options.Json = False,
) -> None:
    """Learn trees that pick the fastest candidate, and score them on problems that they never saw.

    Example: mlgo train --for acl
    """
    from mlgo.workflows.trees import train

    entries = train(
        tables or (),
        Printer(),
        store=store,
        setup=setup,
        model=model,
        reader=reader,
        images=not no_images,
        max_leaves=max_leaves,
        seed=seed,
        keys=options.names_in(keys),
        candidate=options.names_in(candidate),
    )
    if json:
        summaries = [encode(fields_of(Origin, entry)) | _sizes(entry) for entry in entries]
        print_json({"model": str(model), "entries": summaries})
    else:
        print_training(entries)
        _print_a_config(entries)
        _print_if_only_default(entries)
        for warning in warnings_of(entries):
            warn(warning)
        print_text(f"Wrote {model}.")
    next_step(_export_command(entries, model))


def evaluate(
    file: Annotated[Path, Argument(metavar="FILE", help="A .mlgo file or a model.")],
    table: Annotated[Path, Argument(metavar="TABLE", help="A timing table, as `mlgo dump` writes.")],
    candidate: options.CandidateColumns = None,
    json: options.Json = False,
) -> None:
    """Score the choices of a .mlgo file or a model against the best times in a table.

    Example: mlgo evaluate model.json timings.csv
    """
    from mlgo.workflows.trees import evaluate

    trees = load_trees(file)
    evaluations = evaluate(trees, table, Printer(), candidate=options.names_in(candidate))
    if json:
        print_json({"file": str(file), "table": str(table), "entries": encode(evaluations)})
    else:
        for evaluation in evaluations:
            _print_evaluation(evaluation)
    sizes = "M N K" if trees.keys == GEMM else " ".join(trees.keys.names).upper()
    next_step(f"mlgo predict {shlex.quote(str(file))} {sizes}")


def export(
    file: Annotated[
        Path | None,
        Argument(metavar="FILE", help=f"A .mlgo file, or code: .py or .h. By default {options.HEURISTICS}."),
    ] = None,
    models: Annotated[
        list[Path] | None,
        Option("--model", metavar="JSON", help="A trained model; model.json by default. May be repeated."),
    ] = None,
    ip: options.Ip = None,
    name: options.FunctionName = None,
) -> None:
    """Write the trees as a .mlgo file and its card, or as Python or C. Several models merge into one file.

    --ip names the models that were trained from a table; if there are none, it renames them all. For
    code, it also chooses among several devices.

    Example: mlgo export heuristics.mlgo --model g610.json --model g710.json
    """
    from mlgo.workflows.trees import export

    output = output_at(file or options.HEURISTICS, name, by_default=file is None)
    models = models or [options.MODEL]
    entries = export(output, models, ip)
    print_contents(output, entries)
    _print_if_only_default(entries)
    for warning in warnings_of(entries):
        warn(warning)
    print_text(f"\n{output.instructions(entries)}")
    next_step(output.how_to_check(entries, models[0]))


def predict(
    file: Annotated[Path, Argument(metavar="FILE", help="A .mlgo file or a model.")],
    sizes: Annotated[list[str] | None, Argument(metavar="M N K [B]", show_default=False)] = None,
    shapes: Annotated[
        Path | None, Option("--shapes", metavar="CSV", help="A shape CSV, in place of M N K.")
    ] = None,
    dtype: Annotated[
        str | None,
        Option("--dtype", metavar="T", help="The data type, in place of f32 or the CSV's own."),
    ] = None,
    ip: options.Ip = None,
    tune: Annotated[
        bool, Option("--tune", help="Tune, on the default device, the shapes that FILE does not cover.")
    ] = False,
    json: options.Json = False,
) -> None:
    """Say which candidate the trees choose for a shape. Without --tune, no device is touched.

    For a model with keys of its own, give a value for each, in place of M N K.

    Example: mlgo predict heuristics.mlgo 196 256 1152
    """
    from mlgo.workflows.trees import predict

    trees = load_trees(file)  # whose warnings the Predictor gives
    problems = _problems(trees.keys, sizes or [], shapes, dtype)
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: warn(str(message))
        answers = predict(trees, problems, ip=ip, tune=tune)
    rows = [
        {**p.to_plain(), "candidate": candidate, "source": source} for p, candidate, source, *_ in answers
    ]
    if json:
        print_json(rows)
    else:
        lines = ((*p.shape, p.dtype, label(candidate), source) for p, candidate, source, *_ in answers)
        print_table(list(rows[0]), lines, align=">" * len(problems[0].shape))
    for miss in dict.fromkeys(answer.miss for answer in answers if answer.miss and not tune):
        warn(f"{miss}; --tune would tune it")
    if any(answer.opaque for answer in answers):
        next_step(f"mlgo export pick.py --model {shlex.quote(str(file))}, or pick.h for C")
    else:
        next_step(f"use it from Python, with mlgo.Predictor({str(file)!r}).matmul(a, b)")


def report(
    store: options.StorePath = options.STORE,
    setup: options.SetupName = None,
    model: options.ModelPath = options.MODEL,
    output: Annotated[
        Path, Option("-o", "--output", metavar="HTML", help="The page to write.")
    ] = options.REPORT,
) -> None:
    """Say whether the trees are worth shipping, and write the evidence as one HTML page that works offline.

    The verdict is that of the last race of this model, by `mlgo tune` or `mlgo verify`. With no race, the
    gain is not verified, and the page gives the command. Nothing is timed anew.

    Example: mlgo report -o resnet50.html
    """
    from mlgo.workflows.trees import report

    written = report(output, Printer(), store=store, setup=setup, model=model)
    print_text("\n".join(written.verdict))
    for warning in written.warnings:
        warn(warning)
    print_text(f"\nWrote {output}.")
    next_step(f"open {shlex.quote(str(output))} in a browser")


def compare_trees(old: Path, new: Path, shapes: options.ShapeOptions, *, json: bool) -> None:
    from mlgo.workflows.compare import compare

    compared = compare(old, new, shapes, Printer())
    if json:
        print_json(
            [
                {"ip": x.ip, "network": x.network.name, "dtype": x.network.dtype}
                | {"shapes": len(x.network.problems), "differences": list(map(_difference, x.differences))}
                for x in compared
            ]
        )
        return
    for x in compared:
        where = f"For {x.network.name} in {x.network.dtype}{f' on {x.ip}' if x.ip else ''}"
        share = f"{len(x.differences):,} of {count(len(x.network.problems), 'shape')}"
        print_text(f"{where}, the choice differs on {share}.")
        rows = [
            (
                first_few(d.usage.names, 2),
                *d.problem.shape,
                d.usage.count,
                label(d.old or "none"),
                label(d.new or "none"),
            )
            for d in x.differences
        ]
        if rows:
            names = x.differences[0].problem.keys.names
            print_table(("layers", *names, "count", "old", "new"), rows, align="<>" + ">" * len(names))
            print()
    if any(x.differences for x in compared):
        next_step(f"mlgo verify {shlex.quote(str(new))}, to see whether it is faster than none")


def _difference(difference: "Difference") -> dict[str, object]:
    sizes, usage = difference.problem.values, difference.usage
    return {
        **sizes,
        "count": usage.count,
        "layers": usage.names,
        "old": difference.old,
        "new": difference.new,
    }


def print_contents(output: Output, entries: Sequence[Entry]) -> None:
    contents = output.contents(entries)
    print_text(f"{contents.title}\n")
    print_table(contents.header, contents.rows, align=contents.align)
    if contents.footnote:
        print(contents.footnote)


def print_training(entries: Sequence[Entry], *, gains: bool = True) -> None:
    for entry in entries:
        scores, sizes = entry.scores, _sizes(entry)
        title = f"{entry.ip} {entry.dtype}, for {entry.kernel or entry.reader}"
        print_text(f"{title}: {_table_size(scores)}".lstrip())
        for reason, number in entry.left_out.items():
            print_text(f"Left out, also of the best times: {count(number, 'candidate')} that {reason}.")
        leaves, chosen = count(sizes["leaves"], "leaf", "leaves"), count(sizes["chosen"], "candidate")
        print(f"A tree of {leaves} and {count(sizes['pins'], 'pin')}, using {chosen}.")
        if entry.formula:
            print(f"A cost formula orders a shortlist of {len(entry.formula)}, by how each tiles a shape.")
        if entry.pins:
            print("A pin overrules the tree on one measured problem.")
        guards = [
            (c, x)
            for c, x in entry.conditions.items()
            if x != ALWAYS and (c in entry.answers or c in entry.guards)
        ]
        for guarded, condition in guards[:_MOST_GUARDS_SHOWN]:
            where = "on measured shapes" if condition == NEVER else f"where {condition}"
            print_text(f"  {guarded} is chosen only {where}.")
        if (more := len(guards) - _MOST_GUARDS_SHOWN) > 0:
            print(f"  And {count(more, 'more candidate')} with such a guard.")
        _print_scores(scores, {_UNSEEN: scores.unseen, _MEASURED: scores.measured}, gains=gains)
        if scores.measured and not scores.unseen:
            print("\nThere are too few timings to score the trees on unseen problems.")
        print()


def _print_a_config(entries: Sequence[Entry]) -> None:
    """Put one config into words, so that the labels in the tables can be read."""
    labels = (entry.scores.single.candidate for entry in entries if entry.scores.single)
    if config := next(filter(None, map(from_label, labels)), None):
        print(f"The config {config} {describe_config(config)}.")


def _print_if_only_default(entries: Sequence[Entry]) -> None:
    """A tree that is only the default looks like any other in a table of leaves."""
    for entry in entries:
        if not (default := entry.scores.default):
            continue
        # With rules, the default is the first candidate that they allow.
        usual = entry.fallbacks if entry.rules else [(default.candidate, ALWAYS)]
        if any(entry.answers_in_order(leaf.value) != usual for leaf in leaves(entry.tree)):
            continue
        on = f" on {entry.ip}" if len({other.ip for other in entries}) > 1 else ""
        named = "" if len(usual) > 1 else f", {label(usual[0][0])}"
        if entry.pins:
            effect = f"The choice differs only on {count(len(entry.pins), 'measured shape')}."
        else:
            effect = "It changes nothing: more timings, or other candidates, may find a gain."
        print_text(f"For {entry.title}{on}, the tree is only the default{named}. {effect}")


def _sizes(entry: Entry) -> dict[str, int]:
    return {"leaves": len(leaves(entry.tree)), "pins": len(entry.pins), "chosen": len(entry.answers)}


def _export_command(entries: Sequence[Entry], model: Path) -> str:
    from mlgo.report.install import default_output

    named = "" if model == options.MODEL else f" --model {shlex.quote(str(model))}"
    if (output := default_output(entries)) == options.CODE:
        return f"mlgo export {output}{named}, or pick.h for C"
    return f"mlgo export {output}{named}{'' if entries[0].ip else ' --ip NAME'}"


def _print_evaluation(evaluation: Evaluation) -> None:
    scores = evaluation.scores
    print_text(f"{evaluation.ip} {evaluation.dtype}: {_table_size(scores)}".lstrip())
    if evaluation.uncovered:
        print(f"Far from the shapes in training: {count(evaluation.uncovered, 'problem')}.")
    rows = {_UNSEEN: scores.unseen, _MEASURED: scores.measured}
    if not any(rows.values()):
        print("No card lists the file's training problems, so any in this table flatter the score.")
        print("Give the model instead to score them apart.")
        rows = {"trees, all problems": evaluation.overall}
    _print_scores(scores, rows | {"trees, all problems, of the best that ACL obeys": evaluation.obeyed})
    print()


def _print_scores(scores: Scores, trees: Mapping[str, Score | None], *, gains: bool = True) -> None:
    """Print a table of scores. `trees` are its first rows, and the first has its worst shapes named."""
    rows = {name: score for name, score in trees.items() if score}
    first = next(iter(rows), None)
    for name, named in ("best single", scores.single), ("default", scores.default):
        if named:
            rows[f"{name}: {named.candidate}"] = named.score
    if not rows:
        print(f"\n{NO_SCORE}")
        return
    columns: dict[str, Callable[[Score], object]] = {"mean": lambda score: percent(score.mean)}
    if scores.sparse:
        columns["floor"] = lambda score: percent(score.floor)
    columns["5th pct"] = lambda score: percent(score.p5)
    columns["worst"] = lambda score: percent(score.worst)
    columns["problems"] = lambda score: score.problems
    if gains and scores.default:
        columns["over default"] = lambda score: ratio(score.gain) if score.gain else "-"
    print()
    cells = ([name, *(column(score) for column in columns.values())] for name, score in rows.items())
    print_table(["share of best", *columns], cells, align="<" + ">" * len(columns))
    print("\nA share of best is the best time / the chosen time. A cell is one candidate on one problem.")
    if scores.perfect:
        print(f"The best time is partly luck: a perfect chooser would score about {percent(scores.perfect)}.")
    if scores.sparse:
        print(
            f"Only {scores.cells:,} of {scores.problems * scores.candidates:,} cells were measured, so "
            '"best" is the best measured, and the true shares may be lower.\n'
            "The mean leaves out problems where the choice was not measured. The floor gives them their "
            "slowest time."
        )
    if "over default" in columns:
        print("Stored timings flatter the trees that they chose. `mlgo verify` measures the gain afresh.")
    for name, score in rows.items():
        if score.failed:
            print_text(f"  {name}: failed on {count(score.failed, 'problem')}, {FAILURE_COUNTS}.")
    if first and (worst := rows[first].worst_problems):
        print(f"\nWorst shapes ({first}):")
        lines = ((shape(w.problem), percent(w.share), w.chosen, w.best) for w in worst)
        print_table((str(worst[0].problem.keys), "share", "chosen", "best"), lines, align="<>")


def _table_size(scores: Scores) -> str:
    sizes = (scores.problems, "problem"), (scores.candidates, "candidate"), (scores.cells, "cell")
    return ", ".join(count(*size) for size in sizes)


def _problems(keys: Keys, sizes: list[str], shapes: Path | None, dtype: str | None) -> list[Problem]:
    if keys.ends_with_batch and len(sizes) == len(keys.names) - 1:
        sizes = [*sizes, "1"]
    if bool(sizes) == bool(shapes) or len(sizes) not in (0, len(keys.names)):
        if keys != GEMM:
            raise MlgoError(f"give either a value for each of {', '.join(keys.names)}, or --shapes CSV")
        raise MlgoError("give either M N K [B] or --shapes CSV, as in: mlgo predict FILE 196 256 1152")
    try:
        dtype = dtype and parse_dtype(dtype)
    except (ValueError, MlgoError) as error:
        raise MlgoError(f"--dtype: {error}") from None
    if shapes:
        problems, assumed = parse_shapes(shapes, read_content(shapes), keys.names, typed=not dtype)
        for line in assumed:
            note(line)
        return [p.changed(dtype=dtype or p.dtype) for p in problems]
    texts = dict(zip(keys.names, sizes, strict=True))
    for name, size in ((name.upper(), texts[name]) for name in keys.sizes):
        if not size.isdecimal() or len(size) > 10 or not 0 < int(size) <= MAX_DIMENSION:
            raise MlgoError(f"{name} is {size}, but a dimension is a whole number from 1 to {MAX_DIMENSION}")
    return [
        Problem.of(**{name: parse_value(name, text) for name, text in texts.items()}, dtype=dtype or "f32")
    ]
