"""A run of nodes as one program, which PyTorch calls like any other function."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Node

from .. import _native
from .serialise import Json, Writer, in_example, program, value_of

PERMUTE = "torch.ops.aten.permute.default"

# The key under which a node has another order than the traced one.
ORDER = "unfuse_order"


def memory_order(node: Node) -> list[int]:
    """A tensor's axes from the outermost in memory. Those whose place does not matter stay where they are."""
    value = value_of(node)
    if ORDER in node.meta or not isinstance(value, torch.Tensor):
        return node.meta.get(ORDER, [])
    order = list(range(value.dim()))
    strides = {axis: in_example(value.stride(axis)) for axis in order if in_example(value.shape[axis]) != 1}
    known = {axis: stride for axis, stride in strides.items() if stride}
    if len(known) == len(strides):
        for place, axis in zip(known, sorted(known, key=lambda axis: -known[axis]), strict=True):
            order[place] = axis
    return order


def compile_part(nodes: Sequence[Node], inputs: Sequence[Node], outputs: Sequence[Node]) -> Callable[..., list[Any]]:
    """The program takes and gives each tensor with its axes in memory order, so that none is copied on the way."""
    input_orders, output_orders = ([memory_order(node) for node in ends] for ends in (inputs, outputs))
    writer = Writer()
    taken = [_enter(writer, node, order) for node, order in zip(inputs, input_orders, strict=True)]
    for node in nodes:
        writer.call(node)
    given = [_leave(writer, node, order) for node, order in zip(outputs, output_orders, strict=True)]
    signature: Json = {
        "input_specs": [{"user_input": {}}] * len(taken),
        "output_specs": [{"user_output": {}}] * len(given),
    }
    lowered = _native.from_aten(program(writer.graph(taken, given), signature), {}).lower()
    if len(lowered.outputs) > len(outputs):
        raise _native.Error("it writes to a tensor that PyTorch holds")

    run = _native.TorchCall(lowered, input_orders, output_orders).run
    is_random = "random" in lowered.op_counts()
    numbers = [at for at, node in enumerate(outputs) if not isinstance(value_of(node), torch.Tensor)]

    def unfused(*arguments: Any) -> list[Any]:
        # Drawn from PyTorch's generator, so that `torch.manual_seed` decides it.
        seed = int(torch.randint(2**62, (), device="cpu")) if is_random else 0
        results = run(arguments, seed, torch.get_num_threads())
        for at in numbers:
            results[at] = results[at].item()
        return results

    return unfused


def _enter(writer: Writer, node: Node, order: list[int]) -> Json:
    if order == sorted(order):
        return writer.define(node.name, value_of(node))
    stored = writer.define(f"{node.name}.stored", value_of(node), order)
    back = writer.argument([order.index(axis) for axis in sorted(order)])
    writer.add(node.name, PERMUTE, [("self", stored), ("dims", back)], [writer.define(node.name, value_of(node))])
    return stored


def _leave(writer: Writer, node: Node, order: list[int]) -> Json:
    if order == sorted(order):
        return writer.argument(node)
    stored = writer.define(f"{node.name}.stored", value_of(node), order)
    writer.add(node.name, PERMUTE, [("self", writer.argument(node)), ("dims", writer.argument(order))], [stored])
    return stored
