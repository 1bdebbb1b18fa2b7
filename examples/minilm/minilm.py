"""Run MiniLM on an OpenCL device, in float and in 8-bit, and check both against onnxruntime."""

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # or onnxruntime reports to Microsoft

import numpy as np
import onnx
import onnxruntime
import pyopencl as cl
from encoder import Encoder, Parameters, Tokens
from huggingface_hub import snapshot_download
from numpy.typing import NDArray
from tokenizers import Tokenizer

import mlgo

FLOAT_MODEL, INT8_MODEL, TOKENIZER = "onnx/model.onnx", "onnx/model_quantized.onnx", "tokenizer.json"

TOLERANCE = 2e-5  # relative error, which only the order of the sums should cause
STATIC_PENALTY = 1.5  # our 8-bit error may be this many times onnxruntime's

CALIBRATION = [
    "Good morning!",
    "Where is the nearest railway station?",
    "She planted tomatoes, basil and three rows of beans.",
    "Shares fell 4.2% on Tuesday after the bank cut its forecast for 2025.",
    "The compiler rejects the program because a variable is used before it is set.",
    "I can't believe how good that film was, although the ending made no sense at all.",
    "Mix the flour with the butter, add two eggs, and bake for forty minutes or until golden.",
    "Glaciers form where more snow falls in winter than melts in summer. Over centuries the layers are "
    "pressed into ice, which creeps downhill under its own weight and carves out deep valleys.",
]
SENTENCES = [
    "Hello.",
    "A cat sleeps on the warm windowsill.",
    "How do I multiply two matrices on a graphics card?",
    "The committee met on 3 March, but could not agree on a budget for the new library.",
    "When the storm had passed, the fishermen went down to the harbour to count their boats. Two had sunk at "
    "their moorings, and a third was found a week later on a beach some thirty miles to the north.",
]
WORDS = SENTENCES[3].split()

Floats = NDArray[np.float32]


def find_model(model: str) -> Path:
    if Path(model).is_dir():
        return Path(model)
    return Path(snapshot_download(model, allow_patterns=[FLOAT_MODEL, INT8_MODEL, TOKENIZER]))


def read_parameters(path: Path) -> Parameters:
    graph = onnx.load(path).graph
    parameters = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}

    # An 8-bit tensor is stored in three parts. Dense layers keep their bytes, and embeddings become floats.
    for name in [name.removesuffix("_quantized") for name in parameters if name.endswith("_quantized")]:
        values, scale, zero = (parameters[f"{name}_{part}"] for part in ("quantized", "scale", "zero_point"))
        if name.startswith("embeddings."):
            parameters[name] = scale * (values.astype(np.float32) - zero)
        else:
            parameters[f"{name}_quantized"] = mlgo.Quantized(values, scale, zero)

    # A dense weight has lost its name, but its node has one, such as /encoder/layer.0/output/dense/MatMul.
    for node in graph.node:
        if node.op_type in ("MatMul", "MatMulInteger") and node.input[1] in parameters:
            layer = ".".join(node.name.split("/")[1:-1])
            parameters[f"{layer}.weight"] = parameters.pop(node.input[1])
    return parameters


def open_context(wanted: str) -> cl.Context:
    """On the first device that matches, taking GPUs first."""
    devices = [device for platform in cl.get_platforms() for device in platform.get_devices()]
    for device in sorted(devices, key=lambda device: not device.type & cl.device_type.GPU):
        if wanted.lower() in f"{cl.device_type.to_string(device.type)} {device.name}".lower():
            return cl.Context([device])
    sys.exit(f"no device matches {wanted!r}. There are: {', '.join(device.name for device in devices)}")


def run_onnxruntime(path: Path, sentences: Sequence[Tokens]) -> list[Floats]:
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    states = []
    for tokens in sentences:
        ids = np.array([tokens], np.int64)
        inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        states.append(session.run(["last_hidden_state"], inputs)[0][0])
    return states


def errors(states: Sequence[Floats], expected: Sequence[Floats]) -> Floats:
    """For each sentence, the norm of the difference over the norm of what was expected."""
    pairs = zip(states, expected, strict=True)
    return np.array([np.linalg.norm(ours - theirs) / np.linalg.norm(theirs) for ours, theirs in pairs])


def check(what: str, error: float, limit: float) -> bool:
    passed = error <= limit
    print(f"{what:54}{error:8.1e}   limit {limit:.1e}   {'ok' if passed else 'FAILED'}")
    return passed


def check_float(encoder: Encoder, folder: Path, sentences: Sequence[Tokens]) -> bool:
    ours = [encoder(tokens).get() for tokens in sentences]
    exact = run_onnxruntime(folder / FLOAT_MODEL, sentences)
    return check("float, against float (worst sentence)", errors(ours, exact).max(), TOLERANCE)


def check_int8_accuracy(encoder: Encoder, folder: Path, sentences: Sequence[Tokens]) -> bool:
    """Ranges that were calibrated on other text should cost little more than onnxruntime's dynamic ones."""
    ours = [encoder(tokens).get() for tokens in sentences]
    exact = run_onnxruntime(folder / FLOAT_MODEL, sentences)
    theirs = run_onnxruntime(folder / INT8_MODEL, sentences)
    limit = STATIC_PENALTY * errors(theirs, exact).max()
    return check("8-bit, against float (worst sentence)", errors(ours, exact).max(), limit)


def check_int8_arithmetic(encoder: Encoder, folder: Path, words: Sequence[Tokens]) -> bool:
    """Calibrated on its own input, a pass has onnxruntime's ranges, and so should have its result.

    Now and then a value rounds to the next byte, and later layers magnify that. So the inputs are short,
    and the closest counts: a fault would move them all.
    """
    ours = []
    for tokens in words:
        encoder.calibrate([tokens])
        ours.append(encoder(tokens).get())
    theirs = run_onnxruntime(folder / INT8_MODEL, words)
    return check("8-bit, against 8-bit of the same ranges (best word)", errors(ours, theirs).min(), TOLERANCE)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="Xenova/all-MiniLM-L6-v2", help="a hub name or a folder")
    parser.add_argument("--device", default="", help="cpu, gpu or part of a name (default: a GPU, if any)")
    parser.add_argument("--no-tuning", action="store_true", help="start sooner, with untuned kernels")
    arguments = parser.parse_args(argv)

    context = open_context(arguments.device)  # on Intel's driver, a queue alone does not keep it alive
    queue = cl.CommandQueue(context)
    folder = find_model(arguments.model)
    tokenizer = Tokenizer.from_file(str(folder / TOKENIZER)).compile()
    calibration, sentences, words = (
        [tokenizer.encode(text, padding=None).ids for text in texts]
        for texts in (CALIBRATION, SENTENCES, WORDS)
    )

    tuning = {"tuning_level": "none"} if arguments.no_tuning else {}
    with mlgo.Predictor(device=queue.device.name, **tuning) as predictor:
        float_encoder = Encoder(predictor, queue, read_parameters(folder / FLOAT_MODEL))
        float_encoder.warm_up(map(len, sentences))

        int8_encoder = Encoder(predictor, queue, read_parameters(folder / INT8_MODEL))
        int8_encoder.warm_up(map(len, calibration + sentences + words))
        int8_encoder.calibrate(calibration)

        print(f"Relative error of the last hidden state on {queue.device.name}, against onnxruntime:")
        passed = [
            check_float(float_encoder, folder, sentences),
            check_int8_accuracy(int8_encoder, folder, sentences),
            check_int8_arithmetic(int8_encoder, folder, words),
        ]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
