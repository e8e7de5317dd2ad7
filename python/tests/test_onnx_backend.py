import numpy as np
import onnx.parser
import pytest
from onnx import helper

import unfuse
import unfuse.backend


def model(text):
    return onnx.parser.parse_model('<ir_version: 10, opset_import: ["": 21]>' + text)


def test_a_prepared_model_runs_at_any_size_and_names_its_outputs():
    prepared = unfuse.backend.prepare(model("g (float[n] x, float[n] y) => (float[n] z) { z = Sub(x, y) }"))
    assert prepared.run([np.float32([3, 4]), np.float32([1, 1])])["z"].tolist() == [2, 3]
    assert prepared.run({"y": np.float32([1]), "x": np.float32([9])})[0].tolist() == [8]


def test_an_axis_may_be_an_input():
    prepared = unfuse.backend.prepare(
        model("g (float[2, 2] x, int64[1] axes) => (float[2] y) { y = ReduceSum<keepdims=0>(x, axes) }")
    )
    x = np.float32([[1, 2], [3, 4]])
    assert [prepared.run([x, np.int64([axis])])[0].tolist() for axis in (0, 1)] == [[4, 6], [3, 7]]


def test_sequences_and_optionals_go_in_and_come_out():
    text = """g (seq(float[n]) s, optional(float[1]) o) => (seq(float[n]) t, optional(float[1]) p) {
        first = Constant<value_int=0>()
        t = SequenceErase(s, first)
        p = Identity(o)
    }"""
    rest, absent = unfuse.backend.run_model(model(text), [[np.float32([1]), np.float32([2, 3])], None])
    assert ([item.tolist() for item in rest], absent) == ([[2, 3]], None)
    rest, present = unfuse.backend.run_model(model(text), [[np.float32([1])], np.float32([7])])
    assert (rest, present.tolist()) == ([], [7])


def test_one_node_runs_alone():
    (y,) = unfuse.backend.run_node(helper.make_node("Relu", ["x"], ["y"]), [np.float32([-1, 2])], opset_version=21)
    assert y.tolist() == [0, 2]


def test_what_cannot_run_is_an_error():
    unknown = model("g (float[1] x) => (float[1] y) { y = Unheard(x) }")
    with pytest.raises(unfuse.Error, match="Unheard"):
        unfuse.backend.run_model(unknown, [np.float32([1])])
    with pytest.raises(unfuse.Error, match="CUDA"):
        unfuse.backend.prepare(unknown, "CUDA")
