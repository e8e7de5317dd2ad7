"""`from_torch`: a module through `torch.export`, in the form that keeps the meaning of its gradients."""

from __future__ import annotations

import contextlib
import copy
import inspect
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import torch
from torch._guards import detect_fake_mode
from torch.autograd.function import BackwardCFunction
from torch.export import Dim, ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from .. import _native
from .decompose import decompose_rare_ops
from .serialise import Json, Writer, program, value_of

# Options of `torch.onnx.export` that only shape an ONNX file.
ONNX_OPTIONS = {"do_constant_folding", "dynamo", "external_data", "fallback", "opset_version", "optimize", "verbose"}

# The metadata by which a program refuses a gradient.
LOST_GRADIENT = "unfuse.lost_gradient"

_EXPORTING = threading.RLock()


def read(
    module: Callable[..., Any] | ExportedProgram,
    example_inputs: Any,
    *,
    dynamic_shapes: Any = None,
    dynamic_axes: Mapping[str, Mapping[int, str] | Sequence[int]] | None = None,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    **others: Any,
) -> _native.Program:
    if unknown := others.keys() - ONNX_OPTIONS:
        raise TypeError(f"from_torch has no option {', '.join(sorted(unknown))}")
    names = input_names or (), output_names or ()
    if isinstance(module, ExportedProgram):
        return _read_exported(module, {}, {}, *names)
    if isinstance(example_inputs, dict):
        args, kwargs = (), example_inputs
    else:
        args, kwargs = (example_inputs,) if torch.is_tensor(example_inputs) else tuple(example_inputs), {}
    # `export` takes one tensor that is given twice for one input.
    args, kwargs = tree_map_only(torch.Tensor, lambda x: x.detach().requires_grad_(x.requires_grad), (args, kwargs))
    if not isinstance(module, torch.nn.Module):
        module = _Function(module)
    arguments = inspect.signature(module.forward).bind(*args, **kwargs).arguments
    if dynamic_shapes is None and dynamic_axes:
        dynamic_shapes = _from_axes(dynamic_axes, arguments, input_names or ())

    shapes = tree_map(lambda size: Dim.DYNAMIC if isinstance(size, str) else size, dynamic_shapes)
    # Within the caller's `no_grad`, the model's own would leave no trace.
    with _custom_backwards() as lost, torch.enable_grad():
        exported = torch.export.export(module, args, kwargs, dynamic_shapes=shapes, strict=False)
    lost += [f"a hook on {name}" for name, weight in module.named_parameters() if weight._backward_hooks]
    if lost and torch.is_grad_enabled():
        raise _native.Error(
            f"it has a custom backward, which torch.export loses: {lost[0]}\n"
            'help: train it with torch.compile(backend="unfuse"); '
            "for a program without gradients, call from_torch within torch.no_grad()"
        )
    fakes = [value_of(node) for node in _user_inputs(exported)]
    fake_of = {id(leaf): fake for leaf, fake in zip(tree_leaves((args, kwargs)), fakes, strict=True)}
    sizes = ((fake_of[id(x)].shape[axis], name) for x, axis, name in _named_axes(dynamic_shapes, arguments))
    symbols = {str(size): name.replace("'", "") for size, name in reversed([*sizes]) if isinstance(size, torch.SymInt)}
    return _read_exported(exported, symbols, {LOST_GRADIENT: lost[0]} if lost else {}, *names)


class _Function(torch.nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.forward = function


@contextlib.contextmanager
def _custom_backwards() -> Iterator[list[str]]:
    """Collects the `autograd.Function`s and the hooks on tensors that this thread uses where gradients are recorded."""
    found: list[str] = []
    thread = threading.get_ident()
    register_hook = torch.Tensor.register_hook

    def note(what: str) -> None:
        if threading.get_ident() == thread and torch.is_grad_enabled():
            found.append(what)

    def new_context(context: Any) -> None:
        # `cond`, `while_loop` and `scan` have one, and stay whole in the graph.
        if not context._forward_cls.__module__.startswith("torch._higher_order_ops."):
            note(f"the autograd.Function {context._forward_cls.__name__}")

    def new_hook(tensor: torch.Tensor, hook: Callable[..., Any]) -> Any:
        note("a hook on a tensor")
        return register_hook(tensor, hook)

    with (
        _EXPORTING,
        mock.patch.object(BackwardCFunction, "__init__", new_context),
        mock.patch.object(torch.Tensor, "register_hook", new_hook),
    ):
        yield found


def _from_axes(dynamic_axes: Mapping[str, Any], arguments: Mapping[str, Any], input_names: Sequence[str]) -> Any:
    """`dynamic_axes`, which is by the names of inputs, as `dynamic_shapes`."""
    given = iter(input_names)

    def of_leaf(leaf: Any, parameter: str) -> dict[int, str] | None:
        if not torch.is_tensor(leaf):
            return None
        name = next(given, parameter)
        axes = dynamic_axes.get(name, {})
        return dict(axes) if isinstance(axes, Mapping) else {axis: f"{name}_{axis}" for axis in axes}

    return {key: tree_map(lambda leaf, key=key: of_leaf(leaf, key), value) for key, value in arguments.items()}


def _named_axes(shapes: Any, value: Any) -> Iterator[tuple[torch.Tensor, int, str]]:
    """The axes that `dynamic_shapes` names, by a string or by a `Dim`."""
    if not isinstance(shapes, Mapping | list | tuple):
        return
    if isinstance(value, Mapping) and not isinstance(shapes, Mapping):
        value = list(value.values())
    for key, inner in shapes.items() if isinstance(shapes, Mapping) else enumerate(shapes):
        if not torch.is_tensor(value):
            yield from _named_axes(inner, value[key])
        elif isinstance(inner, str) or isinstance(inner, Dim) and not hasattr(inner, "root"):
            yield value, key, getattr(inner, "__name__", inner)


def _user_inputs(exported: ExportedProgram) -> list[torch.fx.Node]:
    specs = zip(exported.graph.find_nodes(op="placeholder"), exported.graph_signature.input_specs, strict=True)
    return [node for node, spec in specs if spec.kind == InputKind.USER_INPUT]


def _read_exported(
    exported: ExportedProgram,
    symbol_names: Mapping[str, str],
    metadata: Json,
    input_names: Sequence[str],
    output_names: Sequence[str],
) -> _native.Program:
    module = copy.deepcopy(exported.graph_module)
    # A copy renames a parameter such as `input`, which hides one of Python's own names.
    for own, original in zip(module.graph.nodes, exported.graph.nodes, strict=True):
        own.name = original.name
    writer = Writer(symbol_names)
    mode = detect_fake_mode([value_of(node) for node in module.graph.nodes])
    guards = mode.shape_env.guards if mode and mode.shape_env else []
    traced_guards = len(guards)
    decompose_rare_ops(module, may_write=True)
    conditions = [*exported._guards_code, *(_condition(guard.expr, writer) for guard in guards[traced_guards:])]

    tensors: dict[str, torch.Tensor] = {}
    signature = {
        "input_specs": _input_specs(exported, iter(input_names), tensors),
        "output_specs": _output_specs(exported, iter(output_names)),
    }
    ranges = {
        symbol_names.get(str(size), str(size)): {"min_val": _bound(bounds.lower), "max_val": _bound(bounds.upper)}
        for size, bounds in exported.range_constraints.items()
    }
    text = program(writer.whole(module), signature, metadata, range_constraints=ranges, guards_code=conditions)
    return _native.from_aten(text, tensors)


def _condition(relation: Any, writer: Writer) -> str:
    if not relation.is_Relational:
        return str(relation)
    sides = (str(side) if side.is_Integer else writer.formula(side) for side in relation.args)
    return f" {relation.rel_op} ".join(sides)


def _bound(number: Any) -> int | None:
    return int(number) if getattr(number, "is_Integer", False) and abs(number) < 2**63 else None


def _input_specs(exported: ExportedProgram, names: Iterator[str], tensors: dict[str, torch.Tensor]) -> list[Json]:
    """Also fills `tensors`, where tied weights are under the first of their names."""
    kinds = {InputKind.PARAMETER: "parameter", InputKind.BUFFER: "buffer", InputKind.CONSTANT_TENSOR: "tensor_constant"}
    state = exported.state_dict | exported.constants
    first_names: dict[int, str] = {}
    specs: list[Json] = []
    for spec in exported.graph_signature.input_specs:
        if spec.kind in kinds:
            name = first_names.setdefault(id(state[spec.target]), spec.target)
            tensors[name] = state[name].cpu()
            specs.append({kinds[spec.kind]: {f"{kinds[spec.kind]}_name": name}})
        elif spec.kind != InputKind.USER_INPUT:
            specs.append({"custom_obj": {}})
        else:
            specs.append(
                {"constant_input": {}} if hasattr(spec.arg, "value") else {"user_input": {"name": next(names, None)}}
            )
    return specs


def _output_specs(exported: ExportedProgram, names: Iterator[str]) -> list[Json]:
    def of(spec: Any) -> Json:
        if spec.kind in (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION, OutputKind.USER_INPUT_MUTATION):
            return {"buffer_mutation": {"buffer_name": spec.target}}
        return {"user_output": {} if hasattr(spec.arg, "value") else {"name": next(names, spec.arg.name)}}

    return [of(spec) for spec in exported.graph_signature.output_specs]
