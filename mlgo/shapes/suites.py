"""Shapes that come from no file: the built-in suites, and problems drawn at random.

The suites are networks written out from their architectures, and `general`. Its random problems are the
same on every machine.
"""

import math
import random
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from itertools import cycle

from mlgo.gemm.layers import Conv, Dense, Layer
from mlgo.gemm.problem import Problem
from mlgo.shapes.network import Dims, Network, built_network
from mlgo.shapes.transformer import Transformer
from mlgo.store.records import Usage

GENERAL = "general"
RANDOM = Usage(1, ("random",))

_RANDOM_PROBLEMS, _FURTHER_PROBLEMS = 170, 769  # with the networks' layers, a thousand; more add nothing
_RANGES = (1, 65536), (8, 8192), (8, 8192)
# In turn: those above; the middle, where most layers lie; and either side thin, as column-major callers have.
_FURTHER_RANGES = _RANGES, ((16, 16384), (16, 4096), (16, 8192)), ((1, 32768), (1, 32768), (32, 32768))
_LARGEST_US = 3000  # for a further problem's arithmetic, at the device's best rate
_MAX_FLOPS = 6e9  # with the next, this lets a small CPU run all of `general` in a few seconds
_MAX_ELEMENTS = 1 << 24  # of one operand or the product

_NEIGHBOUR_FACTOR = 2  # the most on each dimension; a Predictor trusts its trees that far
_ALIGNMENT = 8  # kept where a size has it, as most in networks do
_DRAWS = 20  # for each neighbour wanted

_Ranges = tuple[tuple[int, int], ...]  # of M, N and K


def read_suite(name: str, dims: Dims) -> Network:
    if name == GENERAL:
        layers = [
            replace(layer, name=f"{suite}/{layer.name}")
            for suite, (build, axes) in _NETWORKS.items()
            for layer in build(**axes)
        ]
        drawn = _random_problems(_RANDOM_PROBLEMS, [_RANGES], scale=1, seed=0)
        return Network(list(layers), [(problem, RANDOM) for problem in drawn])
    return built_network(name, *_NETWORKS[name], dims)


def further_problems(flops_per_us: float) -> list[Problem]:
    """The problems that `general` grows by, given a device's best rate. A faster device gets larger ones."""
    scale = 2 ** math.floor(math.log2(max(flops_per_us * _LARGEST_US / _MAX_FLOPS, 1)))
    return _random_problems(_FURTHER_PROBLEMS, _FURTHER_RANGES, scale, seed=1)


def assorted_problems(dtype: str) -> list[Problem]:
    """Problems so varied that their launches are nearly all that any problem will need."""
    return [
        replace(problem, dtype=dtype) for problem in _random_problems(160, _FURTHER_RANGES, scale=4, seed=2)
    ]


def neighbours(
    problems: Sequence[Problem], count: int, known: Collection[Problem], seed: int
) -> list[Problem]:
    """Up to `count` problems like a network's: what it might run at another input size or width.

    None is in `known`, and none is more work than the largest of `problems`.
    """
    draw, most = random.Random(seed), max(problem.flops for problem in problems)

    def near(size: int) -> int:
        unit = _ALIGNMENT if size % _ALIGNMENT == 0 else 1
        return unit * max(1, round(size / unit * _NEIGHBOUR_FACTOR ** draw.uniform(-1, 1)))

    found: dict[Problem, None] = {}
    for _ in range(count * _DRAWS):
        origin = draw.choice(problems)
        m, n, k = map(near, origin.shape[:3])
        if 2 * m * n * k * origin.b <= most and (problem := replace(origin, m=m, n=n, k=k)) not in known:
            found[problem] = None
    return list(found)[:count]


def variations(
    problems: Sequence[Problem], count: int, known: Collection[Problem], seed: int
) -> list[Problem]:
    """Up to `count` new problems for kernels of which nothing is known but that they run on `problems`.

    Only a number that varies among those is moved. It stays within their range, and a multiple of whatever
    power of two they all are. None is more work than the largest of them.
    """
    draw, most = random.Random(seed), max(problem.work for problem in problems)
    columns = {name: {getattr(problem, name) for problem in problems} for name in problems[0].keys.numbers}
    varying = {name: sorted(values) for name, values in columns.items() if len(values) > 1}
    units = {name: math.gcd(*values, 1 << 32) for name, values in varying.items()}

    def near(origin: Problem, name: str) -> int:
        size, values = getattr(origin, name), varying[name]
        aligned = math.gcd(size, draw.choice((1, 4 * _ALIGNMENT)))  # tiles need their multiples
        unit = max(units[name], aligned)
        moved = unit * round(size / unit * _NEIGHBOUR_FACTOR ** draw.uniform(-1, 1))
        return int(min(max(moved, values[0]), values[-1]))

    found: dict[Problem, None] = {}
    for _ in range(count * _DRAWS if varying else 0):
        origin = draw.choice(problems)
        problem = origin.changed(**{name: near(origin, name) for name in varying})
        if problem.work <= most and problem not in known:
            found[problem] = None
        if len(found) == count:
            break
    return list(found)


def _random_problems(count: int, ranges: Sequence[_Ranges], scale: int, seed: int) -> list[Problem]:
    """Distinct random problems. They use only `random()`, whose values Python keeps stable for a seed."""
    chance = random.Random(seed).random

    def size(low: int, high: int) -> int:
        drawn: int = round(low * (high / low) ** chance())
        # Networks favour multiples of 8, and kernels treat them differently, so both kinds are needed.
        return 8 * math.ceil(drawn / 8) if drawn > 4 and chance() < 0.5 else drawn

    problems: dict[Problem, None] = {}
    turns = cycle(ranges)
    while len(problems) < count:
        m, n, k = (size(*bounds) for bounds in next(turns))
        b = size(2, 64) if chance() < 0.25 else 1
        problem = Problem(m, n, k, b=b)
        if problem.flops <= scale * _MAX_FLOPS and b * max(m * k, k * n, m * n) <= scale * _MAX_ELEMENTS:
            problems[problem] = None
    return list(problems)


def _resnet50(batch: int) -> Iterator[Layer]:
    """ResNet-50 version 1.5, which strides in the 3×3 convolution, on 224×224 images."""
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
    """MobileNetV2 of width 1.0, on 224×224 images."""
    yield _conv("conv1", batch, 224, 3, 32, 3, 2, then="clip")
    size, inputs = 112, 32
    stages = (16, 1, 1), (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)
    blocks = [(outputs, 1 if i else stride) for outputs, repeats, stride in stages for i in range(repeats)]
    for block, (outputs, stride) in enumerate(blocks):
        name, width = f"block{block}", 6 * inputs if block else inputs
        if block:
            yield _conv(f"{name}.expand", batch, size, inputs, width, 1, then="clip")
        yield _conv(f"{name}.depthwise", batch, size, width, width, 3, stride, groups=width, then="clip")
        yield _conv(f"{name}.project", batch, size // stride, width, outputs, 1)
        size, inputs = size // stride, outputs
    yield _conv("conv2", batch, size, inputs, 1280, 1, then="clip")
    yield Dense(name="classifier", rows=batch, inputs=1280, outputs=1000)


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


_BERT_BASE = Transformer(layers=12, width=768, heads=12, inner=3072)
_TINY_LLAMA = Transformer(layers=22, width=2048, heads=32, key_heads=4, inner=5632, is_gated=True, biased=())


def _bert_base(batch: int, seq: int) -> Iterator[Layer]:
    yield from _BERT_BASE.blocks(batch, seq, seq)
    yield _BERT_BASE.pooler(batch)


def _decoder(batch: int, tokens: int, context: int) -> Iterator[Layer]:
    yield from _TINY_LLAMA.blocks(batch, tokens, context)
    yield _TINY_LLAMA.logits(batch, 32000)


# Each network, and the axes that --dim may change.
_NETWORKS: dict[str, tuple[Callable[..., Iterator[Layer]], dict[str, int]]] = {
    "resnet50": (_resnet50, {"batch": 1}),
    "mobilenet-v2": (_mobilenet_v2, {"batch": 1}),
    "bert-base": (_bert_base, {"batch": 1, "seq": 128}),
    "decoder-prefill": (lambda batch, seq: _decoder(batch, seq, seq), {"batch": 1, "seq": 128}),
    "decoder-decode": (lambda batch, seq: _decoder(batch, 1, seq), {"batch": 1, "seq": 512}),
}
SUITES = (*_NETWORKS, GENERAL)
