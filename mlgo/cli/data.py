"""The commands that list and move data: `devices`, `shapes`, `import` and `dump`."""

from __future__ import annotations

import gc
import heapq
import shlex
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from operator import itemgetter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from mlgo.cli.terminal import Printer, next_step, note, print_json, print_table, print_text, warn
from mlgo.gemm.ip import device_ip
from mlgo.gemm.problem import DTYPES
from mlgo.options import (
    STORE,
    CandidateColumns,
    Ip,
    Json,
    KeyNames,
    SetupName,
    ShapeOptions,
    StorePath,
    names_in,
)
from mlgo.text import count

if TYPE_CHECKING:
    from mlgo.store.workload import Workload

MAX_ROWS = 10_000  # of the printed table of shapes


def devices(json: Json = False) -> None:
    """List the OpenCL devices, best first. The first is the default.

    Example: mlgo devices
    """
    from mlgo.workflows.tools import devices

    rows = [
        {
            "device": number,
            "name": device.name,
            "kind": device.kind,
            "ip": device_ip(device.name),
            "compute_units": device.compute_units,
            "memory_mib": device.memory_bytes >> 20,
            "driver": device.driver,
        }
        for number, device in enumerate(devices(Printer()))
    ]
    if json:
        print_json(rows)
        return
    for row in rows:
        print(f"{row['device']}: {row['name']}")
        print(f"   {row['kind']}, {row['compute_units']} compute units, {row['memory_mib']:,} MiB")
        print(f"   driver  {row['driver']}\n   ip      {row['ip']}")
    next_step("mlgo tune resnet50 --device 0")


@contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """Pause the collector. Problems hold no cycles, and looking for some takes a third of a list's time."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


@_no_garbage_collection()
def shapes(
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
    from mlgo.workflows.tools import shapes

    workload = shapes(options, output)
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
    flags = ["--acl", "DIR"] if options.reader == "acl" else []
    flags += ["--dtype", "f16"] if foreign == ["bf16"] and not options.dtypes else []
    if output:
        note(f"Wrote {output}.")
    else:
        flags += ["--ip", options.ip] if options.ip else []
        flags += ["--layout", "nchw"] * (options.layout == "nchw") + ["--fast-math"] * options.fast_math
        flags += (word for dtype in options.dtypes for word in ("--dtype", dtype))
        flags += (word for dim in options.dims for word in ("--dim", dim))
        flags += ["--input", str(options.input)] if options.input else []
    next_step(shlex.join(["mlgo", "tune", *([str(output)] if output else options.sources), *flags]))


def import_(
    paths: Annotated[
        list[Path],
        Argument(
            metavar="PATH...",
            help="A folder of ACL's benchmark files, Triton's cache, a timing table or another store.",
            show_default=False,
        ),
    ],
    store: StorePath = STORE,
    ip: Ip = None,
    keys: KeyNames = None,
    candidate: CandidateColumns = None,
) -> None:
    """Add timings made elsewhere to the store.

    Benchmark files and tables name no GPU, so --ip says which it was. A damaged benchmark file is named
    and skipped. A cell that the store already has is kept, so importing twice adds nothing.

    Example: mlgo import results/ --ip g710
    """
    from mlgo.workflows.data import import_paths

    imported = import_paths(paths, store, ip=ip, keys=names_in(keys), candidate=names_in(candidate))
    for remark in imported.remarks:
        warn(remark)
    print_text(f"Added {count(imported.added, 'new cell')} to {store}.")
    for number, setup in imported.setups.items():
        print_text(f"  setup {number}: {setup}")
    if not all(setup.ip for setup in imported.setups.values()):
        note("No GPU is named, so `mlgo export` will need --ip.")
    next_step("mlgo train" + ("" if store == STORE else f" --store {shlex.quote(str(store))}"))


def dump(
    store: StorePath = STORE,
    setup: SetupName = None,
    output: Annotated[
        Path | None,
        Option("-o", "--output", metavar="CSV", help="A .csv or .csv.gz file, in place of standard output."),
    ] = None,
) -> None:
    """Write the measured cells of one setup as a timing table, failures included.

    Example: mlgo dump -o timings.csv.gz
    """
    from mlgo.workflows.data import dump

    dumped = dump(store, setup, output, Printer())
    if output:
        note(f"Wrote {dumped.cells:,} cells of {dumped.setup} to {output}.")
        next_step(f"mlgo train {shlex.quote(str(output))}")
    elif sys.stdout.isatty():
        print_text(dumped.table.rstrip())
    else:
        sys.stdout.buffer.write(dumped.table.encode())
        sys.stdout.buffer.flush()


def _print_assumptions(workload: Workload) -> None:
    """Print what was assumed, and which layers were left out and why."""
    for line in workload.assumed:
        note(line)
    by_reason: defaultdict[str, dict[str, None]] = defaultdict(dict)
    for layer in workload.left_out:
        by_reason[layer.reason][layer.name] = None
    for reason, names in by_reason.items():
        note(f"Left out {count(len(names), 'layer')}: {reason}\n  {_few(list(names), 200)}")


def _print_problems(workload: Workload) -> None:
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


def _print_json_list(workload: Workload) -> None:
    """Print a part at a time, since `print_json` takes over a gigabyte for a million problems."""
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
