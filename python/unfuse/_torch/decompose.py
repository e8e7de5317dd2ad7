"""Ops that the reader lacks, spelt out by PyTorch's own decompositions.

Each node is decomposed by itself. Tracing a whole graph again would lose its `no_grad` blocks and its `detach` calls.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch.fx import GraphModule, Node, map_arg
from torch.fx.experimental.proxy_tensor import make_fx

from .serialise import has_rule, obstacle, subgraphs, value_of

# Marks the nodes of a decomposition, which may write in place to values of their own.
DECOMPOSED = "unfuse_decomposed"


@functools.cache
def _table() -> dict[Any, Callable[..., Any]]:
    return {op: decomposition for op, decomposition in decomposition_table.items() if not has_rule(op)}


def decompose_rare_ops(module: GraphModule, may_write: bool = False) -> None:
    """Replaces each op that has no rule, if its decomposition has rules throughout."""
    for node in [node for node in module.graph.nodes if node.op == "call_function"]:
        for inner in subgraphs(node):
            decompose_rare_ops(inner, may_write)
        if has_rule(node.target) or not isinstance(node.target, torch._ops.OpOverload):
            continue
        if (may_write or not node.target._schema.is_mutable) and (traced := _traced(node)):
            _replace(node, traced)
    module.recompile()


def _traced(node: Node) -> GraphModule | None:
    sources = node.all_input_nodes

    def call(*values: Any) -> Any:
        args, kwargs = map_arg((node.args, node.kwargs), dict(zip(sources, values, strict=True)).__getitem__)
        return node.target(*args, **kwargs)

    values = [value_of(source) for source in sources]
    mode = detect_fake_mode([value_of(node), *values])
    if mode is None:
        return None
    try:
        with mode, enable_python_dispatcher(), torch.no_grad(), torch.autocast("cpu", enabled=False):
            traced = make_fx(call, _table())(*values)
    except Exception:  # noqa: BLE001
        # The op is then refused by its own name, which says more than this failure does.
        return None
    traced.graph.eliminate_dead_code()
    nodes = [own for own in traced.graph.nodes if own.op not in ("placeholder", "output")]
    return traced if all(own.op == "call_function" and not obstacle(own) for own in nodes) else None


def _replace(node: Node, traced: GraphModule) -> None:
    graph = node.graph
    copies = dict(zip(traced.graph.find_nodes(op="placeholder"), node.all_input_nodes, strict=True))
    given = set(copies.values())
    with graph.inserting_before(node):
        results = graph.graph_copy(traced.graph, copies)
    for copy in set(copies.values()) - given:
        copy.meta |= {"stack_trace": node.meta.get("stack_trace"), DECOMPOSED: True}
    if isinstance(results, list | tuple):
        for item in list(node.users):
            item.replace_all_uses_with(results[item.args[1]])
            graph.erase_node(item)
    else:
        node.replace_all_uses_with(results)
    graph.erase_node(node)
