import numpy as np
import pytest

onnx = pytest.importorskip("onnx", reason="needs the onnx extra")
pytest.importorskip("onnxruntime", reason="needs the onnx extra")


def model(inputs, body, functions="", opset=17, outputs="", **weights):
    """A model from ONNX's text syntax. A weight is an array, or the shape of one in an absent file."""
    header = f'<ir_version: 8, opset_import: ["": {opset}, "com.microsoft": 1, "own": 1]>'
    built = onnx.parser.parse_model(f"{header} g ({inputs}) => () {{ {body} }} {functions}")
    built.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, outputs.split()))
    for name, weight in weights.items():
        if isinstance(weight, tuple):
            tensor = built.graph.initializer.add(name=name, dims=weight, data_type=onnx.TensorProto.FLOAT)
            tensor.data_location = onnx.TensorProto.EXTERNAL
            tensor.external_data.add(key="location", value="absent.bin")
        else:
            built.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(weight), name))
    return built.SerializeToString()


def counts(workload):
    """How often each (m, n, k, b) runs."""
    return {problem.shape: usage.count for problem, usage in workload.problems.items()}
