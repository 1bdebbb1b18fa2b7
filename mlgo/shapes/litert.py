"""The shapes of a TFLite network's tensors, as LiteRT finds them by running it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np

from mlgo.gemm.layers import Sizes

_Inputs = Mapping[tuple[int, int], Sizes]  # by their subgraphs and their indices there


class Signature(NamedTuple):
    key: str | None
    subgraph: int
    inputs: dict[int, str]  # the name of each, by its index


@dataclass(frozen=True, slots=True)
class Found:
    """The shapes in one subgraph, by index."""

    shapes: Mapping[int, Sizes] = field(default_factory=dict)
    why_not: str = "it depends on the data"  # of any other tensor

    def shape(self, index: int) -> Sizes:
        return self.shapes.get(index, ())


def shapes_from_runs(
    content: bytes, signatures: Sequence[Signature], inputs: _Inputs, graphs: int
) -> list[Found]:
    """What each subgraph has in common between a run of every signature on zeros, and one on other values."""
    if not find_spec("ai_edge_litert"):
        return [
            Found(why_not='it has a free axis, so needs LiteRT: pip install ".[tflite]" in the clone')
        ] * graphs
    from ai_edge_litert import interpreter as litert  # type: ignore

    try:
        # A delegate would keep the tensors between its operators to itself.
        resolver = litert.OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
        interpreter = litert.Interpreter(model_content=content, experimental_op_resolver_type=resolver)
    except (RuntimeError, ValueError) as error:
        return [Found(why_not=f"LiteRT cannot load the network: {_first_line(error)}")] * graphs

    failures: dict[int, Found] = {}
    runs = []
    for draw in None, np.random.default_rng(0):
        for signature in (x for x in signatures if x.subgraph not in failures):
            try:
                _run(interpreter, signature, inputs, draw)
            except (RuntimeError, ValueError, MemoryError) as error:
                sizes = " and ".join(str(list(inputs[signature.subgraph, i])) for i in signature.inputs)
                failures[signature.subgraph] = Found(
                    why_not=f"LiteRT cannot run on {sizes}: {_first_line(error)}"
                )
        details = map(interpreter.get_tensor_details, range(graphs))
        runs.append([{(x["index"], tuple(x["shape"].tolist())) for x in graph} for graph in details])
    found = [Found(dict(first & second)) for first, second in zip(*runs, strict=True)]
    if failures:  # any other subgraph may be a branch or a loop of one that failed
        own = {x.subgraph: failures.get(x.subgraph, found[x.subgraph]) for x in signatures}
        return [own.get(number, next(iter(failures.values()))) for number in range(graphs)]
    return found


def _run(interpreter: Any, signature: Signature, inputs: _Inputs, draw: np.random.Generator | None) -> None:
    """A shape that the network computes is known only after a run."""
    types = {x["index"]: x["dtype"] for x in interpreter.get_tensor_details(signature.subgraph)}
    arrays = {i: _made_up(inputs[signature.subgraph, i], types[i], draw) for i in signature.inputs}
    if signature.key is not None:
        interpreter.get_signature_runner(signature.key)(**{signature.inputs[i]: x for i, x in arrays.items()})
        return
    for index, array in arrays.items():
        interpreter.resize_tensor_input(index, array.shape)
    interpreter.allocate_tensors()
    for index, array in arrays.items():
        interpreter.set_tensor(index, array)
    interpreter.invoke()


def _made_up(shape: Sizes, dtype: Any, draw: np.random.Generator | None) -> Any:
    """Zeros; or else random floats, and ones where a value may be an index."""
    if draw and np.issubdtype(dtype, np.floating):
        return np.asarray(draw.standard_normal(shape, np.float32), dtype)
    return np.ones(shape, dtype) if draw else np.zeros(shape, dtype)


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:300]
