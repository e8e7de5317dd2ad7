"""Branches, loops and computed sizes give our numbers on ONNX Runtime and on XLA, and refuse what we refuse."""

from pathlib import Path

import numpy as np
import pytest
from test_writers import RUN_FAILURES, Arrays, Runtime, on_onnx_runtime, on_xla

import unfuse

NESTED = """fn main(xs: f32[t, u], w: f32[u]) {
  total, rows = loop(reverse=true) for (i, sum = w, row in xs) {
    first = reduce(row, op=sum, axes=[0])
    negative = compare(first, 0.0, op=lt)
    next = if(negative) { a = mul(sum, w) b = add(a, row) return b } else {
      root = sqrt(first)
      c = loop(steps=2) for (d = sum) { e = mul(d, root) f = sin(e) return f }
      return c
    }
    noise = uniform(shape=[u], seed=3)
    noisy = mul(next, noise)
    return next, noisy
  }
  return total, rows
}"""

COUNTED = """fn main(x: f32[4], count: i64[]) {
  twice = mul(count, 2)
  _ = size(twice, as=k)
  zero: f32[] = const(0.0)
  y = loop(steps=k) for (i, sum = zero) {
    back = sub(3, i)
    one = gather(x, back, axis=0)
    next = add(sum, one)
    return next
  }
  return y
}"""

MISFIT = """fn main(x: f32[n], c: bool[]) {
  y = if(c) { pairs = reshape(x, shape=[2, n / 2]) again = reshape(pairs, shape=[n]) z = neg(again) return z }
    else { return x }
  return y
}"""

GROWING = """fn main(x: f32[n]) {
  go0: bool[] = const(true)
  _, list, tops = loop() for (while go = go0, old: f32[m] = x) {
    more = add(old, 1.0)
    both = concat(old, more, axis=0)
    top = reduce(both, op=max, axes=[0])
    again = compare(top, 3.0, op=lt)
    return again, both, top
  }
  large = compare(1.5, list, op=lt)
  ones = cast(large, to=i64)
  count = reduce(ones, op=sum, axes=[0])
  _ = size(count, as=k)
  head = slice(list, starts=[0], shape=[k])
  return head, tops
}"""


@pytest.fixture(params=["onnx", "xla"])
def runtime(request: pytest.FixtureRequest, tmp_path: Path) -> Runtime:
    return on_xla if request.param == "xla" else on_onnx_runtime(tmp_path)


def assert_same(runtime: Runtime, program: unfuse.Program, inputs: Arrays) -> None:
    found = runtime(program, inputs)
    for name, expected in program.run(inputs).items():
        np.testing.assert_allclose(found[name], expected, rtol=1e-5, atol=1e-6, strict=True, err_msg=name)


def assert_refused(runtime: Runtime, program: unfuse.Program, inputs: Arrays) -> None:
    with pytest.raises(unfuse.Error):
        program.run(inputs)
    if runtime is on_xla:
        assert np.isnan(runtime(program, inputs)["y"]).all()
    else:
        with pytest.raises(RUN_FAILURES):
            runtime(program, inputs)


@pytest.mark.parametrize("steps", [0, 1, 5])
def test_nested_regions_with_their_gradients_and_draws(runtime: Runtime, steps: int) -> None:
    random = np.random.default_rng(steps)
    shapes = {"xs": (steps, 3), "w": (3,), "grad_total": (3,), "grad_rows": (steps, 3)}
    inputs = {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    assert_same(runtime, unfuse.parse(NESTED).grad(), inputs)


def test_a_number_of_steps_from_data(runtime: Runtime) -> None:
    program, x = unfuse.parse(COUNTED), np.array([1, 2, 4, 8], np.float32)
    for count in (0, 1, 2):
        assert_same(runtime, program, {"x": x, "count": np.array(count)})
    for count in (-1, 3):
        assert_refused(runtime, program, {"x": x, "count": np.array(count)})


@pytest.mark.parametrize("fixed", [False, True])
def test_sizes_that_do_not_fit_fail_only_the_branch_that_is_taken(runtime: Runtime, fixed: bool) -> None:
    program = unfuse.parse(MISFIT).specialize(dims={"n": 3} if fixed else {})
    assert_same(runtime, program, {"x": np.ones(3, np.float32), "c": np.array(False)})
    assert_refused(runtime, program, {"x": np.ones(3, np.float32), "c": np.array(True)})


def test_sizes_that_depend_on_data_are_for_onnx_alone(tmp_path: Path) -> None:
    program = unfuse.parse(GROWING)
    for x in ([0, 0.5], [7]):
        assert_same(on_onnx_runtime(tmp_path), program, {"x": np.array(x, np.float32)})
    with pytest.raises(unfuse.Error, match="depend on data"):
        on_xla(program, {"x": np.zeros(1, np.float32)})
