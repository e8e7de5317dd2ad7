"""The rows of width.py: a program in the text form, and the same in PyTorch.

In a signature, `{..}` is an expression of the sizes, and `in a..b` gives the range of an input's values.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as f
from torchvision import ops

SIZES = {
    "small": {"r": 8, "c": 64, "n": 2, "k": 8, "h": 8},
    "large": {"r": 2048, "c": 1024, "n": 8, "k": 64, "h": 56},
}


class Case(NamedTuple):
    name: str
    signature: str
    body: str  # a call, or statements that define y
    peer: Callable[..., Any]
    has_gradient: bool = True
    is_random: bool = False


MATRIX = "x: f32[{r}, {c}]"
PAIR = MATRIX + ", z: f32[{r}, {c}]"
UNIT = MATRIX + " in 0.05..0.95"
UNIT_PAIR = UNIT + ", z: f32[{r}, {c}] in 0.05..0.95"
IMAGE = "x: f32[{n}, {k}, {h}, {h}]"
NHWC = "x: f32[{n}, {h}, {h}, {k}]"
AFFINE = ", w: f32[{k}], b: f32[{k}]"
ROW_AFFINE = ", w: f32[{c}], b: f32[{c}]"
STATISTICS = ", m: f32[{k}], v: f32[{k}] in 1..2"
LABELS = ", at: i64[{r}] in 0..{c}"
HEADS = ", ".join(name + ": f32[{n}, 8, {4 * k}, {k}]" for name in "qkv")
SHORT, LONG, CUBE = "x: f32[{r * c // 4}, 4]", "x: f32[2, {r * c // 2}]", "x: f32[{r // 8}, {c // 8}, 64]"
POOL = "kernel=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1]"


def as_nchw(op: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda x, *rest: op(x.permute(0, 3, 1, 2), *rest).permute(0, 2, 3, 1)


def layer_norm(x: Tensor, w: Tensor, b: Tensor) -> Tensor:
    return f.layer_norm(x, w.shape, w, b)


def batch_norm(training: bool) -> Callable[..., Tensor]:
    return lambda x, w, b, m, v: f.batch_norm(x, m.detach().clone(), v.detach().clone(), w, b, training)


def rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    (a, b), cos, sin = x.chunk(2, -1), cos[:, None], sin[:, None]
    return torch.cat([a * cos - b * sin, a * sin + b * cos], -1)


def recurrent(op: Callable[..., Any], order: list[int], states: int) -> Callable[..., Tensor]:
    """`order` lists ONNX's gates as PyTorch wants them."""

    def run(x: Tensor, w: Tensor, u: Tensor) -> Tensor:
        weights = [torch.cat([t[0].chunk(len(order))[gate] for gate in order]) for t in (w, u)]
        start = x.new_zeros(1, x.shape[1], u.shape[2])
        return op(x, [start] * 2 if states == 2 else start, weights, False, 1, 0.0, True, False, False)[0][:, None]

    return run


def recurrent_signature(gates: int) -> str:
    weights = f": f32[1, {{{gates} * 2 * k}}, {{2 * k}}] in -0.1..0.1"
    return "x: f32[{h // 2}, {2 * n}, {2 * k}], w" + weights + ", u" + weights


def linear_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return (q @ k.mT).tril() @ v / math.sqrt(q.shape[-1])


def roi_align(x: Tensor, near: Tensor, far: Tensor, at: Tensor) -> Tensor:
    boxes = torch.cat([at[:, None], near, far], 1).detach()
    return ops.roi_align(x, boxes, [7, 7], sampling_ratio=2, aligned=True)


def affine_grid(theta: Tensor) -> Tensor:
    side = 28 * len(theta)
    return f.affine_grid(theta, [len(theta), 1, side, side], align_corners=False)


def conv(signature: str, name: str, attributes: str, **options: Any) -> Case:
    return Case(name, signature, f"convolution(x, w, {attributes})", lambda x, w: f.conv2d(x, w, **options))


def depthwise(stride: int, size: int) -> Case:
    pad = size // 2
    return Case(
        f"convolution depthwise {size}x{size}/{stride}",
        IMAGE + f", w: f32[{{k}}, 1, {size}, {size}]",
        f"convolution(x, w, groups={{k}}, strides={[stride] * 2}, pads={[pad] * 4})",
        lambda x, w: f.conv2d(x, w, None, stride, pad, groups=len(w)),
    )


def resize(mode: str, peer_mode: str, scale: float, more: str = "") -> Case:
    body = f"resize(x, axes=[2, 3], scales=[{scale}, {scale}], mode={mode}{more})"
    return Case(f"resize {mode} x{scale}", IMAGE, body, lambda x: f.interpolate(x, scale_factor=scale, mode=peer_mode))


ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    **{
        name: getattr(f, name)
        for name in [
            "celu",
            "elu",
            "gelu",
            "leaky_relu",
            "mish",
            "relu",
            "relu6",
            "selu",
            "silu",
            "softplus",
            "softsign",
        ]
    },
    **{name: getattr(torch, name) for name in ["sigmoid", "asinh", "atan", "cosh", "sinh", "tan"]},
    "hard_sigmoid": lambda x: (0.2 * x + 0.5).clamp(0, 1),
    "hard_swish": f.hardswish,
    "log_sigmoid": f.logsigmoid,
    "shrink": f.hardshrink,
    "thresholded_relu": lambda x: f.threshold(x, 1.0, 0.0),
    "softmax": lambda x: x.softmax(-1),
    "log_softmax": lambda x: x.log_softmax(-1),
    "logsumexp": lambda x: x.logsumexp(-1),
    "lp_norm": lambda x: x.norm(dim=-1),
    "lp_normalize": lambda x: f.normalize(x, dim=-1),
}

COMPOSITES = [
    *(Case(name, MATRIX, f"{name}(x)", peer) for name, peer in ACTIVATIONS.items()),
    *(Case(name, UNIT, f"{name}(x)", getattr(torch, name)) for name in ("acos", "asin", "atanh")),
    Case("acosh", MATRIX + " in 1.5..9", "acosh(x)", torch.acosh),
    Case("gelu tanh", MATRIX, "gelu(x, tanh=true)", lambda x: f.gelu(x, approximate="tanh")),
    Case("clip", MATRIX + ", a: f32[] in -2..-1, b: f32[] in 1..2", "clip(x, a, b)", torch.clamp),
    Case("complex_log_sigmoid", "x: f32[{r}, {c // 2}, 2]", "complex_log_sigmoid(x)", lambda x: torch.view_as_real(torch.view_as_complex(x).sigmoid().log())),
    Case("geglu", PAIR, "geglu(x, z)", lambda x, z: f.gelu(x) * z),
    Case("swiglu", PAIR, "swiglu(x, z)", lambda x, z: f.silu(x) * z),
    Case("heaviside", PAIR, "heaviside(x, z)", torch.heaviside, has_gradient=False),
    Case("prelu", IMAGE + ", w: f32[{k}, 1, 1]", "prelu(x, w)", lambda x, w: f.prelu(x, w.flatten())),
    Case("hardmax", MATRIX, "hardmax(x)", lambda x: torch.zeros_like(x).scatter_(1, x.argmax(1, True), 1), False),
    Case("batch_norm", IMAGE + AFFINE + STATISTICS, "batch_norm(x, w, b, m, v)", batch_norm(False)),
    Case("batch_norm training", IMAGE + AFFINE + STATISTICS, "y, _a, _b = batch_norm(x, w, b, m, v, training=true)", batch_norm(True)),
    Case("group_norm", IMAGE + AFFINE, "y, _a, _b = group_norm(x, w, b, groups=4)", lambda x, w, b: f.group_norm(x, 4, w, b)),
    Case("instance_norm", IMAGE + AFFINE, "y, _a, _b = instance_norm(x, w, b)", lambda x, w, b: f.instance_norm(x, weight=w, bias=b)),
    Case("layer_norm", MATRIX + ROW_AFFINE, "y, _a, _b = layer_norm(x, w, b)", layer_norm),
    Case("rms_norm", MATRIX + ", w: f32[{c}]", "rms_norm(x, w)", lambda x, w: f.rms_norm(x, w.shape, w, 1e-5)),
    Case("lrn", IMAGE, "lrn(x)", lambda x: f.local_response_norm(x, 5)),
    Case("mean_variance_norm", IMAGE, "mean_variance_norm(x)", lambda x: f.batch_norm(x, None, None, training=True)),
    Case("bce_loss", UNIT_PAIR, "bce_loss(x, z)", lambda x, z: f.binary_cross_entropy(x, z, reduction="none")),
    Case("log_loss", UNIT_PAIR, "log_loss(x, z)", lambda x, z: -z * (x + 1e-4).log() - (1 - z) * (1.0001 - x).log()),
    Case("huber_loss", PAIR, "huber_loss(x, z)", lambda x, z: f.huber_loss(x, z, reduction="none")),
    Case("kl_div_loss", UNIT_PAIR, "kl_div_loss(x, z, reduction=sum)", lambda x, z: f.kl_div(x, z, reduction="sum")),
    Case("sigmoid_cross_entropy", UNIT_PAIR, "sigmoid_cross_entropy(x, z)", lambda x, z: f.binary_cross_entropy_with_logits(x, z, reduction="none")),
    Case("cross_entropy", MATRIX + LABELS, "y, _a = cross_entropy(x, at)", f.cross_entropy),
    Case("cross_entropy_with_softmax", MATRIX + ", at: i64[{r}, 1] in 0..{c}", "_a, y = cross_entropy_with_softmax(x, at)", lambda x, at: f.cross_entropy(x, at[:, 0], reduction="none")[:, None]),
    Case("nll_loss", MATRIX + LABELS, "nll_loss(x, at)", f.nll_loss),
    Case("bernoulli", UNIT, "bernoulli(x)", torch.bernoulli, False, True),
    Case("dropout", MATRIX + ", p: f32[] in 0.3..0.3", "y, _a = dropout(x, p)", lambda x, p: f.dropout(x, 0.3), True, True),
    Case("multinomial", MATRIX, "multinomial(x)", lambda x: torch.multinomial(x.softmax(1), 1), False, True),
    Case("normal", MATRIX, "normal(shape=[{r}, {c}])", torch.randn_like, False, True),
    Case("uniform", MATRIX, "uniform(shape=[{r}, {c}])", torch.rand_like, False, True),
    Case("crop", MATRIX, "crop(x, shape=[-1, -1], offsets=[1, 3])", lambda x: x[1:, 3:].contiguous()),
    Case("cross", "x: f32[{r * c // 4}, 3], z: f32[{r * c // 4}, 3]", "cross(x, z, axis=1)", torch.linalg.cross),
    Case("stop_gradient", MATRIX, "stop_gradient(x)", torch.clone, has_gradient=False),
    Case("attention", HEADS, "attention(q, k, v)", f.scaled_dot_product_attention),
    Case("attention causal", HEADS, "attention(q, k, v, causal=true)", lambda q, k, v: f.scaled_dot_product_attention(q, k, v, is_causal=True)),
    Case("rotary_embedding", "x: f32[{n}, 8, {4 * k}, {k}], c: f32[{n}, {4 * k}, {k // 2}], s: f32[{n}, {4 * k}, {k // 2}]", "rotary_embedding(x, c, s)", rotary),
    Case("linear_attention", ", ".join(name + ": f32[{n}, {k}, {k}]" for name in "qkv"), "y, _a = linear_attention(q, k, v)", linear_attention),
    conv(IMAGE + ", w: f32[{k}, {k}, 3, 3]", "convolution 3x3", "pads=[1, 1, 1, 1]", padding=1),
    conv(IMAGE + ", w: f32[{2 * k}, {k}, 1, 1]", "convolution 1x1", "groups=1"),
    conv(IMAGE + ", w: f32[{k}, {k // 8}, 3, 3]", "convolution grouped", "groups=8", groups=8),
    conv("x: f32[{n}, 3, {4 * h}, {4 * h}], w: f32[{k}, 3, 7, 7]", "convolution 7x7/2", "strides=[2, 2]", stride=2),
    *(depthwise(stride, size) for stride, size in [(1, 3), (2, 3), (1, 7)]),
    Case("conv_transpose", IMAGE + ", w: f32[{k}, {k // 2}, 4, 4]", "conv_transpose(x, w, strides=[2, 2])", lambda x, w: f.conv_transpose2d(x, w, stride=2)),
    Case("causal_conv", "x: f32[{n}, {4 * k}, {c}], w: f32[{4 * k}, 1, 4]", "y, _a = causal_conv(x, w)", lambda x, w: f.conv1d(f.pad(x, (3, 0)), w, groups=len(w))),
    Case("det", "x: f32[{r}, 8, 8]", "det(x)", torch.det),
    Case("einsum", "a: f32[{n}, {4 * k}, {k}], b: f32[{k}, {n}, {4 * k}]", 'einsum(a, b, equation="bik,kbj->bij")', lambda a, b: torch.einsum("bik,kbj->bij", a, b)),
    Case("gemm", MATRIX + ", w: f32[{c // 2}, {c}], b: f32[{c // 2}]", "gemm(x, w, b, transpose_b=true)", f.linear),
    Case("gemm one row", "x: f32[1, {c}], w: f32[{r}, {c}], b: f32[{r}]", "gemm(x, w, b, transpose_b=true)", f.linear),
    Case("grouped_matmul", "x: f32[{r // 4}, {2 * k}], w: f32[8, {2 * k}, {2 * k}], at: i64[{r // 4}, 2] in 0..8", "grouped_matmul(x, w, at)", lambda x, w, at: (x @ w)[at, torch.arange(len(x))[:, None]]),
    Case("dft", "x: f32[{r // 8}, {c // 2}, 2]", "dft(x)", lambda x: torch.view_as_real(torch.fft.fft(torch.view_as_complex(x)))),
    Case("stft", "x: f32[{n}, {16 * c}, 1], w: f32[{4 * k}]", "stft(x, w, step={k}, length={4 * k})", lambda x, w: torch.view_as_real(torch.stft(x[..., 0], len(w), len(w) // 4, window=w, center=False, return_complex=True).mT)),
    Case("extend", IMAGE, "extend(x, low=[0, 0, 2, 2], high=[0, 0, 2, 2])", lambda x: f.pad(x, [2] * 4, "reflect")),
    Case("top_k", MATRIX, "y, _a = top_k(x, k=5)", lambda x: x.topk(5)[0]),
    Case("adaptive_pool", IMAGE, "adaptive_pool(x, sizes=[5, 5])", lambda x: f.adaptive_avg_pool2d(x, 5)),
    Case("adaptive_pool global", IMAGE, "adaptive_pool(x)", lambda x: f.adaptive_avg_pool2d(x, 1)),
    Case("avg_pool 2x2/2", IMAGE, "avg_pool(x, kernel=[2, 2], strides=[2, 2])", lambda x: f.avg_pool2d(x, 2)),
    Case("avg_pool 3x3/2", IMAGE, f"avg_pool(x, {POOL}, count_padding=true)", lambda x: f.avg_pool2d(x, 3, 2, 1)),
    Case("max_pool 2x2/2", IMAGE, "max_pool(x, kernel=[2, 2], strides=[2, 2])", lambda x: f.max_pool2d(x, 2)),
    Case("max_pool 3x3/2", IMAGE, f"max_pool(x, {POOL})", lambda x: f.max_pool2d(x, 3, 2, 1)),
    Case("lp_pool", IMAGE, "lp_pool(x, kernel=[2, 2], strides=[2, 2])", lambda x: f.lp_pool2d(x, 2, 2)),
    Case("quantize", MATRIX + ", s: f32[] in 0.1..0.1", "quantize(x, s, dtype=i8)", lambda x, s: torch.quantize_per_tensor(x, 0.1, 0, torch.qint8).int_repr(), False),
    Case("dequantize", "x: i8[{r}, {c}] in -99..99, s: f32[]", "dequantize(x, s)", torch.mul),
    Case("rnn", recurrent_signature(1), "y, _a = rnn(x, w, u)", recurrent(torch.rnn_tanh, [0], 1)),
    Case("gru", recurrent_signature(3), "y, _a = gru(x, w, u, linear_before_reset=true)", recurrent(torch.gru, [1, 0, 2], 1)),
    Case("lstm", recurrent_signature(4), "y, _a, _b = lstm(x, w, u)", recurrent(torch.lstm, [0, 2, 3, 1], 2)),
    resize("nearest", "nearest", 2, ", coordinates=asymmetric, rounding=floor"),
    resize("nearest", "nearest", 1.5, ", coordinates=asymmetric, rounding=floor"),
    resize("linear", "bilinear", 2),
    resize("linear", "bilinear", 0.5),
    resize("cubic", "bicubic", 2),
    Case("affine_grid", "x: f32[{n}, 2, 3]", "affine_grid(x, sizes=[{28 * n}, {28 * n}])", affine_grid),
    Case("grid_sample", IMAGE + ", g: f32[{n}, {h}, {h}, 2] in -1..1", "grid_sample(x, g)", lambda x, g: f.grid_sample(x, g, align_corners=False)),
    Case("roi_align", IMAGE + ", near: f32[{k}, 2] in 0..2, far: f32[{k}, 2] in {h // 2}..{h - 1}, at: i64[{k}] in 0..{n}", "b = concat(near, far, axis=1) y = roi_align(x, b, at, height=7, width=7, samples=2)", roi_align),
    Case("deform_conv", "x: f32[{n}, {k}, {h // 2}, {h // 2}], w: f32[{k}, {k}, 3, 3], o: f32[{n}, 18, {h // 2 - 2}, {h // 2 - 2}]", "deform_conv(x, w, o)", lambda x, w, o: ops.deform_conv2d(x, o, w)),
]  # fmt: skip


def in_dtype(case: Case, dtype: str) -> Case:
    return case._replace(name=f"{case.name} {dtype}", signature=case.signature.replace("f32", dtype))


BY_NAME = {case.name: case for case in COMPOSITES}

LAYOUTS = [
    Case("sum leading", MATRIX, "reduce(x, op=sum, axes=[0])", lambda x: x.sum(0)),
    Case("sum leading, short rows", SHORT, "reduce(x, op=sum, axes=[0])", lambda x: x.sum(0)),
    Case("sum middle", CUBE, "reduce(x, op=sum, axes=[1])", lambda x: x.sum(1)),
    Case("sum short rows", SHORT, "reduce(x, op=sum, axes=[1])", lambda x: x.sum(1)),
    Case("sum long rows", LONG, "reduce(x, op=sum, axes=[1])", lambda x: x.sum(1)),
    Case("max leading", MATRIX, "reduce(x, op=max, axes=[0])", lambda x: x.amax(0)),
    Case("softmax leading", MATRIX, "softmax(x, axis=0)", lambda x: x.softmax(0)),
    Case("softmax middle", CUBE, "softmax(x, axis=1)", lambda x: x.softmax(1)),
    Case("softmax short rows", SHORT, "softmax(x)", lambda x: x.softmax(-1)),
    Case("softmax long rows", LONG, "softmax(x)", lambda x: x.softmax(-1)),
    Case("layer_norm short rows", SHORT + ", w: f32[4], b: f32[4]", "y, _a, _b = layer_norm(x, w, b)", layer_norm),
    Case("batch_norm training NHWC", NHWC + AFFINE + STATISTICS, "y, _a, _b = batch_norm(x, w, b, m, v, training=true, channels_last=true)", as_nchw(batch_norm(True))),
    Case("group_norm NHWC", NHWC + AFFINE, "y, _a, _b = group_norm(x, w, b, groups={k // 2}, channels_last=true)", as_nchw(lambda x, w, b: f.group_norm(x, len(w) // 2, w, b))),
    Case("transpose", MATRIX, "transpose(x, axes=[1, 0])", lambda x: x.T.contiguous()),
    Case("transpose to NHWC", IMAGE, "transpose(x, axes=[0, 2, 3, 1])", lambda x: x.permute(0, 2, 3, 1).contiguous()),
    Case("gather rows", MATRIX + ", at: i64[{r}] in 0..{r}", "gather(x, at, axis=0)", lambda x, at: x.index_select(0, at)),
    Case("gather elements", MATRIX + ", at: i64[{r}, {c}] in 0..{c}", "gather(x, at, axis=1, batch=1)", lambda x, at: x.gather(1, at)),
    Case("scatter rows", PAIR + ", at: i64[{r}] in 0..{r}", "scatter(x, at, z, axis=0, op=sum)", lambda x, z, at: x.index_add(0, at, z)),
    Case("scatter elements", PAIR + ", at: i64[{r}, {c}] in 0..{c}", "scatter(x, at, z, axis=1, batch=1, op=sum)", lambda x, z, at: x.scatter_add(1, at, z)),
    Case("cumsum", MATRIX, "scan(x, op=sum, axis=1)", lambda x: x.cumsum(1)),
    Case("argmax", MATRIX, "argmax(x, axis=1)", lambda x: x.argmax(1), has_gradient=False),
    Case("argsort", MATRIX, "argsort(x, axis=1)", lambda x: x.argsort(dim=1, stable=True), has_gradient=False),
    *(in_dtype(BY_NAME[name], dtype) for name in ("gelu", "layer_norm", "softmax", "gemm", "max_pool 3x3/2") for dtype in ("f16", "bf16", "f64")),
]  # fmt: skip

CASES = COMPOSITES + LAYOUTS
