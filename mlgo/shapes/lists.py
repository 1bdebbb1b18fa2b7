"""Text that lists shapes outright: a shape CSV, or what another tool wrote."""

from dataclasses import dataclass

from mlgo.kinds import Kind, kind_of
from mlgo.shapes.blas.bench_log import read_bench_log
from mlgo.shapes.blas.tunableop import read_tunableop
from mlgo.shapes.network import Network
from mlgo.tables.dtypes import DtypeWordError
from mlgo.tables.shapes import parse_shapes

_READERS = {Kind.TUNABLEOP: read_tunableop, Kind.BLAS_LOG: read_bench_log}


@dataclass(slots=True, kw_only=True)
class UntypedList(Network):
    """A shape CSV whose types cannot be read, so that it serves only with --dtype."""

    why: str


def read_list(path: str, content: bytes) -> Network:
    if (kind := kind_of(content)) in _READERS:
        return _READERS[kind](path, content)
    try:
        problems, assumed = parse_shapes(path, content)
    except DtypeWordError as error:
        problems, assumed = parse_shapes(path, content, typed=False)
        return UntypedList(problems=list(problems.items()), assumed=assumed, why=str(error))
    return Network(problems=list(problems.items()), assumed=assumed)
