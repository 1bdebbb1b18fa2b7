"""The built-in suites: networks written out from their architectures, and `general`."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

from mlgo.gemm.layers import Conv, Dense, Layer, MatMul
from mlgo.shapes.dims import Dims, bindings
from mlgo.shapes.network import Network
from mlgo.shapes.random_problems import RANDOM, first_problems

GENERAL = "general"


def _conv(
    name: str,
    batch: int,
    size: int,
    inputs: int,
    outputs: int,
    k: int,
    stride: int = 1,
    groups: int = 1,
    *,
    then: str | None = None,
) -> Conv:
    return Conv(
        name=name,
        batch=batch,
        size=(size, size),
        output_size=(size // stride, size // stride),
        inputs=inputs,
        outputs=outputs,
        kernel=(k, k),
        stride=(stride, stride),
        padding=(k // 2,) * 4,
        groups=groups,
        activation=then,
    )


def _resnet50(batch: int) -> Iterator[Layer]:
    """Version 1.5, which strides in the 3×3 convolution, on 224×224 images."""
    yield _conv("conv1", batch, 224, 3, 64, 7, 2, then="relu")
    size, inputs = 56, 64
    for stage, (width, blocks) in enumerate(((64, 3), (128, 4), (256, 6), (512, 3)), 1):
        for block in range(blocks):
            name, stride = f"layer{stage}.{block}", 2 if stage > 1 and block == 0 else 1
            yield _conv(f"{name}.conv1", batch, size, inputs, width, 1, then="relu")
            yield _conv(f"{name}.conv2", batch, size, width, width, 3, stride, then="relu")
            yield _conv(f"{name}.conv3", batch, size // stride, width, 4 * width, 1)
            if block == 0:
                yield _conv(f"{name}.downsample", batch, size, inputs, 4 * width, 1, stride)
            size, inputs = size // stride, 4 * width
    yield Dense(name="fc", rows=batch, inputs=inputs, outputs=1000)


def _mobilenet_v2(batch: int) -> Iterator[Layer]:
    """Width 1.0, on 224×224 images."""
    yield _conv("conv1", batch, 224, 3, 32, 3, 2, then="clip")
    size, inputs = 112, 32
    stages = (16, 1, 1), (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)
    blocks = [(outputs, 1 if i else stride) for outputs, repeats, stride in stages for i in range(repeats)]
    for block, (outputs, stride) in enumerate(blocks):
        name, width = f"block{block}", 6 * inputs if block else inputs
        if block:
            yield _conv(f"{name}.expand", batch, size, inputs, width, 1, then="clip")
        yield _conv(f"{name}.depthwise", batch, size, width, width, 3, stride, groups=width)
        yield _conv(f"{name}.project", batch, size // stride, width, outputs, 1)
        size, inputs = size // stride, outputs
    yield _conv("conv2", batch, size, inputs, 1280, 1, then="clip")
    yield Dense(name="classifier", rows=batch, inputs=1280, outputs=1000)


def _block(
    name: str,
    heads: int,
    queries: int,
    keys: int,
    rows: int,
    dense: Mapping[str, tuple[int, int]],
    *,
    bias: bool,
) -> Iterator[Layer]:
    """A transformer block with heads of 64. `dense` has each projection's inputs and outputs."""
    for part, (inputs, outputs) in dense.items():
        yield Dense(name=f"{name}.{part}", rows=rows, inputs=inputs, outputs=outputs, bias=bias)
    yield MatMul(name=f"{name}.scores", m=queries, n=keys, k=64, batch=heads)
    yield MatMul(name=f"{name}.context", m=queries, n=64, k=keys, batch=heads)


def _bert_base(batch: int, seq: int) -> Iterator[Layer]:
    dense = dict.fromkeys(("query", "key", "value", "output"), (768, 768))
    dense |= {"up": (768, 3072), "down": (3072, 768)}
    for layer in range(12):
        yield from _block(f"layer{layer}", 12 * batch, seq, seq, batch * seq, dense, bias=True)
    yield Dense(name="pooler", rows=batch, inputs=768, outputs=768, activation="tanh")


def _decoder(batch: int, tokens: int, context: int) -> Iterator[Layer]:
    """The sizes of TinyLlama 1.1B: 32 heads, whose keys and values are those of 4, repeated."""
    dense = {"query": (2048, 2048), "key": (2048, 256), "value": (2048, 256), "output": (2048, 2048)}
    dense |= {"gate": (2048, 5632), "up": (2048, 5632), "down": (5632, 2048)}
    for layer in range(22):
        yield from _block(f"layer{layer}", 32 * batch, tokens, context, batch * tokens, dense, bias=False)
    yield Dense(name="logits", rows=batch, inputs=2048, outputs=32000, bias=False)  # of the last token alone


# Each network, and the axes that --dim may change.
_NETWORKS: dict[str, tuple[Callable[..., Iterator[Layer]], dict[str, int]]] = {
    "resnet50": (_resnet50, {"batch": 1}),
    "mobilenet-v2": (_mobilenet_v2, {"batch": 1}),
    "bert-base": (_bert_base, {"batch": 1, "seq": 128}),
    "decoder-prefill": (lambda batch, seq: _decoder(batch, seq, seq), {"batch": 1, "seq": 128}),
    "decoder-decode": (lambda batch, seq: _decoder(batch, 1, seq), {"batch": 1, "seq": 512}),
}
SUITES = (*_NETWORKS, GENERAL)


def read_suite(name: str, dims: Dims) -> Network:
    if name == GENERAL:
        layers = [
            replace(layer, name=f"{suite}/{layer.name}")
            for suite, (build, axes) in _NETWORKS.items()
            for layer in build(**axes)
        ]
        return Network(list(layers), [(problem, RANDOM) for problem in first_problems()])
    build, defaults = _NETWORKS[name]
    network = Network(axes=set(defaults))
    for binding in bindings(dims, defaults):
        network.layers += build(**defaults | binding)
    if unbound := [f"{axis}={size}" for axis, size in defaults.items() if axis not in dims]:
        network.assumed.append(f"{name} has {' and '.join(unbound)}; --dim gives other sizes.")
    return network
