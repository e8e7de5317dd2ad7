"""Exports for a target, on ONNX Runtime."""

import pickle
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import unfuse

OPS = [
    "Add",
    "Mul",
    "Div",
    "Exp",
    "Less",
    "Equal",
    "Where",
    "Cast",
    "Shape",
    "Reshape",
    "Expand",
    "Slice",
    "Concat",
    "Gather",
]
OPS += ["Transpose", "ReduceSum", "ReduceMax"]


def exported(program: unfuse.Program, target: str, folder: Path) -> onnx.ModelProto:
    program.lower_to(unfuse.Target.parse(target)).save(folder / "model.onnx")
    model = onnx.load(folder / "model.onnx")
    onnx.checker.check_model(model, full_check=True)
    return model


@pytest.mark.parametrize("opset", [11, 12, 13, 14, 15, 18, 21, 23])
def test_dynamic_sizes_are_computed_and_checked_in_every_opset(opset: int, tmp_path: Path) -> None:
    program = unfuse.parse(
        "fn main(x: f32[n, m], z: f32[n, m]) { g = gelu(x) s = sub(g, z) y = softmax(s) return y }"
    ).grad()
    model = exported(program, f"opset = {opset}\nops = {OPS}", tmp_path)
    assert model.opset_import[0].version == opset
    assert {node.op_type for node in model.graph.node} <= set(OPS)

    session = ort.InferenceSession(model.SerializeToString())
    inputs = {name: np.random.default_rng(len(name)).normal(size=(3, 5)).astype(np.float32) for name in program.inputs}
    for found, expected in zip(session.run(None, inputs), program.run(inputs).values(), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-6)
    with pytest.raises(Exception, match="require"):
        session.run(None, inputs | {"z": inputs["z"][:1]})


def test_a_loop_runs_without_i64(tmp_path: Path) -> None:
    program = unfuse.parse(
        "fn main(x: f32[4, 2, 3], w: f32[1, 2, 3], r: f32[1, 2, 2]) { y, h = rnn(x, w, r) return y }"
    ).grad()
    model = exported(program, 'dtypes = ["f32", "i32", "bool"]\nopset = 13', tmp_path)
    assert "Loop" in {node.op_type for node in model.graph.node}
    inputs = {
        name: np.random.default_rng(1).normal(size=shape).astype(np.float32)
        for name, (_, shape) in program.inputs.items()
    }
    found = ort.InferenceSession(model.SerializeToString()).run(None, inputs)
    for value, expected in zip(found, program.run(inputs).values(), strict=True):
        np.testing.assert_allclose(value, expected, rtol=1e-4, atol=1e-5)


def test_freezing_leaves_no_weights() -> None:
    program = unfuse.load("examples/classifier.uf")
    frozen = program.freeze().lower()
    assert program.split_weights()[1] and not frozen.split_weights()[1]
    inputs = {"x": np.ones((3, 2), np.float32)}
    np.testing.assert_allclose(frozen.run(inputs)["y"], program.run(inputs)["y"], rtol=1e-5)


@pytest.mark.parametrize("mask", [(2, 1, 1, 5), (5,), ()])
def test_a_kept_attention_has_a_row_of_its_mask_for_each_query(mask: tuple[int, ...], tmp_path: Path) -> None:
    shapes = {"q": (2, 2, 3, 4), "k": (2, 2, 5, 4), "v": (2, 2, 5, 4), "m": mask}
    operands = ", ".join(f"{name}: f32{list(shape)}" for name, shape in shapes.items())
    program = unfuse.parse(f"fn main({operands}) {{ y = attention(q, k, v, m) return y }}")
    program.lower(keep=["attention"]).save(tmp_path / "model.onnx")
    random = np.random.default_rng(0)
    inputs = {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    (found,) = ort.InferenceSession(tmp_path / "model.onnx").run(None, inputs)
    np.testing.assert_allclose(found, program.run(inputs)["y"], atol=1e-6)


def test_a_kept_composite_is_found_where_the_source_spells_it_out() -> None:
    fused = unfuse.parse("fn main(x: f32[n, 8]) { y = softmax(x, axis=1) return y }")
    spelt_out = unfuse.parse(str(fused.lower()))
    assert "softmax" not in {node.op for node in spelt_out.nodes}
    assert "softmax" in {node.op for node in spelt_out.lower(keep=["softmax"]).nodes}


def test_a_pickle_keeps_its_target(tmp_path: Path) -> None:
    program = unfuse.parse("fn main(x: f32[2, 3]) { y = softplus(x) return y }")
    lowered = program.lower_to(unfuse.Target.parse(f"opset = 13\nops = {OPS}"))
    lowered.save(tmp_path / "first.onnx")
    pickle.loads(pickle.dumps(lowered)).save(tmp_path / "second.onnx")
    for name in "first.onnx", "second.onnx":
        model = onnx.load(tmp_path / name)
        assert model.opset_import[0].version == 13
        assert {node.op_type for node in model.graph.node} <= set(OPS)
