"""Cuts a functional ATen graph into programs of ours, and what is left for PyTorch to run between them.

A view that leaves a program is taken outside it, from its base. So it costs no copy, and shares memory as in eager.
"""

from __future__ import annotations

import itertools
import operator
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._prims_common import is_non_overlapping_and_dense_or_false
from torch.fx import Graph, GraphModule, Node
from torch.utils._pytree import tree_leaves

from .._native import Error
from .decompose import DECOMPOSED
from .part import compile_part
from .serialise import SYMBOLIC, obstacle, value_of

# Is told of each node that is left to PyTorch, and why.
Leave = Callable[[Node, str], None]

# After so many nodes of one part have been refused, PyTorch gets all of it.
MAX_REFUSALS = 16

aten = torch.ops.aten

# The views that have each element of their base once.
REARRANGING = {aten.t.default, aten.permute.default, aten.view.default, aten._unsafe_view.default}


def split(module: GraphModule, leave: Leave) -> GraphModule:
    parts: dict[Node, _Part] = {}
    calls = [node for node in module.graph.nodes if node.op == "call_function"]
    # A node with several results and the nodes that pick them must stay together.
    calls = [own for node in calls if _producer(node) is node for own in (node, *_items(node))]
    left = {node for node in calls if _producer(node) is node and _is_left(node, leave)}
    for is_left, nodes in itertools.groupby(calls, lambda node: _producer(node) in left):
        if not is_left:
            parts |= {part.nodes[0]: part for part in _compiled(list(nodes), leave, MAX_REFUSALS)}

    graph = Graph()
    outside: dict[Node, Node] = {}
    inside = {node for part in parts.values() for node in part.nodes}

    def fetch(node: Node) -> Node:
        if node not in outside:
            outside[node] = graph.node_copy(node, fetch)
        return outside[node]

    for node in (*module.graph.find_nodes(op="placeholder"), *calls, module.graph.output_node()):
        if node not in inside:
            fetch(node)
        elif (part := parts.get(node)) and part.outputs:
            results = graph.call_function(part.function, tuple(map(fetch, part.inputs)))
            for position, output in enumerate(part.outputs):
                outside[output] = graph.call_function(operator.getitem, (results, position))
    return GraphModule(module, graph)


def _producer(node: Node) -> Node:
    return _producer(node.args[0]) if node.target is operator.getitem else node


def _items(node: Node) -> list[Node]:
    return [own for user in node.users if user.target is operator.getitem for own in (user, *_items(user))]


def _is_left(node: Node, leave: Leave) -> bool:
    cause = obstacle(node)
    values = tree_leaves([value_of(own) for own in (node, *node.all_input_nodes)])
    if any(isinstance(value, torch.Tensor) and value.device.type != "cpu" for value in values):
        cause = "it is not on the CPU"
    if isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable:
        cause = cause if DECOMPOSED in node.meta else "it writes in place"
    if cause:
        leave(node, cause)
    return cause is not None


def is_view(node: Node) -> bool:
    node = _producer(node)
    if node.target is aten.as_strided.default:
        # It reads its base's memory, and ours has the traced layout only if that has no gaps.
        base = node.args[0]
        return base.op != "call_function" or is_view(base) or is_non_overlapping_and_dense_or_false(value_of(base))
    return getattr(node.target, "is_view", False) or node.target is aten._unsafe_view.default


def _stands_for_its_base(node: Node, members: set[Node]) -> bool:
    """Whether a view is all of a result that nothing else reads. It can then be the result, which spares PyTorch a call."""
    while node.target in REARRANGING and node in members and len(node.args[0].users) == 1:
        node = node.args[0]
    return node in members and not is_view(node) and is_non_overlapping_and_dense_or_false(value_of(node))


class _Part:
    def __init__(self, nodes: list[Node]) -> None:
        self.nodes = nodes
        members = set(nodes)
        # Views are computed wherever they are needed, so one that only leaves is no work of ours.
        leaving = {node for node in nodes if not members.issuperset(node.users)}
        results = {node for node in leaving if node.target in REARRANGING and _stands_for_its_base(node, members)}
        work = results | {node for node in nodes if not is_view(node)}
        for node in reversed(nodes):
            if node in leaving and node not in work:
                leaving.update(node.all_input_nodes)
        self.outputs = [node for node in nodes if node in leaving and node in work and _is_value(node)]
        for node in reversed(nodes):
            if node in work:
                work.update(members.intersection(node.all_input_nodes))
        self.work = [node for node in nodes if node in work]
        sources = dict.fromkeys(source for node in self.work for source in node.all_input_nodes)
        self.inputs = [source for source in sources if source not in members and _is_value(source)]
        self.function: Callable[..., Any] | None = None


def _is_value(node: Node) -> bool:
    return isinstance(value_of(node), (torch.Tensor, *SYMBOLIC))


def _compiled(nodes: list[Node], leave: Leave, refusals: int) -> Iterator[_Part]:
    """The parts that these nodes make, around any that the reader refuses."""
    part = _Part(nodes)
    try:
        part.function = compile_part(part.work, part.inputs, part.outputs) if part.outputs else None
    except Error as error:
        named = re.search(r'node "([^".]+)', str(error))
        refused = next((_producer(node) for node in nodes if named and node.name == named[1]), None)
        leave(refused or nodes[0], str(error))
        if refused in nodes and refusals > 0:
            at = nodes.index(refused)
            for rest in (nodes[:at], [node for node in nodes[at:] if _producer(node) is not refused]):
                yield from _compiled(rest, leave, refusals - 1) if rest else ()
        return
    yield part
