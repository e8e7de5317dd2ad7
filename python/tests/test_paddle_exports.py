"""Exports give our numbers on Paddle, and refuse what we refuse. These are the tests of the other writers, run there."""

from pathlib import Path

import numpy as np
import pytest
import test_flow_exports as flow
import test_writers as writers
from test_writers import Arrays, Runtime, Shapes, tenths

import unfuse

paddle = pytest.importorskip("paddle")

RUN_FAILURES = (ValueError, IndexError)


@pytest.fixture
def runtime(tmp_path: Path) -> Runtime:
    def run(program: unfuse.Program, inputs: Arrays) -> Arrays:
        program.lower().save(tmp_path / "model.json")
        loaded = paddle.jit.load(str(tmp_path / "model"))
        results = paddle.utils.flatten(loaded(*(paddle.to_tensor(inputs[name]) for name in program.inputs)))
        return {name: result.numpy() for name, result in zip(program.outputs, results, strict=True)}

    return run


test_convolutions_and_their_gradients = writers.test_convolutions_and_their_gradients
test_long_rows_keep_their_nan_and_their_digits = writers.test_long_rows_keep_their_nan_and_their_digits
test_sums_over_a_long_last_axis = writers.test_sums_over_a_long_last_axis
test_sums_over_a_long_leading_axis = writers.test_sums_over_a_long_leading_axis
test_the_gradient_of_many_equal_indices = writers.test_the_gradient_of_many_equal_indices
test_a_long_dot = writers.test_a_long_dot
test_a_dot_over_a_dynamic_count = writers.test_a_dot_over_a_dynamic_count
test_a_dot_of_few_rows_over_a_dynamic_count = writers.test_a_dot_of_few_rows_over_a_dynamic_count
test_a_filters_gradient_over_many_pixels = writers.test_a_filters_gradient_over_many_pixels
test_the_gradient_of_a_square_filter = writers.test_the_gradient_of_a_square_filter
test_a_bool_constant = writers.test_a_bool_constant
test_a_seeded_draw_has_our_numbers = writers.test_a_seeded_draw_has_our_numbers
test_nested_regions_with_their_gradients_and_draws = flow.test_nested_regions_with_their_gradients_and_draws


@pytest.mark.parametrize("name", [name for name in writers.DTYPES if name not in ("u16", "u32", "u64")])
def test_primitives_at_edge_values(runtime: Runtime, name: str, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(writers, "ANY", [call for call in writers.ANY if not call.endswith(("u16)", "u32)", "u64)"))])
    writers.test_primitives_at_edge_values(runtime, name)


@pytest.mark.parametrize("name", ["i16", "i32", "i64"])
def test_a_dot_of_integers_wraps(runtime: Runtime, name: str) -> None:
    x = np.random.default_rng(0).integers(-(2**63), 2**63, (3, 50)).astype(writers.DTYPES[name])
    writers.compare(runtime, f"fn main(x: {name}[3, n]) {{", ["dot(x, x, contract=[[1], [1]])"], {"x": x}, 0)


@pytest.mark.parametrize("shape", [(0, 2, 4), (2, 2, 1), (0, 2, 1)])
def test_a_convolution_of_few_elements_and_its_gradient(runtime: Runtime, shape: tuple[int, int, int]) -> None:
    text = "fn main(x: f32[n, 2, l], w: f32[4, 1, 3]) { y = convolution(x, w, pads=[1, 1], groups=2) return y }"
    inputs = {"x": tenths(*shape), "w": tenths(4, 1, 3), "grad_y": tenths(shape[0], 4, shape[2])}
    flow.assert_same(runtime, unfuse.parse(text).grad(), inputs)


def test_a_loop_may_swap_what_it_carries_and_leaves_its_inputs_alone(runtime: Runtime) -> None:
    program = unfuse.parse("""fn main(a: f32[2], b: f32[2]) {
        p, q, r, rows = loop(steps=5) for (i, u = a, v = b, w = a) {
            sum = add(w, u)
            return v, u, sum, w
        }
        y = sub(a, b)
        return p, q, r, rows, y, a
    }""")
    flow.assert_same(runtime, program, {"a": np.array([1, 2], np.float32), "b": np.array([30, 50], np.float32)})


@pytest.mark.parametrize("size", [0, 1, 3])
def test_empty_tensors_pass_through_branches_and_loops(runtime: Runtime, size: int) -> None:
    program = unfuse.parse("""fn main(x: f32[n], c: bool[]) {
        y = if(c) { a = neg(x) return a } else { return x }
        rest, rows = loop(steps=3) for (i, old: f32[m] = y) {
            half = slice(old, starts=[0], shape=[m / 2])
            row = sin(y)
            return half, row
        }
        return y, rest, rows
    }""")
    flow.assert_same(runtime, program, {"x": tenths(size), "c": np.array(True)})


def test_a_block_may_build_the_same_list_as_the_program_around_it(runtime: Runtime) -> None:
    program = unfuse.parse("""fn main(x: f32[n]) {
        first = neg(x)
        p, q = loop(steps=2) for (u = first, v = x) {
            sum = add(u, v)
            return first, sum
        }
        return p, q
    }""")
    flow.assert_same(runtime, program, {"x": tenths(3)})


def test_a_strided_convolution_may_have_no_window(runtime: Runtime) -> None:
    program = unfuse.parse("fn main(x: f32[1, 1, l], w: f32[1, 1, 3]) { y = convolution(x, w, strides=[3]) return y }")
    flow.assert_same(runtime, program, {"x": tenths(1, 1, 2), "w": tenths(1, 1, 3)})


def test_sizes_that_depend_on_data(runtime: Runtime) -> None:
    for x in ([0, 0.5], [7]):
        flow.assert_same(runtime, unfuse.parse(flow.GROWING), {"x": np.array(x, np.float32)})
    program, x = unfuse.parse(flow.COUNTED), np.array([1, 2, 4, 8], np.float32)
    for count in (0, 2):
        flow.assert_same(runtime, program, {"x": x, "count": np.array(count)})
    for count in (-1, 3):
        with pytest.raises(RUN_FAILURES):
            runtime(program, {"x": x, "count": np.array(count)})


@pytest.mark.parametrize("fixed", [False, True])
def test_sizes_that_do_not_fit_fail_only_the_branch_that_is_taken(runtime: Runtime, fixed: bool) -> None:
    program = unfuse.parse(flow.MISFIT).specialize(dims={"n": 3} if fixed else {})
    flow.assert_same(runtime, program, {"x": tenths(3), "c": np.array(False)})
    with pytest.raises(RUN_FAILURES):
        runtime(program, {"x": tenths(3), "c": np.array(True)})


@pytest.mark.parametrize(("signature", "body", "fitting", "refused"), writers.SIZE_FAULTS)
def test_it_refuses_the_sizes_that_we_refuse(
    runtime: Runtime, signature: str, body: str, fitting: Shapes, refused: Shapes
) -> None:
    program = unfuse.parse(f"fn main({signature}) {{ {body} return y }}")
    good, bad = ({name: tenths(*shape) for name, shape in zip("ab", own, strict=False)} for own in (fitting, refused))
    flow.assert_same(runtime, program, good)
    # Paddle may run an op before the assertion that it needs.
    with pytest.raises(RUN_FAILURES, match="require |expand_v2"):
        runtime(program, bad)


@pytest.mark.parametrize("index", [-1, 2])
@pytest.mark.parametrize(
    "call", ["gather(x, i, axis=1)", "gather(x, i, axis=1, batch=1)", "scatter(x, i, x, axis=1, batch=1, op=sum)"]
)
def test_an_index_out_of_range_fails_the_run(runtime: Runtime, call: str, index: int) -> None:
    program = unfuse.parse(f"fn main(x: f32[2, 2], i: i64[2, 2]) {{ y = {call} return y }}")
    with pytest.raises(RUN_FAILURES):
        runtime(program, {"x": tenths(2, 2), "i": np.array([[index, 0], [1, 0]])})


def test_an_unseeded_draw_is_fresh_in_each_run(tmp_path: Path) -> None:
    unfuse.parse("fn main(x: f32[n]) { y = normal(shape=[n], mean=3, std=2) return y }").save(tmp_path / "model.json")
    loaded = paddle.jit.load(str(tmp_path / "model"))
    first, second = (loaded(paddle.zeros([20000])).numpy() for _ in range(2))
    assert not np.array_equal(first, second)
    np.testing.assert_allclose([first.mean(), first.std()], [3, 2], atol=0.1)
