"""MiniLM's forward pass. Token ids go to the device, and nothing comes back until the caller asks."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyopencl as cl
from ops import Ops
from pyopencl.array import Array

import mlgo

HEAD_SIZE = 32

Tokens = Sequence[int]
Parameters = Mapping[str, Any]
"""Arrays by their names in BERT. A dense layer's weight is (inputs, outputs), and may be `mlgo.Quantized`."""


class Dense:
    """`activation(x @ weight + bias)`, from floats to floats, whether the weight is float or 8-bit."""

    def __init__(self, predictor: mlgo.Predictor, ops: Ops, parameters: Parameters, name: str) -> None:
        self.predictor, self.ops, self.name = predictor, ops, name
        weight = parameters[f"{name}.weight"]
        self.is_quantized = isinstance(weight, mlgo.Quantized)
        self.weight = predictor.prepare(weight)
        self.bias = ops.upload(parameters[f"{name}.bias"])
        self.calibrating = False
        self.low = self.high = 0.0  # the range of the inputs seen in calibration

    def __call__(self, x: Array, activation: str | None = None) -> Array:
        if not self.is_quantized:
            return self.predictor.matmul(x, self.weight, bias=self.bias, activation=activation)
        if self.calibrating:
            seen = x.get()
            self.low, self.high = min(self.low, float(seen.min())), max(self.high, float(seen.max()))
        if self.low == self.high:
            raise RuntimeError(f"{self.name} has no range to quantise its input over: call calibrate first")
        x_bytes = self.ops.quantize(x, self.low, self.high)
        return self.predictor.matmul(
            x_bytes, self.weight, bias=self.bias, activation=activation, output=np.float32
        )

    def problem(self, length: int) -> mlgo.Problem:
        inputs, outputs = self.weight.shape
        return mlgo.Problem(length, outputs, inputs, dtype="qasymm8" if self.is_quantized else "f32")


class AddAndNorm:
    def __init__(self, ops: Ops, parameters: Parameters, name: str) -> None:
        self.ops = ops
        self.weight = ops.upload(parameters[f"{name}.weight"])
        self.bias = ops.upload(parameters[f"{name}.bias"])

    def __call__(self, x: Array, residual: Array) -> Array:
        return self.ops.add_and_norm(x, residual, self.weight, self.bias)


class Layer:
    def __init__(self, predictor: mlgo.Predictor, ops: Ops, parameters: Parameters, name: str) -> None:
        self.predictor, self.ops = predictor, ops
        self.query = Dense(predictor, ops, parameters, f"{name}.attention.self.query")
        self.key = Dense(predictor, ops, parameters, f"{name}.attention.self.key")
        self.value = Dense(predictor, ops, parameters, f"{name}.attention.self.value")
        self.project = Dense(predictor, ops, parameters, f"{name}.attention.output.dense")
        self.attention_norm = AddAndNorm(ops, parameters, f"{name}.attention.output.LayerNorm")
        self.expand = Dense(predictor, ops, parameters, f"{name}.intermediate.dense")
        self.contract = Dense(predictor, ops, parameters, f"{name}.output.dense")
        self.output_norm = AddAndNorm(ops, parameters, f"{name}.output.LayerNorm")
        self.dense_layers = [self.query, self.key, self.value, self.project, self.expand, self.contract]

    def __call__(self, x: Array) -> Array:
        x = self.attention_norm(self.project(self.attend(x)), x)
        return self.output_norm(self.contract(self.expand(x, activation="gelu")), x)

    def attend(self, x: Array) -> Array:
        """The heads are only views: `matmul` reads and writes them where they lie."""
        queries, keys, values = by_head(self.query(x)), by_head(self.key(x)), by_head(self.value(x))
        scores = self.predictor.matmul(queries, keys.transpose((0, 2, 1)))
        context = self.ops.empty(x.shape)
        self.predictor.matmul(self.ops.softmax(scores, HEAD_SIZE**-0.5), values, out=by_head(context))
        return context


def by_head(x: Array) -> Array:
    """A (heads, length, HEAD_SIZE) view of a (length, width) array."""
    return x.reshape(len(x), -1, HEAD_SIZE).transpose((1, 0, 2))


class Encoder:
    def __init__(self, predictor: mlgo.Predictor, queue: cl.CommandQueue, parameters: Parameters) -> None:
        self.predictor, self.ops = predictor, Ops(queue)
        self.words = self.ops.upload(parameters["embeddings.word_embeddings.weight"])
        first_segment = parameters["embeddings.token_type_embeddings.weight"][0]
        self.positions = self.ops.upload(parameters["embeddings.position_embeddings.weight"] + first_segment)
        self.norm = AddAndNorm(self.ops, parameters, "embeddings.LayerNorm")
        depth = sum(name.endswith("query.weight") for name in parameters)
        self.layers = [Layer(predictor, self.ops, parameters, f"encoder.layer.{i}") for i in range(depth)]

    def __call__(self, tokens: Tokens) -> Array:
        """The last hidden state of one sentence, with a row for each token."""
        if not 1 <= len(tokens) <= len(self.positions):
            raise ValueError(
                f"there are {len(tokens)} tokens, but the model takes 1 to {len(self.positions)}"
            )
        if min(tokens) < 0 or max(tokens) >= len(self.words):
            raise ValueError(f"a token is not one of the model's {len(self.words)}: use its own tokenizer")
        x = self.norm(self.ops.look_up(self.words, tokens), self.positions)
        for layer in self.layers:
            x = layer(x)
        return x

    def calibrate(self, sentences: Iterable[Tokens]) -> None:
        """Fix each 8-bit layer's input range at what these sentences span. Only this reads the device."""
        dense_layers = [dense for layer in self.layers for dense in layer.dense_layers]
        for dense in dense_layers:
            dense.calibrating = True
            dense.low = dense.high = 0.0
        for tokens in sentences:
            self(tokens)
        for dense in dense_layers:
            dense.calibrating = False

    def warm_up(self, lengths: Iterable[int]) -> None:
        """Tune and build now, so that no sentence of these lengths pauses for either."""
        self.ops.warm_up()
        problems = [problem for length in lengths for problem in self.problems(length)]
        self.predictor.warm_up(problems, queue=self.ops.queue)

    def problems(self, length: int) -> Iterator[mlgo.Problem]:
        heads = self.words.shape[1] // HEAD_SIZE
        yield mlgo.Problem(length, length, HEAD_SIZE, b=heads)
        yield mlgo.Problem(length, HEAD_SIZE, length, b=heads)
        for dense in self.layers[0].dense_layers:
            yield dense.problem(length)
