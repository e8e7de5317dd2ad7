"""Every primitive, at every dtype and at its edge values, gives our numbers on ONNX Runtime and on XLA."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import ml_dtypes
import numpy as np
import onnx
import onnxruntime as ort
import pytest
from numpy.typing import NDArray

import unfuse
import unfuse.jax

Arrays = dict[str, NDArray[Any]]
Runtime = Callable[[unfuse.Program, Arrays], Arrays]

FLOATS: dict[str, Any] = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "f32": np.float32, "f64": np.float64}
INTEGERS: dict[str, Any] = {f"{kind}{8 * size}": np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)}
DTYPES = FLOATS | INTEGERS | {"bool": np.bool_}
TOLERANCES = {"f16": 2e-3, "bf16": 2e-2, "f32": 1e-5, "f64": 1e-12}

ANY = [
    *(f"compare(a, b, op={op})" for op in ("eq", "ne", "lt", "le")),
    *(f"cast(a, to={to})" for to in DTYPES if to != "bf16"),
    *(f"reduce({x}, op={op}, axes=[{axis}])" for op in ("max", "min") for axis in (0, 1) for x in ("a", "empty")),
    "select(mask, a, b)",
    "transpose(a, axes=[1, 0])",
    "reverse(a, axes=[0, 1])",
    "reshape(a, shape=[n * n])",
    "broadcast(a, shape=[n, 2, n], axes=[0, 2])",
    "slice(a, starts=[1, 0], shape=[2, (n + 1) / 2], steps=[3, 2])",
    "pad(a, one, low=[1, n], high=[0, 2])",
    "concat(a, empty, b, axis=1)",
    "gather(a, at, axis=1)",
    "gather(a, at, axis=1, batch=1)",
    "scatter(a, at, b, axis=1, batch=1)",
]
NUMBERS = [
    *(f"{op}(a)" for op in ("neg", "abs", "sign")),
    *(f"{op}(a, b)" for op in ("add", "sub", "mul", "div", "rem", "pow", "max", "min")),
    *(f"{op}(a, axis={axis})" for op in ("argmax", "argsort") for axis in (0, 1)),
    *(f"reduce({x}, op={op}, axes=[1])" for op in ("sum", "prod") for x in ("tame", "empty")),
    *(f"scan(tame, op={op}, axis=1)" for op in ("sum", "max")),
    *(f"scatter(tame, at, tame, axis=1, batch=1, op={op})" for op in ("sum", "prod")),
    *(f"scatter(a, at, b, axis=1, batch=1, op={op})" for op in ("max", "min")),
    "scan(a, op=max, axis=1)",
    "dot(tame, tame, contract=[[0], [1]])",
    "dot(tame, tame, batch=[[1], [0]], contract=[[0], [1]])",
    "dot(empty, empty, contract=[[1], [1]])",
]
REALS = [
    *(f"{op}(a)" for op in ("floor", "round", "exp", "expm1", "log", "log1p", "sqrt", "rsqrt", "tanh")),
    *(f"{op}(tame)" for op in ("sin", "cos")),
    *(f"mean({x}, axes=[1])" for x in ("tame", "empty")),
    *(f"scan({x}, op=logsumexp, axis=1)" for x in ("a", "tame")),
    "scan(tame, tame, op=linear, axis=0)",
]
# ONNX Runtime has no f64 kernel for these.
SINGLE = ["erf(a)", "atan2(a, b)"]
BITS = ["not(a)", *(f"bitwise(a, b, op={op})" for op in ("and", "or", "xor"))]
SHIFTS = [f"bitwise(a, b, op={op})" for op in ("shl", "shr")]


def edge_values(name: str) -> NDArray[Any]:
    if name in FLOATS:
        values = [-np.inf, 0.5, -0.0, 0.0, 1, -1, 1.5, -2.5, 3, 1e-4, -7, 300, 6e4, np.inf, np.nan, 2]
        return np.array(values).astype(FLOATS[name])
    if name == "bool":
        return np.arange(7) % 3 == 0
    limits = np.iinfo(INTEGERS[name])
    values = [1, limits.max, 0, limits.min, -1, 2, -2, 3, -7, 8, 31, 64, limits.max // 2 + 2, limits.max - 1]
    return np.array([value for value in values if value >= limits.min], INTEGERS[name])


def on_onnx_runtime(folder: Path) -> Runtime:
    def run(program: unfuse.Program, inputs: Arrays) -> Arrays:
        program.lower().save(folder / "model.onnx")
        onnx.checker.check_model(folder / "model.onnx", full_check=True)
        options = ort.SessionOptions()
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.log_severity_level = 3
        results = ort.InferenceSession(folder / "model.onnx", options).run(None, inputs)
        return dict(zip(program.outputs, results, strict=True))

    return run


def on_xla(program: unfuse.Program, inputs: Arrays) -> Arrays:
    with jax.enable_x64():
        return {name: np.asarray(value) for name, value in unfuse.jax.function(program)(inputs, seed=0).items()}


@pytest.fixture(params=["onnx", "xla"])
def runtime(request: pytest.FixtureRequest, tmp_path: Path) -> Runtime:
    return on_xla if request.param == "xla" else on_onnx_runtime(tmp_path)


def compare(runtime: Runtime, head: str, calls: list[str], inputs: Arrays, tolerance: float, tail: str = "") -> None:
    """Run `head` and then each call, and name every call whose result is not the executor's."""
    body = "\n".join(f"y{i} = {call}" + tail.format(i=i) for i, call in enumerate(calls))
    results = ", ".join(("z" if tail else "y") + str(i) for i in range(len(calls)))
    program = unfuse.parse(f"{head}\n{body}\nreturn {results} }}")
    found, wrong = runtime(program, inputs), []
    for call, (name, expected) in zip(calls, program.run(inputs).items(), strict=True):
        assert (found[name].dtype, found[name].shape) == (expected.dtype, expected.shape), call
        same = found[name] == expected
        if expected.dtype.kind == "f":
            same = np.isclose(found[name], expected, tolerance, tolerance / 100, equal_nan=True)
        if not np.all(same):
            wrong.append(f"{call} at {np.argwhere(~same)[0]}: {found[name][~same][0]}, not {expected[~same][0]}")
    assert not wrong, "\n".join(wrong)


@pytest.mark.parametrize("name", DTYPES)
def test_primitives_at_edge_values(runtime: Runtime, name: str) -> None:
    values, random = edge_values(name), np.random.default_rng(0)
    b, a = (np.array(grid) for grid in np.meshgrid(values, values))
    inputs = {"a": np.where(np.eye(len(a), k=3), b, a).T.copy(), "b": a, "one": values[1:2].reshape(())}
    inputs |= {"tame": random.integers(-1, 3, a.shape).astype(a.dtype), "empty": a[:, :0]}
    types = {"a": "[n, n]", "b": "[n, n]", "one": "[]", "tame": "[n, n]", "empty": "[n, z]"}
    calls = ANY + NUMBERS * (name != "bool") + (REALS if name in FLOATS else BITS) + SHIFTS * (name in INTEGERS)
    calls += SINGLE * (name in FLOATS and (name != "f64" or runtime is on_xla))

    # ONNX Runtime's Python interface has no bf16, so that type goes in and out as f32.
    outer = "f32" if name == "bf16" else name
    feeds = {f"{key}_": value.astype(DTYPES[outer]) for key, value in inputs.items()}
    feeds |= {"mask": random.random(a.shape) < 0.5, "at": random.integers(len(a), size=a.shape)}
    parameters = ", ".join(f"{key}_: {outer}{shape}" for key, shape in types.items())
    head = f"fn main({parameters}, mask: bool[n, n], at: i64[n, n]) {{"
    head += "".join(f"\n{key} = cast({key}_, to={name})" for key in types)
    compare(runtime, head, calls, feeds, TOLERANCES.get(name, 0), " z{i} = cast(y{i}, to=f32)" * (name == "bf16"))


def test_primitives_of_a_later_opset(runtime: Runtime) -> None:
    calls = ["bitcast(x, to=u32)", "bitcast(k, to=f32)", "scan(x, op=prod, axis=0)", "scan(k, op=prod, axis=0)"]
    inputs: Arrays = {"x": np.array([1.5, -2, 0.25], np.float32), "k": np.array([2**30, 2**29 + 1, 3**19], np.int32)}
    compare(runtime, "fn main(x: f32[n], k: i32[n]) {", calls, inputs, 0)


@pytest.mark.parametrize("length", [9, 10, 11])
def test_convolutions_and_their_gradients(runtime: Runtime, length: int) -> None:
    program = unfuse.parse("""fn main(x: f32[n, 4, h, 7], w: f32[6, 2, 3, 2]) {
        y = convolution(x, w, strides=[3, 1], dilations=[1, 2], pads=[2, 0, 0, 1], groups=2)
        same = convolution(x, w, strides=[2, 2], padding=same_upper, groups=2)
        back = conv_transpose(y, w, strides=[2, 3], pads=[1, 0, 0, 1], extra=[1, 2], groups=2)
        return y, same, back
    }""").grad()
    fixed, random = program.specialize({"n": 2, "h": length}), np.random.default_rng(0)
    inputs = {name: random.standard_normal(np.array(shape), np.float32) for name, (_, shape) in fixed.inputs.items()}
    for variant in (program, fixed):
        found = runtime(variant, inputs)
        for name, expected in variant.run(inputs).items():
            np.testing.assert_allclose(found[name], expected, 1e-4, 1e-3, err_msg=name)


def test_long_rows_keep_their_nan_and_their_digits(runtime: Runtime) -> None:
    x = np.full((200_000, 2), 0.1, np.float32)
    x[150_001, 1] = np.nan
    calls = [
        *(f"reduce(x, op={op}, axes=[0])" for op in ("sum", "max", "min")),
        "argmax(x, axis=0)",
        "mean(x, axes=[0])",
    ]
    compare(runtime, "fn main(x: f32[n, 2]) {", calls, {"x": x}, 1e-5)


def test_a_seeded_draw_has_our_numbers(runtime: Runtime) -> None:
    calls = [f"random(dtype={dtype}, shape=[n, 3], stream=2, seed=7)" for dtype in ("f32", "f64")]
    compare(runtime, "fn main(x: f32[n]) {", calls, {"x": np.zeros(5, np.float32)}, 0)


def test_an_unseeded_onnx_draw_is_fresh_in_each_run(tmp_path: Path) -> None:
    unfuse.parse("fn main() { y = normal(shape=[20000], mean=3, std=2) return y }").lower().save(tmp_path / "m.onnx")
    session = ort.InferenceSession(tmp_path / "m.onnx")
    first, second = (session.run(None, {})[0] for _ in range(2))
    assert not np.array_equal(first, second)
    np.testing.assert_allclose([first.mean(), first.std()], [3, 2], atol=0.1)
