"""Times a lowered LSTM against ONNX Runtime's fused one: `python benches/lstm.py`."""

import tempfile
from pathlib import Path

import measure
import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

import unfuse

# Steps, batch, inputs, units.
SIZES = [(1000, 1, 16, 16), (200, 1, 128, 128), (100, 1, 512, 512), (100, 8, 256, 256), (50, 64, 256, 512)]


def model(inputs: int, units: int) -> onnx.ModelProto:
    random = np.random.default_rng(0)
    shapes = {"w": (1, 4 * units, inputs), "r": (1, 4 * units, units), "b": (1, 8 * units)}
    weights = [numpy_helper.from_array(random.standard_normal(shapes[name], np.float32) / 16, name) for name in shapes]
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, ["steps", "batch", inputs])
    y = helper.make_tensor_value_info("y", TensorProto.FLOAT, ["steps", 1, "batch", units])
    layer = helper.make_node("LSTM", ["x", *shapes], ["y"], hidden_size=units)
    graph = helper.make_graph([layer], "lstm", [x], [y], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)


def compare(steps: int, batch: int, inputs: int, units: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "lstm.onnx"
        onnx.save(model(inputs, units), path)
        program = unfuse.load(path).lower()
        session = measure.onnx_runtime_session(path)
    feeds = {"x": np.random.default_rng(1).standard_normal((steps, batch, inputs), np.float32)}
    np.testing.assert_allclose(program.run(feeds)["y"], session.run(None, feeds)[0], atol=1e-4)
    measure.settle()
    ours = measure.median_ms(lambda: program.run(feeds), seconds=0.5, calls=15)
    measure.settle()
    theirs = measure.median_ms(lambda: session.run(None, feeds), seconds=0.5, calls=15)
    measure.print_row(f"{steps:,}", batch, inputs, units, ours, theirs, theirs / ours)


if __name__ == "__main__":
    measure.print_header("steps", "batch", "inputs", "units", "ours, ms", "ONNX Runtime, ms", "ratio")
    for sizes in SIZES:
        compare(*sizes)
