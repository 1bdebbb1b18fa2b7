"""`mlgo shapes`: the GEMMs of a network."""

import gc
import heapq
import shlex
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from operator import itemgetter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from mlgo.cli.output import next_step, note, print_table
from mlgo.errors import MlgoError
from mlgo.files import Kind, require_outputs
from mlgo.gemm.problem import DTYPES
from mlgo.options import Json, ShapeOptions
from mlgo.text import count

if TYPE_CHECKING:
    from mlgo.shapes.workload import Workload

MAX_ROWS = 10_000  # of the printed table


@contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """Problems hold no cycles, and looking for some takes a third of a long list's time."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


@_no_garbage_collection()
def command(
    options: ShapeOptions,
    output: Annotated[
        Path | None, Option("-o", "--output", metavar="CSV", help="Also write the problems as a shape CSV.")
    ] = None,
    json: Json = False,
) -> None:
    """List the GEMMs of a network, with each one's share of the arithmetic.

    The built-in suites are resnet50, mobilenet-v2, bert-base, decoder-prefill, decoder-decode and general.

    Example: mlgo shapes network.tflite --for acl --ip g710 -o shapes.csv
    """
    from mlgo.shapes.suites import SUITES
    from mlgo.shapes.workload import load_workload
    from mlgo.tables.reader import write_content
    from mlgo.tables.shapes import format_shapes

    if not (sources := options.sources):
        raise MlgoError(f"name a SOURCE: a model, a profile, a CSV or a built-in suite ({', '.join(SUITES)})")
    if output:
        require_outputs((output, Kind.SHAPES), inputs=[source for source in sources if source not in SUITES])
    workload = load_workload(options)
    if output:
        write_content(output, format_shapes(workload.problems))
    if json:
        _print_json_list(workload)
    else:
        _print_problems(workload)
    _print_assumptions(workload)
    if foreign := sorted({problem.dtype for problem in workload.problems} - set(DTYPES)):
        note(
            f"mlgo's kernels and ACL run {', '.join(DTYPES)}, and not {_few(foreign, 200)}. Time kernels of "
            "your own with --bench FILE.py, or name another type with --dtype."
        )
    flags = ["--for", "acl"] * (options.reader == "acl")
    if output:
        note(f"Wrote {output}.")
    else:
        flags += ["--ip", options.ip] if options.ip else []
        flags += ["--layout", "nchw"] * (options.layout == "nchw") + ["--fast-math"] * options.fast_math
        flags += (word for dtype in options.dtypes for word in ("--dtype", dtype))
        flags += (word for dim in options.dims for word in ("--dim", dim))
        flags += ["--input", str(options.input)] if options.input else []
    next_step(shlex.join(["mlgo", "tune", *([str(output)] if output else sources), *flags]))


def _print_assumptions(workload: "Workload") -> None:
    """What was assumed, and which layers were left out and why."""
    for line in workload.assumed:
        note(line)
    by_reason: defaultdict[str, dict[str, None]] = defaultdict(dict)
    for layer in workload.left_out:
        by_reason[layer.reason][layer.name] = None
    for reason, names in by_reason.items():
        note(f"Left out {count(len(names), 'layer')}: {reason}\n  {_few(list(names), 200)}")


def _print_problems(workload: "Workload") -> None:
    problems = workload.problems
    flops = [problem.flops * usage.count for problem, usage in problems.items()]
    total = sum(flops)
    heaviest = heapq.nlargest(MAX_ROWS, zip(flops, problems.items(), strict=True), key=itemgetter(0))
    rows = (
        (*p.shape, p.dtype, usage.count, f"{own / total:.1%}", _few(usage.names, 60))
        for own, (p, usage) in heaviest
    )
    print_table(("m", "n", "k", "b", "dtype", "count", "share", "layers"), rows, align=">>>><>>")
    if len(problems) > MAX_ROWS:
        print(f"and {len(problems) - MAX_ROWS:,} lighter ones, which -o and --json also give")
    print(f"{count(len(flops), 'problem')}, {total // 2:,} multiply-adds")


def _print_json_list(workload: "Workload") -> None:
    """A part at a time: `print_json` takes over a gigabyte for a million problems."""
    objects = (
        f'  {{"m": {p.m}, "n": {p.n}, "k": {p.k}, "b": {p.b}, "dtype": "{p.dtype}", "count": {usage.count}}}'
        for p, usage in workload.problems.items()
    )
    before = "["
    while part := ",\n".join(islice(objects, MAX_ROWS)):
        print(before, part, sep="\n", end="")
        before = ","
    print("\n]")


def _few(names: Sequence[str], width: int) -> str:
    """As many names as fit. Of a long one, the end says most."""
    shown: list[str] = []
    for name in names:
        if shown and len(", ".join((*shown, name))) > width:
            return f"{', '.join(shown)} and {len(names) - len(shown)} more"
        shown.append((name if len(name) <= width else f"...{name[3 - width :]}").replace("\n", " "))
    return ", ".join(shown)
