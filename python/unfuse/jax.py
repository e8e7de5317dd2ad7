"""Programs as JAX functions. XLA gets their StableHLO inline, so it fuses and shards them like any other code."""

from collections.abc import Mapping, Sequence
from functools import cache, partial
from typing import Any, Protocol

import jax
import numpy as np
from jax import numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.typing import ArrayLike
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import func, stablehlo

from ._native import Error, Program

__all__ = ["Function", "function"]

_Shapes = tuple[tuple[int, ...], ...]
_Arrays = Sequence[jax.Array]


class Function(Protocol):
    """Takes and returns arrays by name. A program that draws random numbers also needs an integer `seed`."""

    def __call__(self, inputs: Mapping[str, ArrayLike], *, seed: ArrayLike | None = None) -> dict[str, jax.Array]: ...


def function(program: Program) -> Function:
    """The program as a function that works inside `jax.jit` and `jax.grad`, at the shapes that it is called with.

    Without `jax_enable_x64`, its 64-bit inputs and outputs are 32-bit arrays, as everywhere in JAX.
    """
    callee = _Callee(program)

    def call(inputs: Mapping[str, ArrayLike], *, seed: ArrayLike | None = None) -> dict[str, jax.Array]:
        arrays = [_checked(name, dtype, inputs) for name, (dtype, _) in program.inputs.items()]
        if seed is None and callee.draws(_shapes_of(arrays)):
            raise Error("the program draws random numbers, so it needs a seed")
        results = _apply(callee, arrays, jnp.asarray(0 if seed is None else seed, _jax_dtype("uint64")))
        return dict(zip(program.outputs, results, strict=True))

    return call


class _Callee:
    """A program, with what is derived from it for each set of shapes."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.lowered = cache(self._lowered)
        self.gradient = cache(self._gradient)

    def draws(self, shapes: _Shapes) -> bool:
        return "random" in self.lowered(shapes).op_counts()

    def _lowered(self, shapes: _Shapes) -> Program:
        return self.program.lower(shapes=dict(zip(self.program.inputs, shapes, strict=True)))

    def _gradient(self, shapes: _Shapes) -> "_Callee":
        fixed = self.program.specialize(shapes=dict(zip(self.program.inputs, shapes, strict=True)))
        return _Callee(fixed.grad(wrt=[name for name, (dtype, _) in fixed.inputs.items() if _is_float(dtype)]))


def _jax_dtype(name: str) -> np.dtype[Any]:
    return np.dtype(jax.dtypes.canonicalize_dtype(name))


def _is_float(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jnp.floating)


def _shapes_of(arrays: Sequence[Any]) -> _Shapes:
    return tuple(array.shape for array in arrays)


def _checked(name: str, dtype: str, inputs: Mapping[str, ArrayLike]) -> jax.Array:
    if name not in inputs:
        raise Error(f"the input {name!r} is not given")
    array = jnp.asarray(inputs[name])
    if array.dtype != _jax_dtype(dtype):
        raise Error(f"input {name!r} must be {dtype}, but it is {array.dtype}")
    return array


@partial(jax.jit, static_argnums=0)
def _bind(callee: _Callee, arrays: _Arrays, seed: jax.Array) -> _Arrays:
    return list(_call.bind(*arrays, seed, callee=callee))


def _forward(callee: _Callee, arrays: _Arrays, seed: jax.Array) -> tuple[_Arrays, tuple[_Arrays, jax.Array]]:
    return _apply(callee, arrays, seed), (arrays, seed)


def _backward(callee: _Callee, saved: tuple[_Arrays, jax.Array], cotangents: _Arrays) -> tuple[list[Any], None]:
    """The gradient program computes the forward pass again, and XLA merges the two."""
    arrays, seed = saved
    given = [cotangent for cotangent in cotangents if _is_float(cotangent.dtype)]
    gradients = iter(_apply(callee.gradient(_shapes_of(arrays)), [*arrays, *given], seed)[len(cotangents) :])
    return [next(gradients) if _is_float(array.dtype) else None for array in arrays], None


_apply = jax.custom_vjp(_bind, nondiff_argnums=(0,))
_apply.defvjp(_forward, _backward)


def _result_types(*operands: Any, callee: _Callee) -> list[jax.core.ShapedArray]:
    outputs = callee.lowered(_shapes_of(operands[:-1])).outputs
    for name, (_, shape) in outputs.items():
        if any(isinstance(size, str) for size in shape):
            raise Error(f"XLA needs fixed sizes, but those of {name!r} depend on data, such as an input's elements")
    return [jax.core.ShapedArray(shape, _jax_dtype(dtype)) for dtype, shape in outputs.values()]


def _emit(context: mlir.LoweringRuleContext, *operands: ir.Value, callee: _Callee) -> list[ir.Value]:
    def converted(value: ir.Value, to: ir.Type) -> ir.Value:
        return value if value.type == to else stablehlo.convert(to, value)

    module = ir.Module.parse(callee.lowered(_shapes_of(context.avals_in[:-1])).to_stablehlo())
    signature = ir.SymbolTable(module.operation)["main"].type
    outer = context.module_context
    name = mlir.merge_mlir_modules(outer.module, "unfuse", module, dst_symtab=outer.symbol_table)
    # The seed comes last, and `@main` takes it only if it draws.
    arguments = [converted(operand, to) for operand, to in zip(operands, signature.inputs, strict=False)]
    results = func.CallOp(signature.results, ir.FlatSymbolRefAttr.get(name), arguments).results
    types = [ir.RankedTensorType.get(aval.shape, mlir.dtype_to_ir_type(aval.dtype)) for aval in context.avals_out]
    return [converted(result, to) for result, to in zip(results, types, strict=True)]


_call = Primitive("unfuse")
_call.multiple_results = True
_call.def_abstract_eval(_result_types)
mlir.register_lowering(_call, _emit)
