"""A TFLite network's shapes at other input sizes. The file holds them for one size, so LiteRT runs it."""

from collections.abc import Mapping
from importlib.util import find_spec

import numpy as np

from mlgo.errors import MlgoError
from mlgo.gemm.layers import Sizes


def shapes_at(path: str, content: bytes, inputs: Mapping[int, Sizes]) -> list[dict[int, Sizes]]:
    """For each subgraph, the shape of each tensor after a run on zeros. Both are keyed by tensor index."""
    if not find_spec("ai_edge_litert"):
        raise MlgoError(f'resizing {path} needs the litert extra: in the clone, run pip install ".[litert]"')
    from ai_edge_litert import interpreter as litert  # type: ignore

    try:
        # A delegate would keep the tensors between its operators to itself.
        resolver = litert.OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
        interpreter = litert.Interpreter(model_content=content, experimental_op_resolver_type=resolver)
        for index, shape in inputs.items():
            interpreter.resize_tensor_input(index, shape)
        interpreter.allocate_tensors()
        for given in interpreter.get_input_details():
            interpreter.set_tensor(given["index"], np.zeros(given["shape"], given["dtype"]))
        interpreter.invoke()  # a shape that the network computes is known only afterwards
    except (RuntimeError, ValueError, MemoryError) as error:
        sizes = " and ".join(str(list(shape)) for shape in inputs.values())
        raise MlgoError(f"LiteRT cannot run {path} on inputs of {sizes}: {str(error).strip()}") from None
    return [
        {tensor["index"]: tuple(tensor["shape"].tolist()) for tensor in interpreter.get_tensor_details(i)}
        for i in range(interpreter.num_subgraphs())
    ]
