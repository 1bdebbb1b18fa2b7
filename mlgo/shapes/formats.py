"""Which kind of source this is, and so which reader gets it."""

import os

from mlgo.errors import MlgoError
from mlgo.shapes.dims import Dims
from mlgo.shapes.layers import Network
from mlgo.shapes.suites import SUITES, read_suite
from mlgo.tables.content import read_content
from mlgo.tables.shapes import parse_shapes


def read_source(source: str, dims: Dims) -> Network:
    if source in SUITES:
        return read_suite(source, dims)
    if not os.path.exists(source):
        raise MlgoError(
            f"{source} is neither a file nor a built-in suite. The suites are {', '.join(SUITES)}"
        )
    return Network(problems=list(parse_shapes(source, read_content(source)).items()))
