"""The files of `tune`: their names, and the checks that find a mistake before anything is measured."""

from pathlib import Path

from mlgo.benches.base import Bench
from mlgo.errors import MlgoError
from mlgo.files import Kind, StrPath, require_outputs
from mlgo.gemm.problem import DTYPES, dtypes_of
from mlgo.options import CODE, HEURISTICS, MODEL, REPORT, CollectOptions
from mlgo.shapes.suites import SUITES
from mlgo.shapes.workload import Workload
from mlgo.trees.code import NAME, require_name
from mlgo.trees.export import exported_files, is_code, require_named, require_no_name


def default_output(options: CollectOptions) -> Path:
    return CODE if options.bench else HEURISTICS


def require_exportable(options: CollectOptions, output: Path, name: str | None) -> None:
    """Raise if the flags alone show that `output` could not hold the trees."""
    require_outputs(*exported_files(output), inputs=_inputs(options))
    if is_code(output):
        require_name(NAME if name is None else name)
    elif options.bench:
        raise MlgoError(
            f"cannot write {output}: a .mlgo file holds only mlgo's own configs, and not the candidates of "
            f"{options.bench.name}. Give a name that ends in .py for Python, or in .h for C"
        )
    else:
        require_no_name(output, name)


def beside(output: Path, name: Path) -> Path:
    """Where a file keeps its own model or report, so that networks can share a folder."""
    return Path(f"{output}.{name}")


def require_dotmlgo(bench: Bench, workload: Workload, options: CollectOptions, output: Path) -> None:
    """Raise unless a .mlgo file could hold what this bench will choose."""
    for dtype in dtypes_of(p for p in workload.problems if p.dtype in DTYPES or not bench.obstacle(p)):
        candidates = bench.candidates(dtype, options.level) if dtype in DTYPES else []
        if not any(candidate.config for candidate in candidates) and (candidates or dtype not in DTYPES):
            raise MlgoError(
                f"cannot write {output}: a .mlgo file holds only configs for {', '.join(DTYPES)}, and not "
                f"these {dtype} candidates. Give -o {CODE} for Python, or -o pick.h for C"
            )
    require_named(bench.setup.ip)


def require_tune_outputs(options: CollectOptions, output: Path) -> None:
    require_outputs(
        (options.store, Kind.STORE),
        (MODEL, Kind.MODEL),
        (REPORT, Kind.PAGE),
        *exported_files(output),
        (beside(output, MODEL), Kind.MODEL),
        (beside(output, REPORT), Kind.PAGE),
        inputs=_inputs(options),
    )


def _inputs(options: CollectOptions) -> list[StrPath]:
    return [path for path in (*options.sources, options.replay, options.bench) if path and path not in SUITES]
