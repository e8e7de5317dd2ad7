"""The open graph, the example back end, and the cases that must catch its bugs."""

import json
import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime as ort
import pytest

import unfuse
from unfuse import cases

ROOT = Path(__file__).parents[2]
BACKEND = ROOT / "examples/numpy_backend.py"
with np.errstate():
    KERNELS = runpy.run_path(str(BACKEND))["KERNELS"]
CLASSIFIER = ROOT / "examples/classifier.uf"


@pytest.fixture(autouse=True)
def quiet_numpy():
    with np.errstate(all="ignore"):
        yield


def lower(*args):
    return subprocess.run(
        [sys.executable, "-m", "unfuse", *map(str, args)], capture_output=True, text=True, check=False
    )


@pytest.fixture(scope="module")
def primitive_cases(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cases")
    assert lower("ops", "--cases", folder).returncode == 0
    return cases.find(folder)


def test_the_example_is_short_and_has_every_primitive(primitive_cases):
    assert len(BACKEND.read_text().splitlines()) < 200
    assert {case.name.split("-")[0] for case in primitive_cases} == KERNELS.keys() | {"const"}


def test_the_example_passes_every_case(primitive_cases):
    assert {case.name: fault for case in primitive_cases if (fault := cases.fault(case, KERNELS))} == {}


def test_onnx_runtime_passes_every_case_that_it_has_kernels_for(primitive_cases):
    options = ort.SessionOptions()
    options.log_severity_level = 3
    for case in primitive_cases:
        if "bf16" in case.name or re.fullmatch("(atan2|conv|erf)-.*f64", case.name):
            continue
        inputs, outputs = (unfuse.load_tensors(case / f"{name}.safetensors") for name in ("inputs", "outputs"))
        (found,) = ort.InferenceSession(case / "model.onnx", options).run(None, inputs)
        right = outputs["y"]
        assert (found.dtype, found.shape) == (right.dtype, right.shape), case.name
        if right.dtype.kind == "f":
            tolerance = json.loads((case / "case.json").read_text())
            np.testing.assert_allclose(found.astype(float), right.astype(float), **tolerance, err_msg=case.name)
        else:
            np.testing.assert_array_equal(found, right, err_msg=case.name)


def test_the_example_runs_a_whole_model_with_its_gradients():
    command = [sys.executable, "-m", "unfuse.cases", ROOT / "tests/data/paddle/style", BACKEND]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout == "1 passed, 0 failed\n"


def test_the_manual_runs(monkeypatch):
    monkeypatch.chdir(ROOT)
    scope = {}
    for example in re.findall(r"```python\n(.*?)```", (ROOT / "docs/backend.md").read_text(), re.DOTALL):
        exec(example, scope)  # noqa: S102 - the manual's own examples
    assert '"y" (log_softmax)' in scope["message"] and "= log(" in scope["message"]


def in_dtype(dtype, op):
    def kernel(*operands, **attributes):
        return np.asarray(KERNELS[op](*(x.astype(dtype) for x in operands), **attributes)).astype(operands[0].dtype)

    return kernel


def dot_of_eight_terms(a, b, contract, **attributes):
    for left, right in zip(*contract, strict=True):
        a, b = a.take(range(min(8, a.shape[left])), left), b.take(range(min(8, b.shape[right])), right)
    return KERNELS["dot"](a, b, contract=contract, **attributes)


def sum_in_its_own_dtype(x, op, axes):
    if op != "sum" or x.size == 0:
        return KERNELS["reduce"](x, op=op, axes=axes)
    rows = np.moveaxis(x, axes, range(len(axes))).reshape(-1, *np.delete(x.shape, axes))
    return np.cumsum(rows, 0, x.dtype)[-1]


def conv_of_images(a, b, **attributes):
    assert a.ndim == 4
    return KERNELS["conv"](a, b, **attributes)


def conv_of_the_first_image(a, b, role, **attributes):
    return KERNELS["conv"](np.broadcast_to(a[:1], a.shape), b, role=role, **attributes)


def scatter_without_repeats(x, indices, updates, axis, batch, op):
    if op != "sum":
        return KERNELS["scatter"](x, indices, updates, axis=axis, batch=batch, op=op)
    return x + KERNELS["scatter"](np.zeros_like(x), indices, updates, axis=axis, batch=batch, op=None)


def with_attributes(op, change):
    return lambda *operands, **attributes: KERNELS[op](*operands, **attributes | change(*operands, **attributes))


# Each is caught by a case in f32, unless it says in which dtype it is a bug.
BUGS = {
    "expm1 as exp - 1": ("expm1", lambda x: KERNELS["exp"](x) - x.dtype.type(1)),
    "log1p as log(1 + x)": ("log1p", lambda x: KERNELS["log"](x + x.dtype.type(1))),
    "tanh from exp, which overflows": ("tanh", lambda x: (np.exp(-2 * x) - 1) / (-np.exp(-2 * x) - 1)),
    "round takes halves up": ("round", lambda x: np.floor(x + x.dtype.type(0.5))),
    "max drops NaN": ("max", np.fmax),
    "rem takes the divisor's sign": ("rem", np.mod),
    "div of integers goes through f64": ("div", in_dtype(np.float64, "div"), "i64"),
    "cast does not saturate": ("cast", lambda x, to: x.astype(to)),
    "dim is always a vector": ("dim", lambda values, shape: np.array(values), "i64"),
    "broadcast aligns the last axes": ("broadcast", lambda x, shape, axes: np.broadcast_to(x, shape)),
    "concat joins along axis 1": ("concat", with_attributes("concat", lambda *_, axis: {"axis": 1})),
    "gather has one batch axis at most": (
        "gather",
        with_attributes("gather", lambda *_, axis, batch: {"batch": min(batch, 1)}),
    ),
    "scatter adds a repeated index once": ("scatter", scatter_without_repeats),
    "a sum of halves accumulates in halves": ("reduce", sum_in_its_own_dtype, "f16"),
    "argmax takes the last of a tie": ("argmax", lambda x, axis: x.shape[axis] - 1 - np.flip(x, axis).argmax(axis)),
    "scan runs along axis 1": ("scan", with_attributes("scan", lambda *_, op, axis: {"axis": 1})),
    "dot rounds its operands to f16": ("dot", in_dtype(np.float16, "dot")),
    "dot stops at 8 terms": ("dot", dot_of_eight_terms),
    "conv is 2-D only": ("conv", conv_of_images),
    "conv reads the first image of a batch": ("conv", conv_of_the_first_image),
}


@pytest.mark.parametrize("bug", BUGS)
def test_the_cases_catch_a_planted_bug(primitive_cases, bug):
    op, kernel, dtype = (*BUGS[bug], "f32")[:3]
    own = [case for case in primitive_cases if case.name.startswith(f"{op}-") and case.name.endswith(f"-{dtype}")]
    faults = [cases.fault(case, KERNELS | {op: kernel}) for case in own]
    assert any(faults)
    # A kernel that is simply broken would prove nothing about the cases.
    assert len(own) <= 2 or not all(faults), faults


def test_a_models_own_cases_pass_and_catch(tmp_path):
    written = lower("ops", "--cases", tmp_path, "--from", CLASSIFIER, "--grad", "--dim", "batch=9")
    own = cases.find(tmp_path)
    assert written.stdout == f"wrote {len(own)} cases to {tmp_path}\n"
    assert not any(cases.fault(case, KERNELS) for case in own)
    caught = {case.name.split("-")[0] for case in own if cases.fault(case, KERNELS | {"dot": dot_of_eight_terms})}
    assert caught == {"dot"}


def test_the_wrong_kernel_is_named_and_written_as_a_case(tmp_path):
    program = unfuse.load(CLASSIFIER).grad().lower()
    random = np.random.default_rng(0)
    inputs = {"x": random.standard_normal((9, 2), np.float32), "grad_y": random.standard_normal((9, 3), np.float32)}
    assert program.check_against(inputs, program.with_all_values().interpret(inputs, KERNELS)) > 20

    values = program.with_all_values().interpret(inputs, KERNELS | {"dot": dot_of_eight_terms})
    unfuse.save_tensors(values, tmp_path / "mine.safetensors")
    done = lower("check", CLASSIFIER, "--grad", "--against", tmp_path / "mine.safetensors", "--case", tmp_path / "case")
    assert done.returncode == 1 and "the gradient of node" in done.stderr and "= dot(" in done.stderr
    assert cases.fault(tmp_path / "case", KERNELS | {"dot": dot_of_eight_terms})
    assert not cases.fault(tmp_path / "case", KERNELS)


def test_nodes_show_the_whole_graph():
    program = unfuse.parse("""fn main(x: f32[n, 4]) {
        w: f32[4] = weight(values=[1, 2, 3, 4])
        a, mean = layer_norm(x, _, w)
        y = slice(a, starts=[1, 0], shape=[n / 2, 4])
        return y, mean }""")
    x, w, norm, mean, *_, y = program.nodes
    assert (x.op, x.name, x.dtype, x.source, x.data) == ("input", "x", "float32", None, None)
    assert w.data.tolist() == [1, 2, 3, 4] and not w.data.flags.writeable
    assert (norm.operands, norm.attributes) == ((x, None, w), {"axis": -1, "epsilon": 1e-5})
    assert (norm.source, norm.is_composite, norm.backward) == (("a", "layer_norm"), True, False)
    assert (mean.op, mean.operands, mean.attributes) == ("result", (norm,), {"position": 1})
    assert program.output_nodes == {"y": y, "mean": mean} and program.guards

    half = y.shape[0]
    assert y.attributes == {"starts": (1, 0), "shape": (half, 4), "steps": (1, 1)}
    assert (str(half), half.evaluate({"n": 7})) == ("n / 2", 3)
    assert half.terms == ((1, (("div", x.shape[0], 2),)),) and x.shape[0].terms == ((1, (("size", "n"),)),)
    with pytest.raises(KeyError, match="n"):
        half.evaluate({})


def test_one_function_gets_each_node_with_numbers_for_sizes():
    program = unfuse.parse("fn main(x: f32[n]) { y = reshape(x, shape=[2, n / 2]) return y }")
    outputs = program.interpret({"x": np.zeros(6, np.float32)}, lambda node, *xs: (node.op, node.shape, *xs))
    assert outputs == {"y": ("reshape", (2, 3), ("const", (6,)))}


def test_a_kernel_that_is_missing_wrong_or_raises_is_named():
    program = unfuse.parse("fn main(x: f32[n]) { a = exp(x) y = softmax(a) return y }")
    inputs = {"x": np.zeros(2, np.float32)}
    with pytest.raises(unfuse.Error, match="no kernel for exp, softmax"):
        program.interpret(inputs, {})
    assert program.interpret(inputs, {"exp": np.exp}, fallback=True)["y"].tolist() == [0.5, 0.5]
    with pytest.raises(unfuse.Error, match=r'node "a" \(exp\): the kernel of exp gives float64\[2\]'):
        program.interpret(inputs, {"exp": lambda x: np.zeros(2)}, fallback=True)
    with pytest.raises(ZeroDivisionError):
        program.interpret(inputs, {"exp": lambda x: 1 // 0}, fallback=True)
