"""Text that lists shapes outright."""

from mlgo.shapes.network import Network
from mlgo.tables.shapes import parse_shapes


def read_list(path: str, content: bytes) -> Network:
    return Network(problems=list(parse_shapes(path, content).items()))
