"""Times a lowered LSTM against ONNX Runtime's fused one: `python benches/lstm.py`."""

import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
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


def median_ms(call: Callable[[], object]) -> float:
    # The other runtime's threads spin for a while after its last call.
    time.sleep(0.3)
    times: list[float] = []
    while len(times) < 15 or sum(times) < 0.5:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times)


def compare(steps: int, batch: int, inputs: int, units: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "lstm.onnx"
        onnx.save(model(inputs, units), path)
        program = unfuse.load(path).lower()
        session = onnxruntime.InferenceSession(path)
    feeds = {"x": np.random.default_rng(1).standard_normal((steps, batch, inputs), np.float32)}
    np.testing.assert_allclose(program.run(feeds)["y"], session.run(None, feeds)[0], atol=1e-4)
    ours = median_ms(lambda: program.run(feeds))
    theirs = median_ms(lambda: session.run(None, feeds))
    print(f"| {steps} | {batch} | {inputs} | {units} | {ours:.3f} | {theirs:.3f} | {theirs / ours:.2f} |")


if __name__ == "__main__":
    print("| steps | batch | inputs | units | ours, ms | ONNX Runtime, ms | ratio |")
    for sizes in SIZES:
        compare(*sizes)
