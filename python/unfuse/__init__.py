"""Lower tensor programs to 50 primitives, derive their gradients, and run them fast.

>>> import numpy as np, unfuse
>>> program = unfuse.parse("fn main(x: f32[n]) { y = relu6(x) return y }").grad()
>>> program.run({"x": np.float32([-1, 2, 9]), "grad_y": np.ones(3, np.float32)})["grad_x"]
array([0., 1., 0.], dtype=float32)
"""

from __future__ import annotations

import functools
import importlib
import os
from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from types import MappingProxyType, ModuleType
from typing import TYPE_CHECKING, Any

from . import _native
from ._native import Error, Node, Program, Region, Size, Target, load_tensors, parse, save_tensors

if TYPE_CHECKING:
    import onnx
    import torch
    from numpy.typing import ArrayLike

__all__ = [
    "Error",
    "Node",
    "Program",
    "Region",
    "Size",
    "Target",
    "from_torch",
    "load",
    "load_tensors",
    "parse",
    "save_tensors",
]
__version__ = _native.VERSION


@functools.cache
def _finish_first_use() -> None:
    """The bindings to NumPy set themselves up at their first use, under locks that a forked child must not inherit."""
    parse("fn main(x: f64[]) { return x }").run(MappingProxyType({"x": 0.0}))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_finish_first_use)


def load(
    source: str | PathLike[str] | bytes | onnx.ModelProto,
    *,
    keep: Sequence[str] = (),
    dims: dict[str, int] | None = None,
    shapes: dict[str, Sequence[int]] | None = None,
    values: Mapping[str, ArrayLike] | None = None,
) -> Program:
    """Read a `.onnx`, `.pt2`, Paddle `.json` or `.uf` file, or an ONNX model that is in memory with all of its weights.

    `keep` names ops that unfuse does not know and should pass through. `dims` and `shapes` fix sizes from the start.
    An input in `values` becomes a constant, as one that gives an axis must.
    """
    if hasattr(source, "SerializeToString"):
        return _native.load(source.SerializeToString(), keep, dims, shapes, values)
    return _native.load(source, keep, dims, shapes, values)


def from_torch(module: torch.nn.Module | Callable[..., Any], example_inputs: Any, **export_options: Any) -> Program:
    """Read a PyTorch module or a function through `torch.export`.

    `example_inputs` is a tensor, a sequence of them, or a dict of keyword arguments. The inputs are named as the
    parameters of `forward`, and the weights as in `state_dict`. The options are `dynamic_shapes` or `dynamic_axes`,
    `input_names` and `output_names`, as `torch.onnx.export` takes them.
    """
    from ._torch import export

    return export.read(module, example_inputs, **export_options)


def __getattr__(name: str) -> ModuleType:
    """`unfuse.jax` needs JAX, so it is imported when it is first used."""
    if name == "jax":
        return importlib.import_module(".jax", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
