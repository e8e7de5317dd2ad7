"""The back ends `unfuse` and `unfuse_strict` of `torch.compile`.

AOTAutograd makes a functional forward and backward graph. So PyTorch answers for the meaning of custom gradients, hooks,
checkpoints and writes to inputs.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch.fx import GraphModule, Node

from .. import _native
from .decompose import decompose_rare_ops
from .partition import partition
from .split import Leave, split

_native.share_threads_with(Path(torch.__file__).parent / "lib" / "libtorch_cpu.so")

_reported: set[Any] = set()


def lenient(module: GraphModule, example_inputs: Sequence[Any], **_inductor_modes: Any) -> Callable[..., Any]:
    """Leaves to PyTorch what it cannot lower, and says so once for each op."""
    return _compile(module, example_inputs, _warn)


def strict(module: GraphModule, example_inputs: Sequence[Any], **_inductor_modes: Any) -> Callable[..., Any]:
    """Raises `unfuse.Error` at what it cannot lower."""
    return _compile(module, example_inputs, _refuse)


def _warn(node: Node, cause: str) -> None:
    if node.target not in _reported:
        _reported.add(node.target)
        warnings.warn(f"unfuse leaves {node.target} to PyTorch: {cause.splitlines()[0]}", stacklevel=1)


def _refuse(node: Node, cause: str) -> None:
    raise _native.Error(f'cannot lower {node.target}: {cause}\nhelp: backend="unfuse" leaves it to PyTorch')


def _compile(module: GraphModule, example_inputs: Sequence[Any], leave: Leave) -> Callable[..., Any]:
    def compile_graph(graph: GraphModule, _inputs: Sequence[Any]) -> Callable[..., Any]:
        return make_boxed_func(split(graph, leave).forward)

    def compile_inference(graph: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        decompose_rare_ops(graph)
        return compile_graph(graph, inputs)

    compilers = {"fw_compiler": compile_graph, "bw_compiler": compile_graph, "inference_compiler": compile_inference}
    return aot_autograd(partition_fn=partition, **compilers)(module, example_inputs)
