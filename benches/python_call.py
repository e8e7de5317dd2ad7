"""Time a warm call from Python beside the same call from Rust and ONNX Runtime's call from Python.

    python benches/python_call.py

It needs the package, onnx and onnxruntime. The Rust side is `lower bench` of the same build.
"""

import sys
import tempfile
from functools import partial
from pathlib import Path

import measure
import numpy as np
import onnx

import unfuse

MODEL = """
    <ir_version: 10, opset_import: ["" : 21]>
    norm (float[n, 768] x, float[768] scale, float[768] bias) => (float[n, 768] y) {
        y = LayerNormalization (x, scale, bias)
    }"""


def from_rust(model: Path, inputs: dict[str, np.ndarray]) -> float:
    flags = []
    for name, array in inputs.items():
        np.save(model.with_name(name), array)
        flags += ["-i", f"{name}={model.with_name(name)}.npy"]
    return measure.bench_ms([sys.executable, "-m", "unfuse"], model, *flags, seconds=1)


def main() -> None:
    measure.print_header("x", "Rust", "Python", "ONNX Runtime from Python")
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder) / "model.onnx"
        onnx.save(onnx.parser.parse_model(MODEL), model)
        for rows in (8, 4096):
            normal = partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
            shapes = {"x": (rows, 768), "scale": (768,), "bias": (768,)}
            inputs = {name: np.asarray(normal(shape)) for name, shape in shapes.items()}
            measure.settle()
            rust = from_rust(model, inputs)
            python = measure.median_ms(partial(unfuse.load(model).run, inputs), seconds=1)
            peer = measure.median_ms(partial(measure.onnx_runtime_session(model).run, None, inputs), seconds=1)
            measure.print_row(f"`[{rows}, 768]`", *(f"{ms * 1e3:.1f} µs" for ms in (rust, python, peer)))


if __name__ == "__main__":
    main()
