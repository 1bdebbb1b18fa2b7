"""The MiniLM example, on a small random model that is laid out as the real one's export is."""

import importlib
import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pyopencl as cl
import pytest
from onnxruntime.quantization import quantize_dynamic

import mlgo

HEADS, HEAD_SIZE, HIDDEN, LAYERS, POSITIONS = 3, 32, 136, 2, 256
WIDTH = HEADS * HEAD_SIZE
VOCABULARY = ["?", *"abcdefghijklmnopqrstuvwxyz"]


class Bert:
    """Builds the graph from ONNX's own operators."""

    def __init__(self):
        self.rng, self.nodes, self.tensors = np.random.default_rng(0), [], []

    def op(self, kind, *inputs, name=None, **attributes):
        name = name or f"{kind}_{len(self.nodes)}"
        self.nodes.append(onnx.helper.make_node(kind, inputs, [name], name, **attributes))
        return name

    def constant(self, value, name=None):
        name = name or f"onnx::{len(self.tensors)}"
        self.tensors.append(onnx.numpy_helper.from_array(np.asarray(value), name))
        return name

    def random(self, *shape, name=None, mean=0.0, std=0.3):
        return self.constant(self.rng.normal(mean, std, shape).astype(np.float32), name)

    def dense(self, x, name, inputs, outputs):
        path = "/" + name.replace(".", "/").replace("layer/", "layer.")
        std = self.rng.uniform(0.5, 1.5, outputs) / np.sqrt(inputs)  # so that the columns' scales differ
        product = self.op("MatMul", x, self.random(inputs, outputs, std=std), name=f"{path}/MatMul")
        return self.op("Add", product, self.random(outputs, name=f"{name}.bias"))

    def add_and_norm(self, x, residual, name):
        weight = self.random(WIDTH, name=f"{name}.LayerNorm.weight", mean=1)
        bias = self.random(WIDTH, name=f"{name}.LayerNorm.bias")
        return self.op("LayerNormalization", self.op("Add", x, residual), weight, bias, epsilon=1e-12)

    def embed(self):
        def look_up(kind, count, indices):
            table = self.random(count, WIDTH, name=f"embeddings.{kind}_embeddings.weight")
            return self.op("Gather", table, indices)

        places = self.op("CumSum", "attention_mask", self.constant(1), exclusive=1)
        x = self.op(
            "Add", look_up("word", len(VOCABULARY), "input_ids"), look_up("position", POSITIONS, places)
        )
        return self.add_and_norm(x, look_up("token_type", 2, "token_type_ids"), "embeddings")

    def attend(self, x, name):
        def heads(part, order):
            y = self.dense(x, f"{name}.{part}", WIDTH, WIDTH)
            y = self.op("Reshape", y, self.constant([1, -1, HEADS, HEAD_SIZE]))
            return self.op("Transpose", y, perm=order)

        scores = self.op("MatMul", heads("query", [0, 2, 1, 3]), heads("key", [0, 2, 3, 1]))
        weights = self.op("Softmax", self.op("Div", scores, self.constant(np.float32(HEAD_SIZE**0.5))))
        context = self.op("MatMul", weights, heads("value", [0, 2, 1, 3]))
        return self.op(
            "Reshape", self.op("Transpose", context, perm=[0, 2, 1, 3]), self.constant([1, -1, WIDTH])
        )

    def layer(self, x, name):
        context = self.attend(x, f"{name}.attention.self")
        y = self.dense(context, f"{name}.attention.output.dense", WIDTH, WIDTH)
        x = self.add_and_norm(y, x, f"{name}.attention.output")
        y = self.op("Gelu", self.dense(x, f"{name}.intermediate.dense", WIDTH, HIDDEN))
        return self.add_and_norm(self.dense(y, f"{name}.output.dense", HIDDEN, WIDTH), x, f"{name}.output")

    def model(self):
        x = self.embed()
        for index in range(LAYERS):
            x = self.layer(x, f"encoder.layer.{index}")
        self.op("Identity", x, name="last_hidden_state")
        describe, types = onnx.helper.make_tensor_value_info, onnx.TensorProto
        names = "input_ids", "attention_mask", "token_type_ids"
        inputs = [describe(name, types.INT64, [1, "length"]) for name in names]
        output = describe("last_hidden_state", types.FLOAT, [1, "length", WIDTH])
        graph = onnx.helper.make_graph(self.nodes, "bert", inputs, [output], self.tensors)
        return onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 20)], ir_version=9)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    (folder / "onnx").mkdir()
    onnx.save(Bert().model(), exact := folder / "onnx/model.onnx")
    # As the real one was: with full-range weights, onnxruntime's sums saturate on some CPUs.
    quantize_dynamic(exact, folder / "onnx/model_quantized.onnx", per_channel=True, reduce_range=True)
    letters = {letter: index for index, letter in enumerate(VOCABULARY)}
    model = {"type": "BPE", "vocab": letters, "merges": [], "unk_token": "?"}
    (folder / "tokenizer.json").write_text(json.dumps({"version": "1.0", "model": model}))
    return folder


@pytest.fixture
def minilm(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "examples/minilm")
    return importlib.import_module("minilm")


@pytest.fixture
def make_encoder(minilm, folder):
    context = minilm.open_context("cpu")
    queue = cl.CommandQueue(context)
    with mlgo.Predictor(device=queue.device.name, tuning_level="none") as predictor:
        yield lambda file: minilm.Encoder(predictor, queue, minilm.read_parameters(folder / file))


def run(minilm, folder, capsys):
    status = minilm.main([str(folder), "--device", "cpu", "--no-tuning"])
    return status, re.findall(r"(ok|FAILED)$", capsys.readouterr().out, re.MULTILINE)


def test_both_precisions_agree_with_onnxruntime(minilm, folder, capsys):
    assert run(minilm, folder, capsys) == (0, ["ok"] * 3)


def test_each_check_fails_a_pass_with_the_wrong_activation(minilm, folder, capsys, monkeypatch):
    dense = importlib.import_module("encoder").Dense
    call = dense.__call__

    def with_relu(self, x, activation=None):
        return call(self, x, activation and "relu")

    monkeypatch.setattr(dense, "__call__", with_relu)
    assert run(minilm, folder, capsys) == (1, ["FAILED"] * 3)


@pytest.mark.parametrize("file", ["onnx/model.onnx", "onnx/model_quantized.onnx"])
def test_a_pass_never_waits_for_the_device(make_encoder, file):
    encoder, tokens = make_encoder(file), [3, 1, 4, 1, 5]
    encoder.calibrate([tokens])
    expected, queue = encoder(tokens).get(), encoder.ops.queue
    cl.enqueue_barrier(queue, wait_for=[hold := cl.UserEvent(queue.context)])
    with ThreadPoolExecutor() as pool:
        try:
            states = pool.submit(encoder, tokens).result(timeout=20)  # a read would wait for the hold
        finally:
            hold.set_status(cl.command_execution_status.COMPLETE)
    np.testing.assert_array_equal(states.get(), expected)


def test_warm_up_names_exactly_the_problems_of_a_pass(minilm, folder):
    class Recording(mlgo.Predictor):
        def matmul(self, a, b, **options):
            seen.add(mlgo.Problem(a.shape[-2], b.shape[-1], a.shape[-1], b=np.prod(a.shape[:-2], dtype=int)))
            return super().matmul(a, b, **options)

    context, seen = minilm.open_context("cpu"), set()
    queue = cl.CommandQueue(context)
    with Recording(device=queue.device.name, tuning_level="none") as predictor:
        encoder = minilm.Encoder(predictor, queue, minilm.read_parameters(folder / "onnx/model.onnx"))
        encoder([1] * 7).get()
    assert seen == set(encoder.problems(7))


@pytest.mark.parametrize(
    ("tokens", "error", "message"),
    [
        ([], ValueError, "0 tokens"),
        ([1] * (POSITIONS + 1), ValueError, "257 tokens"),
        ([len(VOCABULARY)], ValueError, "its own tokenizer"),
        ([1], RuntimeError, "call calibrate first"),
    ],
)
def test_the_encoder_refuses_what_it_cannot_run(make_encoder, tokens, error, message):
    with pytest.raises(error, match=message):
        make_encoder("onnx/model_quantized.onnx")(tokens)
