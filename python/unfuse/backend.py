"""unfuse as an `onnx.backend`, so that ONNX's test runner and other tools can drive it. It needs the package `onnx`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from onnx.backend import base

from . import Error, Program, load

# A program's inputs and outputs have NumPy's dtypes or bfloat16. Every narrower number is exact in float32.
_WHOLE = {*range(TensorProto.FLOAT, TensorProto.UINT64 + 1), TensorProto.BFLOAT16}


class Prepared(base.BackendRep):
    """A model that is ready to run.

    One that reads an axis from an input, or takes or gives anything but plain tensors, is read anew for each run, with its
    inputs as constants.
    """

    def __init__(self, model: onnx.ModelProto) -> None:
        self._model = model
        stored = {tensor.name for tensor in model.graph.initializer}
        self._inputs = [value.name for value in model.graph.input if value.name not in stored]
        self._outputs = base.namedtupledict("Outputs", [value.name for value in model.graph.output])
        self._program: Program | None = None
        if all(value.type.tensor_type.elem_type in _WHOLE for value in [*model.graph.input, *model.graph.output]):
            try:
                self._program = load(model)
            except Error:
                # Whatever the inputs do not cure is raised again by `run`.
                pass

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """`inputs` is a dict, a list in the model's order, or the only input."""
        if not isinstance(inputs, Mapping):
            inputs = dict(zip(self._inputs, inputs if isinstance(inputs, list | tuple) else [inputs], strict=True))
        if self._program is not None and set(inputs) == set(self._inputs):
            outputs = self._program.run({name: np.asarray(value) for name, value in inputs.items()})
            return self._outputs(*(outputs[value.name] for value in self._model.graph.output))
        fixed = _with_constant_inputs(self._model, inputs)
        return self._outputs(*(_value_of(fixed, value.name, value.type) for value in self._model.graph.output))


class Backend(base.Backend):
    """Runs on the CPU."""

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> Prepared:
        if not cls.supports_device(device):
            raise Error(f"unfuse runs on the CPU, and not on {device}")
        return Prepared(model)

    @classmethod
    def run_node(
        cls, node: onnx.NodeProto, inputs: Any, device: str = "CPU", outputs_info: Any = None, **kwargs: Any
    ) -> tuple[Any, ...]:
        """Runs one node on tensors, in the opset `opset_version` or else the newest that `onnx` has."""
        names = [name for name in node.input if name]
        arrays = dict(zip(names, map(np.asarray, inputs), strict=True))
        declared = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            for name, array in arrays.items()
        ]
        results = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        opsets = {node.domain: 1} | {"": kwargs.get("opset_version", onnx.defs.onnx_opset_version())}
        imports = [helper.make_opsetid(*opset) for opset in opsets.items()]
        model = helper.make_model(helper.make_graph([node], "node", declared, results), opset_imports=imports)
        return cls.prepare(model, device).run(arrays)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.split(":")[0] == "CPU"


def _with_constant_inputs(model: onnx.ModelProto, inputs: Mapping[str, Any]) -> onnx.ModelProto:
    fixed = onnx.ModelProto()
    fixed.CopyFrom(model)
    graph = fixed.graph
    for name in ("input", "output", "initializer"):
        graph.ClearField(name)
    graph.initializer.extend(tensor for tensor in model.graph.initializer if tensor.name not in inputs)
    types = {value.name: value.type for value in model.graph.input}
    for name, value in inputs.items():
        if name not in types:
            raise Error(f"the model has no input {name!r}")
        _define(graph, name, types[name], value)
    return fixed


def _define(graph: onnx.GraphProto, name: str, kind: onnx.TypeProto, value: Any) -> None:
    if kind.HasField("optional_type") and value is None:
        graph.node.append(helper.make_node("Optional", [], [name], type=kind.optional_type.elem_type))
    elif kind.HasField("optional_type"):
        _define(graph, f"{name}/held", kind.optional_type.elem_type, value)
        graph.node.append(helper.make_node("Optional", [f"{name}/held"], [name]))
    elif kind.HasField("sequence_type") and len(value) == 0:
        dtype = kind.sequence_type.elem_type.tensor_type.elem_type
        graph.node.append(helper.make_node("SequenceEmpty", [], [name], dtype=dtype))
    elif kind.HasField("sequence_type"):
        items = {f"{name}/{position}": item for position, item in enumerate(value)}
        for item_name, item in items.items():
            _define(graph, item_name, kind.sequence_type.elem_type, item)
        graph.node.append(helper.make_node("SequenceConstruct", list(items), [name]))
    else:
        graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))


def _value_of(model: onnx.ModelProto, name: str, kind: onnx.TypeProto) -> Any:
    """Computes a value of a model that has no inputs, and appends the nodes that take it apart."""

    def apply(op: str, *operands: str, **attributes: Any) -> str:
        result = "/".join([*operands, op])
        if all(result not in node.output for node in model.graph.node):
            model.graph.node.append(helper.make_node(op, operands, [result], **attributes))
        return result

    def compute(*names: str) -> list[Any]:
        model.graph.ClearField("output")
        model.graph.output.extend(map(helper.make_empty_tensor_value_info, names))
        return list(load(model).run({}).values()) if names else []

    if kind.HasField("optional_type"):
        is_present = compute(apply("OptionalHasElement", name))[0]
        return _value_of(model, apply("OptionalGetElement", name), kind.optional_type.elem_type) if is_present else None
    if kind.HasField("sequence_type"):
        positions = [f"{name}/at/{position}" for position in range(compute(apply("SequenceLength", name))[0])]
        model.graph.initializer.extend(numpy_helper.from_array(np.array(i), at) for i, at in enumerate(positions))
        return compute(*(apply("SequenceAt", name, at) for at in positions))
    dtype = kind.tensor_type.elem_type
    if dtype in _WHOLE or dtype == TensorProto.UNDEFINED:
        return compute(name)[0]
    return compute(apply("Cast", name, to=TensorProto.FLOAT))[0].astype(helper.tensor_dtype_to_np_dtype(dtype))


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
