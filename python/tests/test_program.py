"""The package's own interface: loading, arrays in and out, errors and the command."""

import doctest
import re
import subprocess
import sys
import threading
import time
import tracemalloc
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import onnx
import pytest

import unfuse

ROOT = Path(__file__).parents[2]


def model() -> onnx.ModelProto:
    return onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["" : 21]>
        scaled (float[batch, 3] x) => (float[batch, 3] y) <float[3] w = {1, 2, 3}> {
            h = Mul (x, w)
            y = Softmax (h)
        }""")


def identity(dtype: str) -> unfuse.Program:
    return unfuse.parse(f"fn main(x: {dtype}[m, n]) {{ y = reshape(x, shape=[m, n]) return y }}")


def test_the_manual_runs(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.chdir(tmp_path)
    onnx.save(model(), "model.onnx")
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL)
    scope: dict[str, Any] = {}
    for example in (example for example in examples if "torch" not in example):
        exec(example, scope)  # noqa: S102 - the manual's own examples

    x, g = scope["x"] * [1, 2, 3], scope["g"]
    y = np.exp(x) / np.exp(x).sum(1, keepdims=True)
    expected = y * (g - (g * y).sum(1, keepdims=True)) * [1, 2, 3]
    np.testing.assert_allclose(scope["outputs"]["grad_x"], expected, atol=1e-5)
    assert "Softmax" in {node.op_type for node in onnx.load("out.onnx").graph.node}
    assert doctest.testmod(unfuse) == (0, 3)


def test_a_model_in_memory_keeps_its_names() -> None:
    program = unfuse.load(model())
    assert program.inputs == {"x": ("float32", ("batch", 3))}
    assert program.grad(wrt=["w"]).lower(dims={"batch": 8}).outputs == {
        "y": ("float32", (8, 3)),
        "grad_w": ("float32", (3,)),
    }
    trainable, weights = program.split_weights()
    assert list(trainable.inputs) == ["x", "w"]
    assert weights["w"].tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("bool", np.bool_), ("i8", np.int8), ("u64", np.uint64), ("f16", np.float16), ("bf16", ml_dtypes.bfloat16)],
)
def test_dtypes_come_back_as_they_went_in(name: str, dtype: Any) -> None:
    x = np.arange(6).reshape(2, 3).astype(dtype)
    np.testing.assert_array_equal(identity(name).run({"x": x})["y"], x, strict=True)


def test_any_layout_is_read_rightly() -> None:
    x = np.arange(24, dtype=np.float32).reshape(4, 6)
    unaligned = np.frombuffer(b"\0" + x.tobytes(), np.float32, offset=1).reshape(x.shape)
    for view in (x.T, x[::-1, ::2], x[:0], np.broadcast_to(x[0], (3, 6)), x.astype(">f4"), unaligned):
        np.testing.assert_array_equal(identity("f32").run({"x": view})["y"], view)
    assert identity("f64").run({"x": [[1.0, 2.0]]})["y"].tolist() == [[1, 2]]


def test_only_a_strided_input_is_copied() -> None:
    program, x = identity("f32"), np.ones((1000, 1000), np.float32)

    def allocated_by_numpy(array: Any) -> int:
        tracemalloc.start()
        program.run({"x": array})
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak

    assert allocated_by_numpy(x) < x.nbytes / 10 < x.nbytes <= allocated_by_numpy(x.T)


def test_each_output_is_its_own() -> None:
    program = unfuse.parse("fn main(x: f32[2]) { a = neg(x) b = neg(x) return x, a, b }")
    x = np.ones(2, np.float32)
    first = program.run({"x": x})
    first["x"][:], first["a"][:] = 5, 7
    second = program.run({"x": x * 2})
    del program
    assert [array[0] for array in (x, first["a"], first["b"], second["a"])] == [1, 7, -1, -2]


def test_other_threads_run_during_a_call() -> None:
    program = unfuse.parse("fn main(x: f32[n, n]) { y = dot(x, x, contract=[[1], [0]]) return y }")
    inputs, state = {"x": np.ones((400, 400), np.float32)}, {"inside": False, "seen": False}

    def watch() -> None:
        while not state["seen"] and not stop.is_set():
            state["seen"] = state["inside"]
            time.sleep(0)

    # With so long an interval, the watcher gets its turn only where the GIL is given up.
    stop, interval, watcher = threading.Event(), sys.getswitchinterval(), threading.Thread(target=watch)
    sys.setswitchinterval(1000)
    watcher.start()
    state["inside"] = True
    for _ in range(1000):
        if not state["seen"]:
            program.run(inputs, threads=1)
    state["inside"] = False
    stop.set()
    sys.setswitchinterval(interval)
    watcher.join()
    assert state["seen"]


def test_a_seed_repeats_a_draw() -> None:
    program = unfuse.parse("fn main() { y = normal(shape=[4]) return y }")
    fresh, other, seeded, again = (program.run({}, seed=seed)["y"].tolist() for seed in (None, None, 3, 3))
    assert fresh != other
    assert seeded == again


def test_errors_have_the_text_of_the_command(tmp_path: Path) -> None:
    onnx.save(model(), tmp_path / "model.onnx")
    with pytest.raises(unfuse.Error) as raised:
        unfuse.load(tmp_path / "model.onnx").grad(wrt=["xx"])
    command: list[str | Path] = [
        Path(sys.executable).with_name("lower"),
        tmp_path / "model.onnx",
        "--grad",
        "--wrt",
        "xx",
    ]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr) == (1, f"error: {raised.value}\n")


def test_bad_inputs_are_named() -> None:
    with pytest.raises(unfuse.Error, match=r'input "x" must be f32\[m, n\], but it is f64\[2, 2\]'):
        identity("f32").run({"x": np.ones((2, 2))})
    with pytest.raises(unfuse.Error, match='the input "x", .*, is not given'):
        identity("f32").run({})
    with pytest.raises(TypeError, match='input "x" has the dtype complex64'):
        identity("f32").run({"x": np.ones((2, 2), np.complex64)})


def test_a_small_program_draws_itself() -> None:
    assert "softmax" in (unfuse.load(model())._repr_svg_() or "")


def test_from_torch_gives_the_gradients_of_torch() -> None:
    torch = pytest.importorskip("torch")
    module = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.LayerNorm(4), torch.nn.GELU()).eval()
    x, g = torch.randn(5, 3), torch.randn(5, 4)
    module(x).backward(g)
    program = unfuse.from_torch(module, (x,), output_names=["y"]).grad()
    outputs = program.run({"input": x, "grad_y": g})
    for name, weight in module.named_parameters():
        np.testing.assert_allclose(outputs[f"grad_{name}"], weight.grad, 1e-4, 1e-5)


def test_an_input_that_gives_an_axis_is_fixed_by_its_value() -> None:
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 18]>
        sums (float[2, 2] x, int64[1] axes) => (float[n] y) { y = ReduceSum<keepdims = 0>(x, axes) }
    """)
    with pytest.raises(unfuse.Error, match="fix the value of axes"):
        unfuse.load(model)
    x = np.arange(4, dtype=np.float32).reshape(2, 2)
    assert unfuse.load(model, values={"axes": [1]}).run({"x": x})["y"].tolist() == [1, 5]

    scaling = unfuse.parse("fn main(x: f32[2, 2], factor: f32[2, 2]) { y = mul(x, factor) return y }")
    for fixed in (scaling.specialize(values={"factor": x}), scaling.lower(values={"factor": [0, 1, 2, 3]})):
        assert fixed.run({"x": x})["y"].tolist() == [[0, 1], [4, 9]]
