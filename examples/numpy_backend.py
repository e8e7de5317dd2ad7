"""A whole back end: every primitive in NumPy. It runs any model that unfuse reads, forward and backward."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Axes = tuple[int, ...]
Kernel = Callable[..., Any]

COMBINE: dict[str, Any] = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}
COMPARE = {"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal}
BITWISE = {
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "shl": np.left_shift,
    "shr": np.right_shift,
}
HALVES = ("float16", "bfloat16")


def is_integer(dtype: Any) -> bool:
    return np.dtype(dtype).kind in "iu"


def widened(x: Array) -> Array:
    return x.astype(np.float32) if x.dtype.name in HALVES else x


def rounded_once(kernel: Kernel) -> Kernel:
    """Halves are computed in f32, and the result has the dtype of the first operand."""
    return lambda *operands, **named: np.asarray(kernel(*map(widened, operands), **named)).astype(operands[0].dtype)


def product(kernel: Kernel) -> Kernel:
    """Bytes give i32, in `conv` always and in `dot` if it is `wide`."""
    return lambda *pair, wide=True, **named: rounded_once(kernel)(
        *(x.astype(np.int32) if wide and x.itemsize == 1 else x for x in pair), **named
    )


def random(dtype: str, shape: Axes, stream: int, seed: int) -> Array:
    def mix(z: Array) -> Array:  # SplitMix64
        z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9
        z = (z ^ (z >> 27)) * 0x94D049BB133111EB
        return z ^ (z >> 31)

    golden = np.array([0x9E3779B97F4A7C15], np.uint64)
    key = mix(mix(np.array([seed], np.uint64)) + golden * (stream + 1))
    words = mix(key + golden * np.arange(1, math.prod(shape) + 1, dtype=np.uint64))
    bits = 24 if dtype == "float32" else 53
    return ((words >> (64 - bits)) / 2.0**bits).astype(dtype).reshape(shape)


def cast(x: Array, to: str) -> Array:
    if is_integer(to) and x.dtype.kind not in "biu":
        x = np.nan_to_num(x.astype(np.float64))
        low, high = np.array([np.iinfo(to).min, np.iinfo(to).max], to)
        return np.where(x >= high, high, np.where(x <= low, low, x.astype(to)))
    return (x.astype(np.float32) if to in HALVES else widened(x)).astype(to)


def rem(a: Array, b: Array) -> Array:
    return np.where(b == 0, a, np.fmod(a, b)) if is_integer(a.dtype) else np.fmod(a, b)


def div(a: Array, b: Array) -> Array:
    return (a - rem(a, b)) // b if is_integer(a.dtype) else a / b


def power(a: Array, b: Array) -> Array:
    if not is_integer(a.dtype):
        return a**b
    return np.where(b < 0, np.where(abs(a) == 1, a ** (b & 1), 0), a ** np.maximum(b, 0))


def broadcast(x: Array, shape: Axes, axes: Axes) -> Array:
    return np.broadcast_to(np.expand_dims(x, tuple(a for a in range(len(shape)) if a not in axes)), shape)


def window(x: Array, starts: Axes, shape: Axes, steps: Axes) -> Array:
    return x[tuple(slice(start, start + n * step, step) for start, n, step in zip(starts, shape, steps, strict=True))]


def pad(x: Array, value: Array, low: Axes, high: Axes) -> Array:
    y = np.full([sum(sizes) for sizes in zip(low, x.shape, high, strict=True)], value)
    window(y, low, x.shape, (1,) * x.ndim)[...] = x
    return y


def places(x: Array, indices: Array, axis: int, batch: int) -> tuple[Array, ...]:
    """NumPy's index of `x[b, a, indices[b, i], r]`, in the shape `[b, a, i, r]`."""
    if ((indices < 0) | (indices >= x.shape[axis])).any():
        raise IndexError(f"an index is out of range for a size of {x.shape[axis]}")
    leading = np.indices(x.shape[:axis] + indices.shape[batch:], sparse=True)[:axis]
    return *leading, np.expand_dims(indices, tuple(range(batch, axis)))


def scatter(x: Array, indices: Array, updates: Array, axis: int, batch: int, op: str | None) -> Array:
    y = x.copy()
    if op is None:
        y[places(x, indices, axis, batch)] = updates
    else:
        COMBINE[op].at(y, places(x, indices, axis, batch), updates)
    return y


def reduce(x: Array, op: str, axes: Axes) -> Array:
    ends: Any = (False, True) if x.dtype == bool else (-np.inf, np.inf)
    lowest, highest = (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max) if is_integer(x.dtype) else ends
    return COMBINE[op].reduce(x, axes, x.dtype, initial={"sum": 0, "prod": 1, "max": lowest, "min": highest}[op])


def scan(*operands: Array, op: str, axis: int) -> Array:
    if op != "linear":
        return (COMBINE | {"logsumexp": np.logaddexp})[op].accumulate(operands[0], axis, operands[0].dtype)
    a, y = (np.moveaxis(x, axis, 0).copy() for x in operands)
    for i in range(1, len(y)):
        y[i] += a[i] * y[i - 1]
    return np.moveaxis(y, 0, axis)


def dot(a: Array, b: Array, batch: tuple[Axes, Axes], contract: tuple[Axes, Axes]) -> Array:
    def matrices(x: Array, side: int) -> tuple[Array, list[int]]:
        free = [axis for axis in range(x.ndim) if axis not in batch[side] + contract[side]]
        sizes = [math.prod(x.shape[axis] for axis in axes) for axes in (batch[side], free, contract[side])]
        return x.transpose(*batch[side], *free, *contract[side]).reshape(sizes), [x.shape[axis] for axis in free]

    (left, rows), (right, columns) = matrices(a, 0), matrices(b, 1)
    return (left @ right.swapaxes(1, 2)).reshape([a.shape[axis] for axis in batch[0]] + rows + columns)


def conv(a: Array, b: Array, role: str, size: Axes, strides: Axes, dilations: Axes, pads: Axes, groups: int) -> Array:
    """Each tap of the kernel pairs a window of x with one of y. `role` says which tensor is summed from the others."""
    channels = {"output": b.shape[0], "input": b.shape[1] * groups, "filter": a.shape[1] // groups}[role]
    result = np.zeros((b.shape[1] if role == "filter" else a.shape[0], channels, *size), a.dtype)
    x, w, y = {"output": (a, b, result), "input": (result, b, a), "filter": (a, result, b)}[role]
    x, y = (t.reshape(len(t), groups, t.shape[1] // groups, *t.shape[2:]) for t in (x, y))
    w = w.reshape(groups, len(w) // groups, *w.shape[1:])
    for tap in np.ndindex(w.shape[3:]):
        read = [
            np.arange(n) * s + k * d - p
            for n, s, k, d, p in zip(y.shape[3:], strides, tap, dilations, pads, strict=True)
        ]
        inside = [np.flatnonzero((at >= 0) & (at < n)) for at, n in zip(read, x.shape[3:], strict=True)]
        i: Any = (..., *np.ix_(*map(np.take, read, inside)))
        o: Any = (..., *np.ix_(*inside))
        k = (..., *tap)
        if role == "output":
            y[o] += np.einsum("ngc...,gmc->ngm...", x[i], w[k])
        elif role == "input":
            x[i] += np.einsum("ngm...,gmc->ngc...", y[o], w[k])
        else:
            w[k] = np.einsum("ngm...,ngc...->gmc...", y[o], x[i]).sum(tuple(range(3, x.ndim)))
    return result


AS_IN_NUMPY = ("abs", "sign", "floor", "exp", "expm1", "log", "log1p", "sqrt", "sin", "cos", "tanh", "add")
ARITHMETIC: dict[str, Kernel] = {
    **{name: getattr(np, name) for name in AS_IN_NUMPY},
    **{kernel.__name__: kernel for kernel in (div, rem, scatter, reduce, scan)},
    "neg": np.negative,
    "round": np.rint,
    "sub": np.subtract,
    "mul": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
    "pow": power,
    "atan2": np.arctan2,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "erf": np.vectorize(math.erf, otypes=[np.float64]),
    "mean": lambda x, axes: x.sum(axes) / math.prod(x.shape[axis] for axis in axes),
}
OTHERS: dict[str, Kernel] = {
    **{kernel.__name__: kernel for kernel in (random, cast, broadcast, pad)},
    **{kernel.__name__: product(kernel) for kernel in (dot, conv)},
    "select": np.where,
    "slice": window,
    "iota": lambda len: np.arange(len, dtype=np.int64),
    "dim": lambda values, shape: np.array(values, np.int64).reshape(shape),
    "not": np.invert,
    "bitcast": lambda x, to: x.view(to),
    "compare": lambda a, b, op: COMPARE[op](widened(a), widened(b)),
    "bitwise": lambda a, b, op: BITWISE[op](a, b),
    "reshape": lambda x, shape: x.reshape(shape),
    "transpose": lambda x, axes: x.transpose(axes),
    "concat": lambda *parts, axis: np.concatenate(parts, axis),
    "reverse": lambda x, axes: np.flip(x, axes),
    "gather": lambda x, indices, axis, batch: x[places(x, indices, axis, batch)],
    "argmax": lambda x, axis: widened(x).argmax(axis).astype(np.int64),
    "argsort": lambda x, axis: widened(x).argsort(axis, kind="stable").astype(np.int64),
}
KERNELS = {op: rounded_once(kernel) for op, kernel in ARITHMETIC.items()} | OTHERS
np.seterr(all="ignore")  # Overflow, NaN and division by zero are results here, not faults.
