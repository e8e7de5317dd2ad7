#!/usr/bin/env python3
"""Compare `lower` with ONNX Runtime on that runtime's own ops, over their attributes and optional inputs.

Each case is one node. It is run with fixed sizes and with dynamic ones, and its export is run by ONNX Runtime.
Where the runtime has no CPU kernel, the expected values come from other nodes of it, or from NumPy.
Needs onnx, onnxruntime, ml_dtypes and safetensors.
"""

import argparse
import itertools
import math
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper, numpy_helper
from safetensors.numpy import load_file, save_file

Array = Any
Cases = Iterator["Case"]

# A size of an input that has one of these values is dynamic.
B, S, PAST = 3, 5, 7
NAMES = {B: "batch", S: "new", PAST: "past", PAST + S: "total"}
HEADS, WIDTH = 4, 16
HIDDEN = HEADS * WIDTH

rng = np.random.default_rng(0)


@dataclass
class Stored:
    """An initializer."""

    value: Array


@dataclass
class Case:
    op: str
    inputs: list[Any]
    attributes: dict[str, Any]
    # A letter for each output: y if it is wanted.
    outputs: str = "y"
    expected: list[Array] | None = None
    # Keeps the specified part of an output, given its position.
    specified: Callable[[int, Array], Array] = lambda _, y: y
    # Of the largest expected value. An integer result may be one step off.
    tolerance: float = 2e-5

    def __str__(self) -> str:
        values = (getattr(x, "value", x) for x in self.inputs)
        operands = ", ".join("_" if x is None else f"{x.dtype}{list(x.shape)}" for x in values)
        return f"{self.op}({operands}; {self.attributes})"

    def feeds(self) -> dict[str, Array]:
        return {f"x{i}": x.copy() for i, x in enumerate(self.inputs) if isinstance(x, np.ndarray)}

    def model(self, names: dict[int, str]) -> onnx.ModelProto:
        operands = ["" if x is None else f"x{i}" for i, x in enumerate(self.inputs)]
        results = [f"y{i}" if wanted == "y" else "" for i, wanted in enumerate(self.outputs)]
        domain, _, op = self.op.rpartition(":") if ":" in self.op else ("com.microsoft", "", self.op)
        node = helper.make_node(op, operands, results, domain=domain, **self.attributes)
        inputs = [
            helper.make_tensor_value_info(
                name, helper.np_dtype_to_tensor_dtype(x.dtype), [names.get(n, n) for n in x.shape]
            )
            for name, x in self.feeds().items()
        ]
        stored = [numpy_helper.from_array(x.value, f"x{i}") for i, x in enumerate(self.inputs) if isinstance(x, Stored)]
        outputs = [helper.make_empty_tensor_value_info(name) for name in results if name]
        if op == "MultiHeadAttention" and len(outputs) == 4:  # its type cannot be inferred
            outputs[3] = helper.make_tensor_value_info("y3", onnx.TensorProto.FLOAT, None)
        opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(
            helper.make_graph([node], "case", inputs, outputs, stored), opset_imports=opsets, ir_version=10
        )

    def reference(self) -> list[Array]:
        return self.expected or run(self.model({}).SerializeToString(), self.feeds())


def case(op: str, *inputs: Any, **attributes: Any) -> Case:
    outputs = attributes.pop("outputs", "y")
    return Case(op, list(inputs), attributes, outputs)


def result(op: str, *inputs: Any, **attributes: Any) -> Array:
    return case(op, *inputs, **attributes).reference()[0]


def run(model: bytes | Path, feeds: dict[str, Array]) -> list[Array]:
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    return ort.InferenceSession(model, options).run(None, feeds)


def normal(*shape: int) -> Array:
    return np.array(rng.standard_normal(shape), np.float32)


def scales(*shape: int) -> Array:
    return np.array(rng.uniform(0.01, 0.03, shape), np.float32)


def codes(dtype: Any, *shape: int) -> Array:
    limits = ml_dtypes.iinfo(dtype)
    return np.array(rng.integers(limits.min, limits.max + 1, shape)).astype(dtype)


def factors(dtype: Any, *shape: int) -> Array:
    """Weights of 7 bits. With 8, ONNX Runtime's products saturate on AVX2."""
    return np.array(codes(dtype, *shape) // 2)


def below(limit: int, *shape: int) -> Array:
    return rng.integers(0, limit, shape).astype(np.int32)


def ints(*values: int) -> Array:
    return np.array(values, np.int32)


def halved(whole: Case) -> Case:
    def half(x: Any) -> Any:
        if isinstance(x, Stored):
            return Stored(half(x.value))
        return x.astype(np.float16) if x is not None and x.dtype == np.float32 else x

    return replace(whole, inputs=list(map(half, whole.inputs)), tolerance=5e-3)


def weights() -> Cases:
    for bits, depth, zeros in itertools.product([2, 4, 8], [96, 40], ["none", "packed", "floats"]):
        blocks = math.ceil(depth / 32)
        packed = Stored(codes(np.uint8, 6, math.ceil(blocks * bits / 8)))
        zero = {"none": None, "packed": packed, "floats": Stored(normal(6, blocks) + 2)}[zeros]
        operands = [normal(B, S, depth), Stored(codes(np.uint8, 6, blocks, 4 * bits)), Stored(scales(6, blocks)), zero]
        sizes = {"K": depth, "N": 6, "bits": bits, "block_size": 32}
        if (bits, zeros) != (8, "floats"):
            yield Case("MatMulNBits", [*operands, None, Stored(normal(6))], sizes)
        if bits == 4:
            yield halved(Case("MatMulNBits", operands, sizes))
            groups = Stored(below(blocks, depth))
            if zeros == "packed":  # the CPU kernel drops them beside g_idx
                zero = Stored(
                    np.stack([packed.value & 15, packed.value >> 4], 2).reshape(6, -1)[:, :blocks].astype(np.float32)
                )
            expected = Case("MatMulNBits", [*operands[:3], zero, groups], sizes).reference()
            yield Case("MatMulNBits", [*operands, groups], sizes, expected=expected)
    sizes = {"K": 32, "N": 6, "block_size": 16}
    yield Case("MatMulNBits", [normal(32), Stored(codes(np.uint8, 6, 2, 8)), Stored(scales(12))], sizes)
    yield Case("MatMulNBits", [normal(B, 32), codes(np.uint8, 0, 2, 8), scales(0, 2), None, None, normal(6)], sizes)
    for kind, (rows, depth) in itertools.product([0, 1], [(6, 32), (9, 11)]):
        stored = [Stored(codes(np.uint8, (rows * depth + 1) // 2)), Stored(scales(math.ceil(rows * depth / 16)))]
        sizes = {"K": depth, "N": rows, "block_size": 16, "quant_type": kind}
        product = Case("MatMulBnb4", [normal(B, S, depth), *stored], sizes)
        yield product
        # The CPU kernel ignores transB.
        matrix = Case("MatMulBnb4", [np.eye(depth, dtype=np.float32), *stored], sizes).reference()[0].T
        x = normal(B, rows)
        yield Case("MatMulBnb4", [x, *stored], sizes | {"transB": 0, "training_mode": 1}, expected=[x @ matrix])


def gathers() -> Cases:
    indices = rng.integers(-22, 22, (B, S))
    for bits, has_zeros in itertools.product([2, 4, 8], [False, True]):
        zero = Stored(codes(np.uint8, 20, math.ceil(3 * bits / 8))) if has_zeros else None
        data = Stored(codes(np.uint8, 20, 6 * bits))
        yield case("GatherBlockQuantized", data, indices, Stored(scales(20, 3)), zero, bits=bits, block_size=16)
    for dtype, axis, blocked in itertools.product([ml_dtypes.int4, ml_dtypes.uint4], [0, 1, -1], [0, 2]):
        shape = [20, 19, 34 if axis == 0 else 33]
        blocks = [math.ceil(size / 16) if at == blocked else size for at, size in enumerate(shape)]
        zero = Stored(codes(dtype, *blocks)) if axis != 1 else None
        axes = {"gather_axis": axis, "quantize_axis": blocked, "block_size": 16}
        yield Case("GatherBlockQuantized", [Stored(codes(dtype, *shape)), indices, Stored(scales(*blocks)), zero], axes)
    for dtype in [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2fnuz, ml_dtypes.float4_e2m1fn]:
        data = Stored(normal(20, 32).astype(dtype))
        yield case("GatherBlockQuantized", data, indices, Stored(scales(20, 2)), block_size=16)
        yield case("GatherBlockQuantized", data, indices, Stored(scales(1, 1)), block_size=0)


def grouped(batch: int, new: int, held: int | None, tokens: list[int], more: dict[int, Any], **options: Any) -> Case:
    """`more` has further inputs, by position."""
    past = [None if held is None else normal(batch, 2, held, WIDTH) for _ in range(2)]
    fresh = [normal(batch, new, heads * WIDTH) for heads in (HEADS, 2, 2)]
    given = dict(enumerate([*fresh, *past, ints(*tokens) - 1, ints(max(tokens))])) | more
    options = {"outputs": "yyy", "num_heads": HEADS, "kv_num_heads": 2} | options
    return case("GroupQueryAttention", *map(given.get, range(max(given) + 1)), **options)


def grouped_queries() -> Cases:
    steps: list[tuple[int, int, int | None, list[int]]] = [
        (B, S, None, [S] * B),
        (B, S, 0, [S, 2, 4]),
        (B, S, 20, [S] * B),
        (B, 1, PAST, [8, 3, 6]),
        (B, 1, 20, [8, 3, 6]),
        (1, S, PAST, [PAST + S]),
    ]
    tables = {7: Stored(normal(32, 8)), 8: Stored(normal(32, 8))}
    for step in steps:
        batch, new, _, tokens = step
        bias = normal(1, HEADS, new, max(tokens))
        yield grouped(*step, {})
        yield grouped(*step, {}, causal=0)
        yield grouped(*step, {0: normal(batch, new, 8 * WIDTH), 1: None, 2: None} | tables, do_rotary=1)
        yield halved(grouped(*step, tables, do_rotary=1, rotary_interleaved=1, scale=0.3))
        yield grouped(*step, tables | {9: rng.integers(0, 20, (batch, new))}, do_rotary=1)
        windowed = grouped(*step, {10: bias}, local_window_size=3, softcap=1.5)
        yield replace(windowed, specified=first_rows(tokens, tokens))
        yield grouped(*step, {11: normal(HEADS)})
        yield grouped(*step, {}, smooth_softmax=1)
        for stage in (1, 2):
            yield grouped(*step, {10: bias}, outputs="yyyy", qk_output=stage, softcap=1.5)
    for kind, bits in itertools.product(["PER_TENSOR", "PER_CHANNEL"], [8, 4]):
        past = [codes(np.int8 if bits == 8 else np.uint8, B, 2, PAST, WIDTH * bits // 8) for _ in range(2)]
        steps = [scales(*([1] if kind == "PER_TENSOR" else [1, 2, 1, WIDTH])) * (1 if bits == 8 else 16) for _ in past]
        more = dict(zip([3, 4, 12, 13], past + steps, strict=True))
        yield grouped(B, 1, PAST, [8] * B, more, k_quant_type=kind, v_quant_type=kind, kv_cache_bit_width=bits)
    for new, tokens in [(1, [PAST] * B), (S, [PAST])]:
        none = normal(len(tokens), 0, 2 * WIDTH)
        yield grouped(len(tokens), new, PAST, tokens, {1: none, 2: none} | tables, do_rotary=1)
    yield from special_caches(tables)
    plain = grouped(B, S, None, [S] * B, tables, do_rotary=1)
    norms = [normal(WIDTH), normal(WIDTH)]
    normed = [
        result(":SimplifiedLayerNormalization", x.reshape(-1, WIDTH), scale, epsilon=epsilon).reshape(x.shape)
        for x, scale, epsilon in zip(plain.inputs, norms, [0.1, 0.5], strict=False)
    ]
    yield Case(
        plain.op,
        [*plain.inputs, *[None] * 5, *norms],
        plain.attributes | {"qk_norm_epsilon": 0.1, "k_norm_epsilon": 0.5},
        "yyy",
        replace(plain, inputs=[*normed, *plain.inputs[2:]]).reference(),
    )


def first_rows(new: list[int], held: list[int]) -> Callable[[int, Array], Array]:
    """So many rows of each sequence's output, and of its caches."""

    def specified(position: int, y: Array) -> Array:
        return np.concatenate([y[b][..., :count, :].ravel() for b, count in enumerate(held if position else new)])

    return specified


def special_caches(tables: dict[int, Stored]) -> Cases:
    def resident(tokens: int) -> int:
        return tokens - 4 * math.ceil(max(tokens - PAST, 0) / 4)

    for positions in [None, rng.integers(0, 20, (B, S))]:
        chunks = grouped(B, S, 20, [9, 2, 6], tables | {9: positions, 16: ints(S, 2, 0)}, do_rotary=1)
        yield replace(chunks, specified=first_rows([S, 2, 0], [9, 2, 6]))
    for new, tokens, counts in [(1, [3, 8, 17], None), (S, [14], None), (9, [9], None), (S, [14, 2, 9], [S, 2, 3])]:
        more = tables | {10: normal(1, 1, new, max(tokens)), 16: counts and ints(*counts)}
        step = grouped(len(tokens), new, PAST, tokens, more, do_rotary=1, sliding_window_cache=1, local_window_size=4)
        yield replace(step, specified=first_rows(counts or [new] * len(tokens), list(map(resident, tokens))))


def masks(keys: int) -> list[Array]:
    ends = ints(keys, 2, 0)
    return [None, ends, np.concatenate([ends, ints(1, 1, 0)]), below(2, B, keys), below(2, B, S, keys)]


def attentions() -> Cases:
    x, matrix, bias = normal(B, S, 24), Stored(normal(24, 3 * HIDDEN) / 4), Stored(normal(3 * HIDDEN))
    for causal, held in itertools.product([0, 1], [0, PAST]):
        options = {"num_heads": HEADS, "unidirectional": causal, "mask_filter_value": -3.0}
        past = normal(2, B, HEADS, held, WIDTH) if held else None
        for mask in masks(held + S):
            added = None if held else normal(1, HEADS, S, S)
            yield Case("Attention", [x, matrix, bias, mask, past, added], options, "yy" if held else "y")
            quantized = [codes(np.uint8, B, S, 24), Stored(factors(np.int8, 24, 3 * HIDDEN)), bias, scales()]
            quantized += [
                Stored(scales(3 * HIDDEN) / 4),
                mask,
                codes(np.uint8),
                Stored(codes(np.int8, 3 * HIDDEN)),
                past,
            ]
            yield Case("QAttention", quantized, options, "yy")
            if mask is None or len(mask) == B:
                qkv = [normal(B, S, HIDDEN) for _ in range(3)]
                more = [bias, mask, normal(B, 1, S, held + S), *([None] * 2 if past is None else past)]
                yield Case("MultiHeadAttention", qkv + more, options | {"scale": 0.1}, "yyyy")
    yield case("Attention", x, matrix, bias, below(2, B, 1), num_heads=HEADS, mask_filter_value=-3.0)
    yield case("Attention", x, matrix, bias, num_heads=HEADS, qkv_hidden_sizes=[80, 80, 32], scale=0.2)
    square = below(2, B, 1, 9, 9)
    whole = case("Attention", x, matrix, bias, square[:, 0, :S, :S], num_heads=HEADS, mask_filter_value=-3.0)
    yield replace(whole, inputs=[x, matrix, bias, square], expected=whole.reference())
    buffer = normal(2, B, HEADS, 20, WIDTH)
    y, present = case(
        "Attention", x, matrix, bias, None, buffer[..., :PAST, :], outputs="yy", num_heads=HEADS
    ).reference()
    options = {"num_heads": HEADS, "past_present_share_buffer": 1}
    present = np.concatenate([present, buffer[..., PAST + S :, :]], 3)
    yield Case("Attention", [x, matrix, bias, None, buffer, None, ints(PAST)], options, "yy", [y, present])

    angles = np.arange(S)[:, None] / 10000 ** (np.arange(4) / 4)
    tables = [np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)]
    q, k, v = np.split(x @ matrix.value + bias.value, 3, -1)
    options = {"num_heads": HEADS, "rotary_embedding_dim": 8}
    q, k = (result("RotaryEmbedding", part, np.zeros(1, np.int64), *tables, **options) for part in (q, k))
    y = result("MultiHeadAttention", q, k, v, num_heads=HEADS)
    yield Case("Attention", [x, matrix, bias], options | {"do_rotary": 1}, expected=[y])


def multi_heads() -> Cases:
    q, k, v = (normal(B, S, HIDDEN) for _ in range(3))
    bias, heads = normal(3 * HIDDEN), {"num_heads": HEADS}
    yield case("MultiHeadAttention", q, normal(B, PAST, HIDDEN), normal(B, PAST, 32), normal(160), **heads)
    yield case("MultiHeadAttention", q, k, v, None, ints(S, 2, 3, *range(2 * B + 2)), **heads)
    for new in (1, S):
        cached = [normal(B, new, HIDDEN), normal(B, HEADS, PAST, WIDTH), normal(B, HEADS, PAST, WIDTH)]
        yield case("MultiHeadAttention", *cached, bias, below(2, B, PAST), **heads)
        yield case("MultiHeadAttention", *cached, unidirectional=1, **heads)
    expected = case("MultiHeadAttention", q, k, v, bias, **heads).reference()
    packed = np.stack([x.reshape(B, S, HEADS, WIDTH) for x in (q, k, v)], 3)
    yield Case("MultiHeadAttention", [packed, None, None, bias], heads, expected=expected)
    yield Case("MultiHeadAttention", [q, packed[:, :, :, 1:], None, bias], heads, expected=expected)
    step = [normal(4, 1, HIDDEN) for _ in range(3)]
    buffers = [normal(4, HEADS, 9, WIDTH) for _ in range(2)]
    beams = below(2, 2, 2, 9)
    rows = (beams + ints(0, 2)[:, None, None]).reshape(4, 1, 9, 1)
    pasts = [np.take_along_axis(buffer, rows, 0)[:, :, :PAST] for buffer in buffers]
    expected = case("MultiHeadAttention", *step, None, None, None, *pasts, outputs="yyy", **heads).reference()[:1]
    yield Case("MultiHeadAttention", [*step, None, None, None, *buffers, ints(PAST), beams], heads, expected=expected)


def rotations() -> Cases:
    shapes = [(B, S, HIDDEN), (B, HEADS, S, WIDTH)]
    for shape, interleaved, positions in itertools.product(shapes, [0, 1], [np.array([4]), rng.integers(0, 9, (B, S))]):
        yield case("RotaryEmbedding", normal(*shape), positions, normal(20, 8), normal(20, 8), interleaved=interleaved)
        options = {"interleaved": interleaved, "num_heads": HEADS, "rotary_embedding_dim": 8, "scale": 2.0}
        yield Case("RotaryEmbedding", [normal(*shape), positions, normal(20, 4), normal(20, 4)], options)


def experts() -> Cases:
    def operands(wide: int) -> list[Array]:
        first = [normal(4, wide, 8), normal(4, wide)]
        return [normal(B, S, 8), normal(B * S, 4), *first, normal(4, 8, 6), normal(4, 8)]

    for activation, k, normalize in itertools.product(["relu", "gelu", "silu", "identity"], [1, 2], [0, 1]):
        yield case("MoE", *operands(6), activation_type=activation, k=k, normalize_routing_weights=normalize)
    x, logits, first, first_bias, second, second_bias = operands(6)
    yield case("MoE", x[0], logits[:S].round(), first, None, second, k=2, activation_type="relu")
    yield case("MoE", x, logits, first.reshape(4, 8, 6), None, second.reshape(4, 6, 8), k=2, activation_type="relu")
    x, logits, first, first_bias, second, second_bias = operands(12)
    for more in [{}, {"swiglu_limit": 2.0, "activation_alpha": 1.7, "activation_beta": 1.0}]:
        options = {"k": 2, "activation_type": "swiglu"} | more
        interleaved = case("MoE", x, logits, first, first_bias, second, second_bias, swiglu_fusion=1, **options)
        yield interleaved
        gate, up = ([first[:, part::2], first_bias[:, part::2]] for part in range(2))
        joined = [np.concatenate(pair, 1) for pair in zip(gate, up, strict=True)]
        expected = interleaved.reference()
        yield Case("MoE", [x, logits, *joined, second, second_bias], options | {"swiglu_fusion": 2}, expected=expected)
        yield Case("MoE", [x, logits, *gate, second, second_bias, *up], options, expected=expected)


def norms() -> Cases:
    x, scale, bias = normal(B, S, 8), normal(8), normal(8)
    for axis in (-1, 1):
        yield case(":SimplifiedLayerNormalization", x, normal(*x.shape[axis:]), outputs="yy", axis=axis, epsilon=0.1)
    for skip in (normal(B, S, 8), normal(1, S, 8), normal(S, 8)):
        yield case("SkipLayerNormalization", x, skip, scale, bias, normal(8), outputs="yyyy", epsilon=0.1)
        yield case("SkipSimplifiedLayerNormalization", x, skip, scale, bias, outputs="yyyy")
        yield halved(case("SkipLayerNormalization", x, skip, scale, outputs="y__y"))
    ids, segments, mask = below(9, B, S), below(2, B, S), below(2, B, S)
    tables = [normal(9, 8), normal(6, 8), normal(2, 8), scale, bias]
    yield case("EmbedLayerNormalization", ids, None, *tables[:2], None, scale, bias, outputs="yy")
    for positions in (None, below(6, 1, S), below(6, B, S)):
        yield case("EmbedLayerNormalization", ids, segments, *tables, mask, positions, outputs="yyy", epsilon=0.1)
    for dtype in (np.uint8, np.int8):
        quantized = [codes(dtype, *table.shape) for table in tables]
        parameters = [*(scales() for _ in tables), *(codes(dtype) for _ in tables)]
        yield case("QEmbedLayerNormalization", ids, segments, *quantized, mask, *parameters, outputs="yy")
    image, skip, more = normal(B, 4, 6, 8), normal(B, 8), normal(8)
    total = image + skip[:, None, None] + more
    y = result(":GroupNormalization", total.transpose(0, 3, 1, 2), scale, bias, num_groups=2)
    silu = (y / (1 + np.exp(-y))).transpose(0, 2, 3, 1)
    first = {"groups": 2, "activation": 0, "channels_last": 0}
    yield Case("GroupNorm", [total.transpose(0, 3, 1, 2), scale, bias], first, expected=[y])
    yield Case("SkipGroupNorm", [image, scale, bias, skip, more], {"groups": 2, "activation": 1}, "yy", [silu, total])


def fusions() -> Cases:
    x, bias = normal(B, S, 8), normal(8)
    yield from [case("Gelu", x), case("BiasGelu", x, bias), case("FastGelu", x), case("FastGelu", x, bias)]
    yield from [case("QuickGelu", x), case("QuickGelu", x, alpha=-0.5)]
    yield Case("BiasAdd", [x, bias, x * x], {}, expected=[x + bias + x * x])
    left, right = np.split(x + bias, 2, -1)
    yield Case("BiasSplitGelu", [x, bias], {}, expected=[left * result("Gelu", right)])
    matrix = normal(8, 8)
    yield Case("GemmFastGelu", [x, matrix, bias], {}, expected=[result("FastGelu", x @ matrix, bias)])
    for flags in itertools.product([0, 1], repeat=4):
        transposes = dict(zip(["transA", "transB", "transBatchA", "transBatchB"], flags, strict=True))
        yield case("FusedMatMul", normal(4, 4, 4, 4), normal(4, 4, 4, 4), alpha=0.3, **transposes)
    yield from [case("FusedMatMul", bias, x, transA=1, transB=1), case("TransposeMatMul", x, x, transA=1)]
    activations: dict[str, dict[str, float]] = {
        name: {} for name in ["Relu", "Sigmoid", "Tanh", "Softplus", "Softsign"]
    }
    activations |= {name: {"alpha": 0.3} for name in ["LeakyRelu", "Elu", "ThresholdedRelu"]}
    activations |= {name: {"alpha": 0.3, "beta": 0.6} for name in ["HardSigmoid", "ScaledTanh", "ParametricSoftplus"]}
    for name, own in (activations | {"Selu": {"alpha": 0.3, "gamma": 2.0}}).items():
        options: dict[str, Any] = {f"activation_{key}": value for key, value in own.items()}
        yield case("FusedGemm", x[0], matrix, bias, activation=name, transB=1, alpha=0.5, beta=2.0, **options)
    image, filters = normal(B, 4, 9, 8), normal(6, 2, 3, 2)
    window = {"group": 2, "strides": [2, 1], "pads": [1, 0, 1, 1]}
    plain = result("FusedConv", image, filters, bias[:6], **window)
    parameters = {"LeakyRelu": [0.3], "Clip": [-1.0, 2.0], "HardSigmoid": [0.3, 0.6]}
    for name in ["Relu", "Tanh", "Sigmoid", *parameters]:
        options = {"activation": name, "activation_params": parameters.get(name)} | window
        yield case("FusedConv", image, filters, bias[:6], normal(*plain.shape), **options)
    last = [array.transpose(0, 2, 3, 1) for array in (image, filters, plain)]
    yield Case("NhwcConv", [*last[:2], bias[:6]], window | {"kernel_shape": [3, 2]}, expected=last[2:])
    yield case("NhwcMaxPool", codes(np.uint8, B, 9, 8, 4), kernel_shape=[3, 2], strides=[2, 2], ceil_mode=1)


def linear_bytes() -> Cases:
    for dtype in (np.uint8, np.int8):

        def grid(dtype: Any = dtype) -> list[Stored]:
            return [Stored(scales()), Stored(np.array(codes(dtype) // 4 + (96 if dtype is np.uint8 else 0), dtype))]

        x, other = [codes(dtype, B, 4, 9, 8), *grid()], [codes(dtype, 4, 1, 8), *grid()]
        yield from (case(op, *x, *other, *grid()) for op in ("QLinearAdd", "QLinearMul"))
        # Every sum lies halfway between two steps.
        step, zero = np.array(2 / 255, np.float32), np.array(1, dtype)
        yield case("QLinearAdd", x[0], step, zero, np.array(100, dtype), np.array(step / 2), zero, step, zero)
        yield case("QLinearSigmoid", *x[:2], None, scales(), None)
        yield from [case("QLinearSigmoid", *x, *grid()), case("QLinearLeakyRelu", *x, *grid(), alpha=0.3)]
        yield case("QLinearWhere", below(2, 9, 1) > 0, *x, *other, *grid())
        yield case("QLinearConcat", *grid(), *x, x[0], *grid(), axis=-3)
        shares = [np.array(1 / 256, np.float32), np.array(np.iinfo(dtype).min, dtype)]
        for opset, axis in itertools.product([12, 13], [{}, {"axis": 1}]):
            yield case("QLinearSoftmax", *x, *shares, opset=opset, **axis)
        for last in (0, 1):
            yield case("QLinearGlobalAveragePool", *x, *grid(), channels_last=last)
            paddings: list[dict[str, Any]] = [
                {"pads": [1, 0, 1, 1], "count_include_pad": last},
                {"auto_pad": "SAME_UPPER"},
                {"ceil_mode": 1},
            ]
            for more in paddings:
                window = {"kernel_shape": [3, 2], "strides": [2, 2], "channels_last": last} | more
                yield case("QLinearAveragePool", *x, *grid(), **window)
            filters = [factors(np.int8, 6, 4 if last else 2, 3, 2), scales(6) / 9, np.zeros(6, np.int8)]
            more = {"group": 2, "pads": [1, 0, 1, 1], "channels_last": last}
            yield case("QLinearConv", *x, *map(Stored, filters), *grid(), Stored(below(999, 6)), **more)
        to = grid()
        mean = result("QuantizeLinear", result("DequantizeLinear", *x).mean((1, 3)), *to)
        yield Case("QLinearReduceMean", [*x, *to], {"axes": [1, -1], "keepdims": 0}, expected=[mean])
        for flip_a, flip_b, columns in itertools.product([0, 1], [0, 1], [(), (8,)]):
            a, b = [codes(dtype, 8, 8), *grid()], [factors(np.int8, 8, 8), scales(*columns), codes(np.int8, *columns)]
            to = grid() if flip_a else []
            yield case("QGemm", *a, *b, below(999, *columns), *to, transA=flip_a, transB=flip_b, alpha=0.1)


def conversions() -> Cases:
    dtype: Any
    for dtype in (np.uint8, np.int8, np.uint16, np.int16, ml_dtypes.int4, ml_dtypes.uint4):
        parameters = [Stored(scales(6)), Stored(codes(dtype, 6))]
        yield case("DequantizeLinear", Stored(codes(dtype, 4, 2, 6)), *parameters, axis=-1)
        if dtype not in (ml_dtypes.int4, ml_dtypes.uint4):
            yield case("QuantizeLinear", normal(B, 6), *parameters)


def dynamic_bytes() -> Cases:
    for dtype, columns in itertools.product([np.uint8, np.int8], [(), (6,)]):
        b, scale, zero = factors(dtype, 8, 6), scales(*columns), codes(dtype, *columns)
        yield case("DynamicQuantizeMatMul", normal(B, S, 8), b, scale, zero, normal(6))
        yield case("DynamicQuantizeMatMul", normal(B, S, 8), b, scale)
        yield case("MatMulIntegerToFloat", codes(dtype, B, S, 8), b, scales(), scale, codes(dtype), zero, normal(6))
    yield case("MatMulIntegerToFloat", codes(np.uint8, B, S, 8), factors(np.int8, 8, 6), scales(6), scales(1))
    for direction, columns in itertools.product(["forward", "reverse", "bidirectional"], [(), (16,)]):
        ways = 2 if direction == "bidirectional" else 1
        matrices = [Stored(factors(np.int8, ways, rows, 16)) for rows in (6, 4)]
        states = [normal(ways, B, 4), normal(ways, B, 4), normal(ways, 12)] if columns else [None] * 3
        parameters = [
            Stored(x) for _ in matrices for x in (scales(ways, *columns) / 3, np.zeros((ways, *columns), np.int8))
        ]
        operands = [normal(S, B, 6), *matrices, normal(ways, 32), None, *states, *parameters]
        layer = case("DynamicQuantizeLSTM", *operands, outputs="yyy", direction=direction, hidden_size=4)
        yield layer
        # ONNX Runtime takes each range over other steps where the sequences differ in length.
        yield replace(layer, inputs=[*operands[:4], ints(S, 2, 4), *operands[5:]], tolerance=2e-2)


FAMILIES = [weights, gathers, grouped_queries, attentions, multi_heads, rotations, experts, norms, fusions]
FAMILIES += [linear_bytes, conversions, dynamic_bytes]


def compare(own: Case, found: list[Array], expected: list[Array]) -> None:
    for position, (have, want) in enumerate(zip(found, expected, strict=True)):
        if (have.dtype, have.shape) != (want.dtype, want.shape):
            raise ValueError(f"output {position} is {have.dtype}{have.shape}, not {want.dtype}{want.shape}")
        is_quantized = want.dtype.kind in "iu" and want.itemsize <= 2
        have, want = (own.specified(position, y).astype(np.float64) for y in (have, want))
        # The lowest float stands for -inf.
        have, want = (np.where(y < -1e38, -np.inf, y) for y in (have, want))
        errors = np.abs(have[have != want] - want[have != want])
        allowed = 1 if is_quantized else own.tolerance * np.abs(want[np.isfinite(want)]).max(initial=1)
        if not (errors <= allowed).all() or (is_quantized and errors.size > 1 + want.size / 50):
            raise ValueError(f"output {position} differs in {errors.size} of {want.size}, by up to {errors.max():.3g}")


def check(own: Case, lower: Path, folder: Path) -> None:
    def call(*arguments: str | Path) -> None:
        done = subprocess.run([lower, *arguments], capture_output=True, text=True, check=False)
        if done.returncode:
            raise ValueError(done.stderr.strip())

    expected = own.reference()
    model, inputs, outputs, export = (folder / name for name in ["m.onnx", "i.safetensors", "o.safetensors", "e.onnx"])
    save_file(own.feeds(), inputs)
    for names in ({}, NAMES):
        onnx.save(own.model(names), model)
        call("run", model, "-i", inputs, "-o", outputs)
        compare(own, [y for _, y in sorted(load_file(outputs).items())], expected)
    call(model, "-o", export)
    compare(own, run(export, own.feeds()), expected)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ops", nargs="*", help="only these ops")
    parser.add_argument("--lower", type=Path, default=Path("target/release/lower"))
    args = parser.parse_args()
    ort.set_default_logger_severity(4)
    cases = [own for family in FAMILIES for own in family() if not args.ops or own.op.lstrip(":") in args.ops]
    failures = 0
    for own in cases:
        with tempfile.TemporaryDirectory() as folder:
            try:
                check(own, args.lower, Path(folder))
            except Exception as error:  # noqa: BLE001 - ONNX Runtime's errors have no common base
                failures += 1
                print(f"FAILED {own}: {error}", flush=True)
    print(f"{len(cases) - failures} passed, {failures} failed")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
