"""`mlgo shapes`: the GEMMs of a network."""

import shlex
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from mlgo.cli.output import next_step, note, print_json, print_table
from mlgo.errors import MlgoError
from mlgo.files import require_outputs
from mlgo.gemm.problem import DTYPES
from mlgo.kinds import Kind
from mlgo.options import Json, ShapeOptions

if TYPE_CHECKING:
    from mlgo.shapes.sources import Workload


def command(
    options: ShapeOptions,
    output: Annotated[
        Path | None, Option("-o", "--output", metavar="CSV", help="Also write the problems as a shape CSV.")
    ] = None,
    json: Json = False,
) -> None:
    """List the GEMMs of a network, with each one's share of the arithmetic.

    The built-in suites are resnet50, mobilenet-v2, bert-base, decoder-prefill, decoder-decode and general.

    Example: mlgo shapes model.tflite --for acl --ip g710 -o shapes.csv
    """
    from mlgo.shapes.sources import load_workload
    from mlgo.shapes.suites import SUITES
    from mlgo.tables.content import write_content
    from mlgo.tables.shapes import format_shapes

    if not (sources := options.sources):
        raise MlgoError(f"name a SOURCE: a model, a profile, a CSV or a built-in suite ({', '.join(SUITES)})")
    if output:
        require_outputs((output, Kind.SHAPES), inputs=[source for source in sources if source not in SUITES])
    workload = load_workload(options)
    if output:
        write_content(output, format_shapes(workload.problems))
    if json:
        print_json([asdict(problem) | {"count": usage.count} for problem, usage in workload.problems.items()])
    else:
        _print_problems(workload)
    print_assumptions(workload)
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
    next_step(shlex.join(["mlgo", "tune", *([str(output)] if output else sources), *flags]))


def print_assumptions(workload: "Workload") -> None:
    """What was assumed, and which layers were left out and why. Every command that takes a SOURCE says so."""
    for line in workload.assumed:
        note(line)
    by_reason: defaultdict[str, dict[str, None]] = defaultdict(dict)
    for layer in workload.left_out:
        by_reason[layer.reason][layer.name] = None
    for reason, names in by_reason.items():
        note(f"Left out {len(names)} layer{'s' * (len(names) > 1)}: {reason}\n  {_few(list(names), 200)}")


def _print_problems(workload: "Workload") -> None:
    flops = {problem: problem.flops * usage.count for problem, usage in workload.problems.items()}
    total = sum(flops.values())
    rows = (
        (*p.shape, p.dtype, usage.count, f"{flops[p] / total:.1%}", _few(usage.names, 60))
        for p, usage in sorted(workload.problems.items(), key=lambda item: -flops[item[0]])
    )
    print_table(("m", "n", "k", "b", "dtype", "count", "share", "layers"), rows, align=">>>><>>")
    print(f"{len(flops)} problem{'s' * (len(flops) > 1)}, {total // 2:,} multiply-adds")


def _few(names: Sequence[str], width: int) -> str:
    """As many names as fit. Of a long one, the end says most."""
    shown: list[str] = []
    for name in names:
        if shown and len(", ".join((*shown, name))) > width:
            return f"{', '.join(shown)} and {len(names) - len(shown)} more"
        shown.append((name if len(name) <= width else f"...{name[3 - width :]}").replace("\n", " "))
    return ", ".join(shown)
