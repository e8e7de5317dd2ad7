"""Branches, loops and computed sizes, as a back end meets them."""

import runpy
from pathlib import Path

import numpy as np
import pytest

import unfuse
from unfuse import cases

with np.errstate():
    KERNELS = runpy.run_path(str(Path(__file__).parents[2] / "examples/numpy_backend.py"))["KERNELS"]

RECURRENCE = """fn main(xs: f32[t, 2], h0: f32[2], w: f32[2]) {
  h, ys = loop(reverse=true) for (state = h0, x in xs) {
    total = reduce(x, op=sum, axes=[0])
    positive = compare(0.0, total, op=lt)
    next = if(positive) { a = mul(state, w) return a } else { b = silu(x) return b }
    return next, next
  }
  return h, ys
}"""
INPUTS = {
    "xs": np.array([[1, 2], [3, 4], [-1, 0]], np.float32),
    "h0": np.ones(2, np.float32),
    "w": np.array([2, 3], np.float32),
}

PREFIX = "fn main(x: f32[n], a: i64[]) { b = neg(a) _ = size(b, as=k) y = slice(x, starts=[0], shape=[k]) return y }"
DOUBLING = """fn main(x: f32[2]) {
  y = loop(steps=2) for (list: f32[m] = x) { both = concat(list, list, axis=0) return both }
  return y
}"""


def test_regions_show_their_nodes_under_the_names_of_the_text():
    program = unfuse.parse(RECURRENCE)
    loop = program.output_nodes["h"]
    xs, h0, w = program.nodes[:3]
    assert (loop.op, loop.operands, xs.regions) == ("loop", (h0, xs, w), ())
    assert loop.attributes == {"steps": xs.shape[0], "conditional": False, "reverse": True, "carried": 1, "sliced": 1}

    (body,) = loop.regions
    index, state, x, captured = body.inputs
    assert (index.dtype, x.shape, captured.name) == ("int64", (2,), "w")
    assert captured != w and state == body.nodes[state.index]

    choice, stacked = body.outputs
    assert (choice.op, choice.source, stacked) == ("if", ("next", "if"), choice)
    (product,), (silu,) = (branch.outputs for branch in choice.regions)
    assert (silu.op, silu.source, silu.is_composite) == ("silu", ("b", "silu"), True)
    assert f"{product.name}: f32[2] = mul({state.name}, w)" in str(program)


def test_nodes_name_the_sizes_that_they_decide():
    program = unfuse.parse(PREFIX)
    (size,) = (node for node in program.nodes if node.op == "size")
    assert size.sizes == program.output_nodes["y"].shape and size.sizes[0].evaluate({"k": 3}) == 3

    loop = unfuse.parse(DOUBLING).output_nodes["y"]
    (body,) = loop.regions
    assert loop.sizes == loop.shape and body.varying == body.inputs[1].shape


@pytest.mark.parametrize(
    ("text", "inputs"),
    [
        (RECURRENCE, INPUTS),
        (RECURRENCE, INPUTS | {"xs": np.zeros((0, 2), np.float32)}),
        (PREFIX, {"x": np.arange(4, dtype=np.float32), "a": np.array(-3)}),
    ],
)
def test_the_example_runs_them_forward_and_backward(text, inputs):
    program = unfuse.parse(text)
    inputs = inputs | {f"grad_{name}": np.ones_like(y) for name, y in program.run(inputs).items()}
    lowered = program.grad().lower()
    found = lowered.interpret(inputs, KERNELS)
    for name, right in lowered.run(inputs).items():
        np.testing.assert_allclose(found[name], right, rtol=1e-5, strict=True)


def test_missing_kernels_are_found_in_regions():
    with pytest.raises(unfuse.Error, match="no kernel for compare, concat, mul, reduce, reshape, silu, slice\n"):
        unfuse.parse(RECURRENCE).interpret(INPUTS, {})


def test_a_node_in_a_region_comes_with_its_source():
    seen = []

    def kernel(node, *operands):
        seen.append(node)
        return node.data if node.op == "const" else KERNELS[node.op](*operands, **node.attributes)

    unfuse.parse(RECURRENCE).lower().interpret(INPUTS, kernel)
    first, second = (node for node in seen if node.source == ("a", "mul"))
    assert (first.op, first.name, first.index, first.operands) == ("mul", None, None, ()) and first != second
    assert [(node.op, node.name) for node in seen[-2:]] == [("reshape", "h"), ("reshape", "ys")]


class Handle:
    """A value on a device."""

    def __init__(self, array):
        self.array = np.asarray(array)


class ReadableHandle(Handle):
    def __array__(self, dtype=None, copy=None):
        return self.array


def on_device(handle):
    def kernel(op):
        return lambda *operands, **attributes: handle(KERNELS[op](*(x.array for x in operands), **attributes))

    return {op: kernel(op) for op in KERNELS} | {"const": handle}


def test_a_condition_is_read_back_from_the_back_ends_own_value():
    program = unfuse.parse(RECURRENCE).lower()
    np.testing.assert_allclose(
        program.interpret(INPUTS, on_device(ReadableHandle))["ys"], program.run(INPUTS)["ys"], 1e-6
    )
    with pytest.raises(TypeError, match="a condition or a size"):
        program.interpret(INPUTS, on_device(Handle))


def test_the_runner_lowers_a_composite_that_is_only_in_a_region(tmp_path):
    program = unfuse.parse(RECURRENCE)
    program.save(tmp_path / "model.uf")
    unfuse.save_tensors(INPUTS, tmp_path / "inputs.safetensors")
    unfuse.save_tensors(program.run(INPUTS), tmp_path / "outputs.safetensors")
    assert cases.fault(tmp_path, KERNELS) is None
    assert "differ" in cases.fault(tmp_path, KERNELS | {"mul": np.add})
