"""Time a warm call from Python beside the same call from Rust and ONNX Runtime's call from Python.

    python benches/python_call.py

It needs the package, onnx and onnxruntime. The Rust side is `lower bench` of the same build.
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort

import unfuse

MODEL = """
    <ir_version: 10, opset_import: ["" : 21]>
    norm (float[n, 768] x, float[768] scale, float[768] bias) => (float[n, 768] y) {
        y = LayerNormalization (x, scale, bias)
    }"""


def median_microseconds(call: Callable[[], object]) -> float:
    times, end = [], time.perf_counter() + 1
    while (start := time.perf_counter()) < end:
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e6


def from_rust(model: Path, inputs: dict[str, np.ndarray]) -> float:
    command = [sys.executable, "-m", "unfuse", "bench", str(model), "--json"]
    for name, array in inputs.items():
        np.save(model.with_name(name), array)
        command += ["-i", f"{name}={model.with_name(name)}.npy"]
    return json.loads(subprocess.check_output(command))["median_ms"] * 1e3


def main() -> None:
    print("| x | Rust | Python | ONNX Runtime from Python |\n| --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder) / "model.onnx"
        onnx.save(onnx.parser.parse_model(MODEL), model)
        for rows in (8, 4096):
            normal = partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
            shapes = {"x": (rows, 768), "scale": (768,), "bias": (768,)}
            inputs = {name: np.asarray(normal(shape)) for name, shape in shapes.items()}
            rust = from_rust(model, inputs)
            python = median_microseconds(partial(unfuse.load(model).run, inputs))
            peer = median_microseconds(partial(ort.InferenceSession(model).run, None, inputs))
            print(f"| `[{rows}, 768]` | {rust:.1f} µs | {python:.1f} µs | {peer:.1f} µs |")


if __name__ == "__main__":
    main()
