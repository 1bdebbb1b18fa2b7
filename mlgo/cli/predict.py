"""`mlgo predict`."""

import shlex
import warnings
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from mlgo import options
from mlgo.cli.output import next_step, note, print_json, print_table, warn
from mlgo.errors import MlgoError
from mlgo.gemm.problem import MAX_DIMENSION, Problem
from mlgo.text import label


def command(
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

    Example: mlgo predict heuristics.mlgo 196 256 1152
    """
    from mlgo.workflows.predict import predict

    problems = _problems(sizes or [], shapes, dtype)
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: warn(str(message))
        answers = predict(file, problems, ip=ip, tune=tune)
    rows = [
        {"m": p.m, "n": p.n, "k": p.k, "b": p.b, "dtype": p.dtype, "candidate": candidate, "source": source}
        for p, candidate, source, *_ in answers
    ]
    if json:
        print_json(rows)
    else:
        lines = ((*p.shape, p.dtype, label(candidate), source) for p, candidate, source, *_ in answers)
        print_table(list(rows[0]), lines, align=">>>>")
    for miss in dict.fromkeys(answer.miss for answer in answers if answer.miss and not tune):
        warn(f"{miss}; --tune would tune it")
    if any(answer.opaque for answer in answers):
        next_step(f"mlgo export pick.py --model {shlex.quote(str(file))}, or pick.h for C")
    else:
        next_step(f"use it from Python, with mlgo.Predictor({str(file)!r}).matmul(a, b)")


def _problems(sizes: list[str], shapes: Path | None, dtype: str | None) -> list[Problem]:
    from mlgo.tables.dtypes import parse_dtype

    if bool(sizes) == bool(shapes) or len(sizes) not in (0, 3, 4):
        raise MlgoError("give either M N K [B] or --shapes CSV, as in: mlgo predict FILE 196 256 1152")
    try:
        dtype = dtype and parse_dtype(dtype)
    except (ValueError, MlgoError) as error:
        raise MlgoError(f"--dtype: {error}") from None
    if shapes:
        from mlgo.tables.reader import read_content
        from mlgo.tables.shapes import parse_shapes

        problems, assumed = parse_shapes(shapes, read_content(shapes), typed=not dtype)
        for line in assumed:
            note(line)
        return [Problem(p.m, p.n, p.k, b=p.b, dtype=dtype or p.dtype) for p in problems]
    for name, size in zip("MNKB", sizes, strict=False):
        if not size.isdecimal() or len(size) > 10 or not 0 < int(size) <= MAX_DIMENSION:
            raise MlgoError(f"{name} is {size}, but a dimension is a whole number from 1 to {MAX_DIMENSION}")
    m, n, k, b = map(int, [*sizes, "1"][:4])
    return [Problem(m, n, k, b=b, dtype=dtype or "f32")]
