"""What the forward graph saves for the backward one, and in which order of axes."""

from __future__ import annotations

from typing import Any

import torch
from torch._functorch import config
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.fx import Graph, GraphModule

from .decompose import decompose_rare_ops
from .part import ORDER
from .serialise import obstacle, value_of
from .split import is_view

aten = torch.ops.aten

# Views and elementwise ops fuse into their readers here, so computing them again costs less than saving them.
RECOMPUTATION = {
    "recompute_views": True,
    "ban_recompute_materialized_backward": False,
    "ban_recompute_used_far_apart": False,
    "ban_recompute_long_fusible_chains": False,
}

IMAGE_GRADIENTS = {
    aten.convolution_backward.default,
    aten.max_pool2d_with_indices_backward.default,
    aten.native_batch_norm_backward.default,
    aten.threshold_backward.default,
}


def partition(joint: GraphModule, *args: Any, num_fwd_outputs: int, **kwargs: Any) -> tuple[GraphModule, GraphModule]:
    _expose_views(joint.graph)
    with config.patch(RECOMPUTATION):
        halves = min_cut_rematerialization_partition(joint, *args, num_fwd_outputs=num_fwd_outputs, **kwargs)
    forward, backward = halves
    # Now, while their guards on sizes still count.
    decompose_rare_ops(forward)
    decompose_rare_ops(backward)
    # An op that is left to PyTorch must see the strides that it was traced with.
    if not any(obstacle(node) for half in halves for node in half.graph.nodes if node.op == "call_function"):
        _save_channels_last(forward.graph, backward.graph, num_fwd_outputs)
    return forward, backward


def _expose_views(joint: Graph) -> None:
    """The partitioner takes `transpose` for no view, and cannot see through `detach`, which does nothing here."""
    for node in joint.find_nodes(op="call_function", target=aten.transpose.int):
        source, first, second = node.args
        if order := list(range(value_of(source).dim())):
            order[first], order[second] = order[second], order[first]
        node.target, node.args = aten.permute.default, (source, order)
    for node in joint.find_nodes(op="call_function", target=aten.detach.default):
        node.replace_all_uses_with(node.args[0], lambda user: user.op != "output")
        if not node.users:
            joint.erase_node(node)


def _save_channels_last(forward: Graph, backward: Graph, user_outputs: int) -> None:
    """Convolutions work with the channels last, and nobody else sees what is saved."""
    outputs = forward.output_node().args[0]
    takers = {node.name: node for node in backward.find_nodes(op="placeholder")}
    for saved in outputs[user_outputs:]:
        taker = takers.get(saved.name)
        is_private = saved.op == "call_function" and saved not in outputs[:user_outputs]
        is_viewed = any(map(is_view, (saved, *saved.users)))
        is_image = taker is not None and IMAGE_GRADIENTS.issuperset(user.target for user in taker.users)
        if taker and is_private and not is_viewed and is_image and value_of(saved).dim() == 4:
            for node in (saved, taker):
                node.meta[ORDER] = [0, 2, 3, 1]
