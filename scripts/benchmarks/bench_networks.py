"""Our multiply-adds for ONNX networks, against a count from ONNX Runtime's profiler.

    python scripts/benchmarks/bench_networks.py --input sample.npz model.onnx [model.onnx ...]

`mlgo shapes` reads each model twice: from the file alone, with the sample's sizes as --dim, and with
--input. The count shares no code with mlgo: it takes each node's output values times the length of
their sums. Depthwise convolutions are left out of both. A model that draws its lengths at random needs
a sample that turns that noise off.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnx
import onnxruntime


def node_multiply_adds(operator, inputs, outputs, attributes):
    """From the shapes of one run of a node. Absent optional inputs are not among them."""
    values = math.prod(outputs[0]) if outputs else 0
    if operator in ("Conv", "FusedConv", "ConvInteger", "QLinearConv"):
        weights = inputs[3 if operator == "QLinearConv" else 1]
        depthwise = weights[1] == 1 and attributes.get("group", 1) > 1
        return 0 if depthwise else values * math.prod(weights[1:])
    if operator == "ConvTranspose":
        depthwise = 1 < attributes.get("group", 1) == inputs[1][0]
        return 0 if depthwise else math.prod(inputs[0]) * math.prod(inputs[1][1:])
    if "MatMul" in operator or "Gemm" in operator:
        rows_at = 0 if attributes.get("transBatchA") else -2
        return values * inputs[0][rows_at if attributes.get("transA") else -1]
    if operator in ("LSTM", "DynamicQuantizeLSTM", "GRU", "RNN"):  # every token meets every weight once
        return math.prod(inputs[0][:2]) * (math.prod(inputs[1]) + math.prod(inputs[2]))
    if operator in ("Attention", "QAttention") and len(inputs[1]) == 2 and len(outputs) == 1:
        return math.prod(inputs[0]) * inputs[1][1] + 2 * values * inputs[0][1]
    if operator in ("MultiHeadAttention", "GroupQueryAttention"):
        return 2 * values * (outputs[1][2] if outputs[1:] else inputs[1][1])
    if "Attention" in operator or operator == "Einsum":
        sys.exit(f"this script cannot count {operator}")
    return 0


def nodes(graph):
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from nodes(attribute.g)


def profiled(path, sample):
    model = onnx.load(path)
    attributes = {}
    for number, node in enumerate(nodes(model.graph)):
        node.name = f"node{number}"
        attributes[f"{node.name}_kernel_time"] = {attribute.name: attribute.i for attribute in node.attribute}
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.disable_prepacking", "1")
    options.enable_profiling, options.log_severity_level = True, 3
    with tempfile.TemporaryDirectory() as folder:
        options.profile_file_prefix = f"{folder}/profile"
        session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
        session.run(None, {given.name: sample[given.name] for given in session.get_inputs()})
        events = json.loads(Path(session.end_profiling()).read_text())
    total = 0
    for event in events:
        if event["name"].endswith("_kernel_time"):
            inputs, outputs = (
                [shape for tensor in event["args"][key] for shape in tensor.values()]
                for key in ("input_type_shape", "output_type_shape")
            )
            total += node_multiply_adds(
                event["args"]["op_name"], inputs, outputs, attributes.get(event["name"], {})
            )
    sizes = {
        axis: size
        for given in session.get_inputs()
        for axis, size in zip(given.shape, sample[given.name].shape, strict=True)
        if isinstance(axis, str)
    }
    return total, [f"--dim={axis}={size}" for axis, size in sizes.items()]


def ours(path, flags):
    """The multiply-adds that `mlgo shapes` finds, and whether it suggests --input."""
    command = [sys.executable, "-m", "mlgo", "shapes", path, "--json", *flags]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        print(done.stderr, file=sys.stderr)
    problems = json.loads(done.stdout or "[]")
    return sum(p["m"] * p["n"] * p["k"] * p["b"] * p["count"] for p in problems), "--input" in done.stderr


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--input", required=True, metavar="SAMPLE.npz")
    arguments = parser.parse_args()
    print(
        "| Model | The profiler's multiply-adds | Found in the file | Suggests `--input` | With `--input` |"
    )
    print("| --- | --- | --- | --- | --- |")
    for path in arguments.models:
        total, dims = profiled(path, np.load(arguments.input))
        from_file, suggests = ours(path, dims)
        from_run, _ = ours(path, ["--input", arguments.input])
        print(
            f"| {Path(path).name} | {total:,} | {100 * from_file / total:.3f} % "
            f"| {'yes' if suggests else 'no'} | {100 * from_run / total:.3f} % |",
            flush=True,
        )


if __name__ == "__main__":
    main()
