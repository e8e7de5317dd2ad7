"""Exports give our numbers on ONNX Runtime and on XLA, at every dtype and edge value, and refuse what we refuse."""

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
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument, RuntimeException

import unfuse
import unfuse.jax

Arrays = dict[str, NDArray[Any]]
Shapes = list[tuple[int, ...]]
Runtime = Callable[[unfuse.Program, Arrays], Arrays]

FLOATS: dict[str, Any] = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "f32": np.float32, "f64": np.float64}
INTEGERS: dict[str, Any] = {f"{kind}{8 * size}": np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)}
DTYPES = FLOATS | INTEGERS | {"bool": np.bool_}
TOLERANCES = {"f16": 2e-3, "bf16": 2e-2, "f32": 1e-5, "f64": 1e-12}
RUN_FAILURES = (Fail, InvalidArgument, RuntimeException)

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


def tenths(*shape: int) -> NDArray[np.float32]:
    return np.full(shape, 0.1, np.float32)


def session_of(program: unfuse.Program, folder: Path, optimise: bool = True) -> ort.InferenceSession:
    program.save(folder / "model.onnx")
    onnx.checker.check_model(folder / "model.onnx", full_check=True)
    options = ort.SessionOptions()
    if not optimise:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    return ort.InferenceSession(folder / "model.onnx", options)


def on_onnx_runtime(folder: Path) -> Runtime:
    def run(program: unfuse.Program, inputs: Arrays) -> Arrays:
        results = session_of(program.lower(), folder, optimise=False).run(None, inputs)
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


@pytest.mark.parametrize("call", ["mean(x, axes=[1])", "reduce(x, op=sum, axes=[0, 1])", "scan(x, op=sum, axis=1)"])
def test_sums_over_a_long_last_axis(runtime: Runtime, call: str) -> None:
    count = 2**22 if call.startswith("scan") else 2**25
    found = runtime(unfuse.parse(f"fn main(x: f32[1, n]) {{ y = {call} return y }}"), {"x": tenths(1, count)})["y"]
    np.testing.assert_allclose(found.ravel()[-1], 0.1 if call.startswith("mean") else 0.1 * count, 1e-5)


def test_sums_over_a_long_leading_axis(runtime: Runtime) -> None:
    found = runtime(unfuse.parse("fn main(x: f32[n, 2]) { y = mean(x, axes=[0]) return y }"), {"x": tenths(2**25, 2)})
    np.testing.assert_allclose(found["y"], 0.1, 1e-5)


def test_the_gradient_of_many_equal_indices(runtime: Runtime) -> None:
    program = unfuse.parse("fn main(x: f32[2], i: i64[n]) { y = gather(x, i, axis=0) return y }").grad()
    found = runtime(program, {"x": tenths(2), "i": np.ones(2**22, np.int64), "grad_y": tenths(2**22)})
    np.testing.assert_allclose(found["grad_x"], [0, 0.1 * 2**22], 1e-5)


def test_a_long_dot(runtime: Runtime) -> None:
    count = 2**22 + 5
    rows = np.array([1, 2], np.float32)
    columns = np.array([3, 4, 5], np.float32)
    text = f"fn main(a: f32[{count}, 2], b: f32[3, {count}]) {{ y = dot(a, b, contract=[[0], [1]]) return y }}"
    found = runtime(unfuse.parse(text), {"a": tenths(count, 2) * rows, "b": tenths(3, count) * columns[:, None]})
    np.testing.assert_allclose(found["y"], 0.01 * count * np.outer(rows, columns), 2e-4)


@pytest.mark.parametrize("count", [0, 5, 2**24])
def test_a_dot_over_a_dynamic_count(runtime: Runtime, count: int) -> None:
    program = unfuse.parse("fn main(a: f32[2, n], b: f32[n, 2]) { y = dot(a, b, contract=[[0, 1], [1, 0]]) return y }")
    found = runtime(program, {"a": tenths(2, count), "b": tenths(count, 2)})
    np.testing.assert_allclose(found["y"], 0.02 * count, 2e-4)


@pytest.mark.parametrize(("rows", "columns"), [(1, 2), (2, 1), (2, 2), (2, 3), (3, 2)])
def test_a_dot_of_few_rows_over_a_dynamic_count(runtime: Runtime, rows: int, columns: int) -> None:
    text = f"fn main(a: f32[{rows}, n], b: f32[n, {columns}]) {{ y = dot(a, b, contract=[[1], [0]]) return y }}"
    found = runtime(unfuse.parse(text), {"a": tenths(rows, 2**22), "b": tenths(2**22, columns)})
    np.testing.assert_allclose(found["y"], 0.01 * 2**22, 2e-4)


@pytest.mark.parametrize(("groups", "filters", "taps"), [(1, 1, 1), (1, 2, 1), (2, 2, 2), (1, 4, 3)])
def test_a_filters_gradient_over_many_pixels(runtime: Runtime, groups: int, filters: int, taps: int) -> None:
    text = f"fn main(x: f32[n, 2, l], w: f32[{filters}, {2 // groups}, {taps}]) {{"
    program = unfuse.parse(f"{text} y = convolution(x, w, groups={groups}) return y }}").grad(wrt=["w"])
    inputs = {"x": tenths(64, 2, 2**16 + taps - 1), "w": tenths(filters, 2 // groups, taps)}
    found = runtime(program, inputs | {"grad_y": tenths(64, filters, 2**16)})
    np.testing.assert_allclose(found["grad_w"], 0.01 * 2**22, 2e-4)


@pytest.mark.parametrize("shape", [(33, 1, 256, 256), (1, 1, 2048, 1024)])
def test_the_gradient_of_a_square_filter(runtime: Runtime, shape: tuple[int, int, int, int]) -> None:
    images, _, height, width = shape
    inputs = {"x": tenths(images, 1, height + 2, width + 2), "w": tenths(1, 1, 3, 3), "grad_y": tenths(*shape)}
    text = f"fn main(x: f32{list(inputs['x'].shape)}, w: f32[1, 1, 3, 3]) {{ y = convolution(x, w) return y }}"
    found = runtime(unfuse.parse(text).grad(wrt=["w"]), inputs)
    np.testing.assert_allclose(found["grad_w"], 0.01 * np.prod(shape), 2e-4)


def test_a_bool_constant(runtime: Runtime) -> None:
    values = "[true, false, false, true, true, false, false, false, true]"
    head = f"fn main(x: bool[3, 3]) {{ c: bool[3, 3] = const(values={values})"
    compare(runtime, head, ["bitwise(x, c, op=xor)"], {"x": np.eye(3, dtype=bool)}, 0)


# A signature, statements that end in y, and the shapes of inputs that fit and that do not.
SIZE_FAULTS = [
    ("a: f32[n]", "y, i = top_k(a, k=4)", [(4,)], [(3,)]),
    ("a: f32[n]", "require n == 4 y = slice(a, starts=[0], shape=[2])", [(4,)], [(5,)]),
    ("a: f32[n], b: f32[n]", "y = add(a, b)", [(3,), (3,)], [(3,), (1,)]),
    ("a: f32[n, n]", "y = neg(a)", [(0, 0)], [(0, 1)]),
    ("a: f32[n], b: f32[2 * n]", "y = neg(b)", [(2,), (4,)], [(2,), (3,)]),
    ("a: f32[n], b: f32[m]", "c = broadcast(a, shape=[m], axes=[0]) y = add(c, b)", [(1,), (3,)], [(3,), (1,)]),
    ("a: f32[n]", "require 2 <= n y = iota(len=3)", [(2,)], [(1,)]),
    ("a: f32[2, 3], b: f32[n]", "require 2 <= n y = reshape(a, shape=[6])", [(2, 3), (2,)], [(2, 3), (1,)]),
    ("a: f32[n]", " ".join(f"require n % {k} == 0" for k in range(2, 11)) + " y = neg(a)", [(2520,)], [(840,)]),
]


@pytest.mark.parametrize("optimise", [False, True])
@pytest.mark.parametrize(("signature", "body", "fitting", "refused"), SIZE_FAULTS)
def test_onnx_refuses_the_sizes_that_we_refuse(
    tmp_path: Path, optimise: bool, signature: str, body: str, fitting: Shapes, refused: Shapes
) -> None:
    program = unfuse.parse(f"fn main({signature}) {{ {body} return y }}").lower()
    session = session_of(program, tmp_path, optimise)
    good, bad = (
        {name: tenths(*shape) for name, shape in zip(program.inputs, shapes, strict=True)}
        for shapes in (fitting, refused)
    )
    np.testing.assert_array_equal(session.run(None, good)[0], program.run(good)["y"])
    with pytest.raises(unfuse.Error):
        program.run(bad)
    with pytest.raises(RUN_FAILURES):
        session.run(None, bad)


# ONNX's ops on x[3, 3], i[1, 2] and u[1, 2].
INDEXING = [
    "y = Gather<axis=1>(x, i)",
    "y = GatherElements<axis=0>(x, i)",
    "y = GatherElements<axis=1>(x, i)",
    "y = GatherND(x, i)",
    "y = ScatterElements<axis=0>(x, i, u)",
    'y = ScatterElements<axis=1, reduction="add">(x, i, u)',
    "v = ReduceSum<keepdims=0>(u) a = Constant<value_ints=[1]>() w = Reshape(v, a) y = ScatterND(x, i, w)",
]


@pytest.mark.parametrize("body", INDEXING)
def test_an_index_out_of_range_gives_no_number(tmp_path: Path, body: str) -> None:
    head = '<ir_version: 10, opset_import: ["": 21]> g (float[n, m] x, int64[1, 2] i, float[1, 2] u) => (y)'
    onnx.save(onnx.parser.parse_model(f"{head} {{ {body} }}"), tmp_path / "source.onnx")
    program = unfuse.load(tmp_path / "source.onnx").lower()
    session = session_of(program, tmp_path)
    x = np.arange(9, dtype=np.float32).reshape(3, 3)
    for indices in ([2, -3], [-1, 0], [-4, 0], [0, -5], [3, 0], [0, 3], [0, np.iinfo(np.int64).min]):
        inputs: Arrays = {"x": x, "i": np.array([indices], np.int64), "u": tenths(1, 2)}
        if all(-3 <= index < 3 for index in indices):
            for found in (session.run(None, inputs)[0], on_xla(program, inputs)["y"]):
                np.testing.assert_allclose(found, program.run(inputs)["y"], 1e-6)
            continue
        with pytest.raises(RUN_FAILURES):
            session.run(None, inputs)
        assert np.isnan(on_xla(program, inputs)["y"]).all()


@pytest.mark.parametrize("width", ["m", "0"])
@pytest.mark.parametrize(
    "call", ["gather(x, i, axis=1)", "gather(x, i, axis=1, batch=1)", "scatter(x, i, x, axis=1, batch=1, op=sum)"]
)
def test_onnx_checks_indices_that_pick_no_elements(tmp_path: Path, width: str, call: str) -> None:
    program = unfuse.parse(f"fn main(x: f32[1, 2, {width}], i: i64[1, 2]) {{ e = {call} y = exp(e) return y }}")
    session = session_of(program.lower(), tmp_path)
    inputs: Arrays = {"x": tenths(1, 2, 0), "i": np.array([[1, 0]], np.int64)}
    assert session.run(None, inputs)[0].shape == program.run(inputs)["y"].shape
    for index in (-1, 2):
        inputs["i"][0, 1] = index
        with pytest.raises(unfuse.Error):
            program.run(inputs)
        with pytest.raises(RUN_FAILURES):
            session.run(None, inputs)


def test_an_offset_out_of_range_gives_no_number(tmp_path: Path) -> None:
    program = unfuse.parse("""fn main(x: f32[4], k: i64[1]) {
        y = slice(x, starts=[k[0]], shape=[2])
        best = argmax(y, axis=0)
        return y, best
    }""")
    session = session_of(program, tmp_path)
    x = np.arange(1, 5, dtype=np.float32)
    inputs: Arrays = {"x": x, "k": np.array([2], np.int64)}
    for found in (session.run(None, inputs)[0], on_xla(program, inputs)["y"]):
        np.testing.assert_array_equal(found, [3, 4])
    for offset in (-3, 3):
        inputs["k"] = np.array([offset], np.int64)
        with pytest.raises(RUN_FAILURES, match=r"require .*k\[0\]"):
            session.run(None, inputs)
        poisoned = on_xla(program, inputs)
        assert np.isnan(poisoned["y"]).all()
        assert poisoned["best"] == np.iinfo(np.int64).min


def test_onnx_names_are_unique_and_every_value_has_its_type(tmp_path: Path) -> None:
    text = 'fn main("y/Exp_2": f32[n], const_3: f32[n]) { y = softmax("y/Exp_2") z = gelu(const_3) return y, z }'
    session_of(unfuse.parse(text).grad().lower(), tmp_path)
    graph = onnx.load(tmp_path / "model.onnx").graph
    names = [node.name for node in graph.node]
    assert len(set(names)) == len(names)
    assert {name for node in graph.node for name in node.output} == {v.name for v in [*graph.value_info, *graph.output]}


def test_a_seeded_draw_has_our_numbers(runtime: Runtime) -> None:
    calls = [f"random(dtype={dtype}, shape=[n, 3], stream=2, seed=7)" for dtype in ("f32", "f64")]
    compare(runtime, "fn main(x: f32[n]) {", calls, {"x": np.zeros(5, np.float32)}, 0)


@pytest.mark.parametrize("beside", ["neg(x)", "scan(x, op=prod, axis=0)", "bitcast(x, to=u32)", "rms_norm(x, x)"])
def test_an_unseeded_onnx_draw_is_fresh_in_each_run(tmp_path: Path, beside: str) -> None:
    text = f"fn main(x: f32[2]) {{ y = normal(shape=[20000], mean=3, std=2) z = {beside} return y, z }}"
    program = unfuse.parse(text).lower(keep=["rms_norm"])
    inputs: Arrays = {"x": np.array([2, 3], np.float32)}
    session = session_of(program, tmp_path)
    (first, z), (second, _) = (session.run(None, inputs) for _ in range(2))
    assert not np.array_equal(first, second)
    np.testing.assert_allclose([first.mean(), first.std()], [3, 2], atol=0.1)
    np.testing.assert_allclose(z, program.run(inputs)["z"], 1e-6)
