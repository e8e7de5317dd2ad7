"""FX graphs as the JSON of a `.pt2` file, which is what the reader takes.

PyTorch's own serialiser is private, slow, and takes only whole exported programs.
"""

from __future__ import annotations

import json
import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_leaves

from .. import _native

Json = dict[str, Any]

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
SCHEMA_VERSION = 8
STRIDED_LAYOUT = 7
DTYPE_NUMBERS = {
    torch.uint8: 1,
    torch.int8: 2,
    torch.int16: 3,
    torch.int32: 4,
    torch.int64: 5,
    torch.float16: 6,
    torch.float32: 7,
    torch.float64: 8,
    torch.bool: 12,
    torch.bfloat16: 13,
    torch.uint16: 28,
    torch.uint32: 34,
    torch.uint64: 35,
}


def target_name(target: Any) -> str:
    if isinstance(target, torch._ops.OpOverload):
        return f"torch.ops.{target}"
    if isinstance(target, torch._ops.HigherOrderOperator):
        return f"torch.ops.higher_order.{target.name()}"
    return f"{getattr(target, '__module__', '')}.{getattr(target, '__name__', target)}"


def has_rule(target: Any) -> bool:
    return target is operator.getitem or _native.reads_aten_op(target_name(target))


def value_of(node: Node) -> Any:
    """A fake tensor, a number or a list of those; or the subgraph or the constant that it names."""
    if node.op == "get_attr":
        return operator.attrgetter(node.target)(node.graph.owning_module)
    return node.meta.get("val")


def subgraphs(node: Node) -> list[GraphModule]:
    values = (value_of(source) for source in node.all_input_nodes if source.op == "get_attr")
    return [value for value in values if isinstance(value, GraphModule)]


def obstacle(node: Node) -> str | None:
    """Why the reader cannot take a call, as far as its op and its types tell."""
    if not has_rule(node.target):
        return "it is not supported"
    for value in tree_leaves([value_of(own) for own in (node, *node.all_input_nodes)]):
        if isinstance(value, torch.Tensor) and (cause := tensor_obstacle(value)):
            return cause
    inner = (own for graph in subgraphs(node) for own in graph.graph.nodes if own.op == "call_function")
    return next((f"{own.target} in it: {cause}" for own in inner if (cause := obstacle(own))), None)


def tensor_obstacle(tensor: torch.Tensor) -> str | None:
    if tensor.dtype not in DTYPE_NUMBERS:
        return f"{tensor.dtype} is not supported"
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_neg():
        return "only plain, dense tensors are supported"
    return None


def in_example(size: int | torch.SymInt) -> int | None:
    """A size's value in the example that was traced. Asking for it adds no guard."""
    return size if isinstance(size, int) else size.node.hint


class Writer:
    """Writes the nodes of one graph, and collects the types of their values."""

    def __init__(self, symbol_names: Mapping[str, str] | None = None) -> None:
        self.symbol_names = symbol_names or {}
        self.nodes: list[Json] = []
        self.tensors: Json = {}
        self.sizes: Json = {}
        self.formulas: dict[sympy.Expr, str] = {}

    def formula(self, expression: sympy.Expr) -> str:
        if expression not in self.formulas:
            text = sympy.srepr(expression)
            for symbol in expression.free_symbols:
                name = self.symbol_names.get(symbol.name, symbol.name)
                text = text.replace(f"Symbol('{symbol.name}'", f"Symbol('{name}'")
            self.formulas[expression] = text
        return self.formulas[expression]

    def size(self, size: int | torch.SymInt) -> Json:
        if isinstance(size, int) or size.node.expr.is_number:
            return {"as_int": size if isinstance(size, int) else int(size.node.expr)}
        hint = in_example(size)
        hinted = None if hint is None else {"as_int": int(hint)}
        return {"as_expr": {"expr_str": self.formula(size.node.expr), "hint": hinted}}

    def define(self, name: str, value: Any, order: Sequence[int] | None = None) -> Json:
        """Records the type of a value, with its axes in this order, and gives the argument that names it."""
        if isinstance(value, torch.Tensor):
            if cause := tensor_obstacle(value):
                raise _native.Error(f'node "{name}": {cause}')
            axes = range(value.dim()) if order is None else order
            sizes, strides = value.shape, value.stride()
            self.tensors[name] = {
                "dtype": DTYPE_NUMBERS[value.dtype],
                "sizes": [self.size(sizes[axis]) for axis in axes],
                "strides": [self.size(strides[axis]) for axis in axes],
                "storage_offset": self.size(value.storage_offset()),
                "layout": STRIDED_LAYOUT,
            }
        elif isinstance(value, torch.SymInt):
            self.sizes[name] = self.size(value)
        return self.reference(name, value)

    def reference(self, name: str, value: Any) -> Json:
        if isinstance(value, torch.Tensor):
            return {"as_tensor": {"name": name}}
        return {"as_sym_int": {"as_name": name}} if isinstance(value, SYMBOLIC) else self.argument(value)

    def argument(self, given: Any) -> Json:
        match given:
            case Node():
                return self.reference(given.name, value_of(given))
            case None:
                return {"as_none": True}
            case bool():
                return {"as_bool": given}
            case int():
                return {"as_int": given}
            case float():
                return {"as_float": given if math.isfinite(given) else json.dumps(given)}
            case str():
                return {"as_string": given}
            case list() | tuple():
                return {"as_sym_ints": [self.argument(item) for item in given]}
            case GraphModule():
                return {"as_graph": {"graph": Writer(self.symbol_names).whole(given)}}
        # A dtype, a device or a layout. Rules take those from the types of results.
        return {"as_device": str(given)}

    def add(self, name: str, target: str, arguments: Iterable[tuple[str, Json]], outputs: list[Json]) -> Json:
        inputs = [{"name": key, "arg": argument} for key, argument in arguments]
        self.nodes.append({"name": name, "target": target, "inputs": inputs, "outputs": outputs})
        return self.nodes[-1]

    def call(self, node: Node) -> None:
        value = value_of(node)
        if node.target is operator.getitem:
            return self.item(node)
        if isinstance(value, list | tuple):
            outputs = [self.define(f"{node.name}.{position}", item) for position, item in enumerate(value)]
        else:
            outputs = [self.define(node.name, value)]
        schema = node.target._schema.arguments if isinstance(node.target, torch._ops.OpOverload) else []
        names = [argument.name for argument in schema] or [""] * len(node.args)
        given = dict(enumerate(node.args)) | {
            names.index(key) if key in names else len(names): argument for key, argument in node.kwargs.items()
        }
        arguments = [([*names, "keyword"][at], self.argument(given[at])) for at in sorted(given)]
        written = self.add(node.name, target_name(node.target), arguments, outputs)
        written["metadata"] = {"stack_trace": node.meta.get("stack_trace")}

    def item(self, node: Node) -> None:
        """A result of a node that has several, under a name of its own."""
        source, position = node.args
        value = value_of(source)[position]
        if node.users and isinstance(value, (torch.Tensor, *SYMBOLIC)):
            node.meta["val"] = value
            result = self.reference(f"{source.name}.{position}", value)
            self.add(node.name, "_operator.getitem", [("", result)], [self.define(node.name, value)])

    def graph(self, inputs: list[Json], outputs: list[Json]) -> Json:
        types = {"tensor_values": self.tensors, "sym_int_values": self.sizes}
        return {"inputs": inputs, "outputs": outputs, "nodes": self.nodes} | types

    def whole(self, module: GraphModule) -> Json:
        graph = module.graph
        inputs = [self.define(node.name, value_of(node)) for node in graph.find_nodes(op="placeholder")]
        for node in graph.nodes:
            if node.op == "call_function":
                self.call(node)
        return self.graph(inputs, [self.argument(output) for output in tree_leaves(graph.output_node().args)])


def program(graph: Json, signature: Json, metadata: Json | None = None, **conditions: Any) -> str:
    module = {"graph": graph, "signature": signature, "metadata": metadata or {}}
    return json.dumps({"graph_module": module, "schema_version": {"major": SCHEMA_VERSION}} | conditions)
