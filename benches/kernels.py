"""Time lowered norms, softmaxes and activations against PyTorch eager, Inductor, JAX and ONNX Runtime.

A `grad` row gives the output and every gradient. A ratio is the fastest peer's time over ours. Each peer has a process
of its own, whose allocator keeps freed memory, and its results must agree with ours.
"""

import argparse
import os
import re
import subprocess
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import chart
import measure
import numpy as np
from measure import Arrays
from safetensors.numpy import load_file, save_file

IMAGES, ROWS = (8, 64, 56, 56), (4096, 1024)
GROUPS, ALPHA = 32, 1.5
ENGINES = {"JIT": {"UNFUSE_JIT": "1"}, "interpreter": {"UNFUSE_JIT": "0"}}

# A call gives the output, then any gradients.
Call = Callable[[], Any]


class Kernel(NamedTuple):
    shape: tuple[int, ...]
    ours: str
    onnx: str


KERNELS = {
    "instance_norm": Kernel(IMAGES, "instance_norm(x, w, b)", "y = InstanceNormalization(x, w, b)"),
    "group_norm": Kernel(IMAGES, f"group_norm(x, w, b, groups={GROUPS})", f"y = GroupNormalization<num_groups={GROUPS}>(x, w, b)"),
    "layer_norm": Kernel((4096, 768), "layer_norm(x, w, b)", "y = LayerNormalization(x, w, b)"),
    "log_softmax": Kernel(ROWS, "log_softmax(x)", "y = LogSoftmax(x)"),
    "cross_entropy": Kernel((512, 32000), "cross_entropy(x, labels)", "y = SoftmaxCrossEntropyLoss(x, labels)"),
    "gelu": Kernel((4096, 3072), "gelu(x)", "y = Gelu(x)"),
    "log_sigmoid": Kernel(ROWS, "log_sigmoid(x)", "s = Sigmoid(x) y = Log(s)"),
    "celu": Kernel(ROWS, f"celu(x, alpha={ALPHA})", f"y = Celu<alpha={ALPHA}>(x)"),
    "prelu": Kernel(IMAGES, "prelu(x, w)", "y = PRelu(x, w)"),
}  # fmt: skip


def resized(shape: tuple[int, ...], scale: float, odd: bool) -> tuple[int, ...]:
    sizes = [max(1, round(shape[0] * scale)), *shape[1:]]
    # The groups must still divide an image's channels.
    kept = 1 if shape == IMAGES else None
    return tuple(size + 1 + size % 2 if odd and axis != kept else size for axis, size in enumerate(sizes))


def draw(name: str, shape: tuple[int, ...]) -> tuple[Arrays, np.ndarray]:
    """The operands in their order, and a cotangent."""
    random = np.random.default_rng(0)

    def normal(shape: tuple[int, ...]) -> np.ndarray:
        return random.standard_normal(shape, np.float32)

    operands: Arrays = {"x": normal(shape)}
    if name == "cross_entropy":
        return operands | {"labels": random.integers(shape[1], size=shape[0])}, np.ones((), np.float32)
    if name == "prelu":
        operands["w"] = normal((shape[1], 1, 1))
    if name.endswith("_norm"):
        operands |= {"w": normal((shape[1],)), "b": normal((shape[1],))}
    return operands, normal(shape)


def torch_call(name: str, operands: Arrays, cotangent: np.ndarray | None, compiled: bool = False) -> Call:
    import torch
    from torch.nn import functional as f

    functions: dict[str, Callable[..., Any]] = {
        "instance_norm": lambda x, w, b: f.instance_norm(x, None, None, w, b),
        "group_norm": lambda x, w, b: f.group_norm(x, GROUPS, w, b),
        "layer_norm": lambda x, w, b: f.layer_norm(x, x.shape[1:], w, b),
        "log_softmax": lambda x: x.log_softmax(1),
        "cross_entropy": f.cross_entropy,
        "gelu": f.gelu,
        "log_sigmoid": f.logsigmoid,
        "celu": partial(f.celu, alpha=ALPHA),
        "prelu": lambda x, w: f.prelu(x, w.flatten()),
    }
    torch.set_num_threads(measure.CORES)
    function = functions[name]
    if compiled:
        torch.compiler.reset()
        function = torch.compile(function, dynamic=False, fullgraph=True)
    tensors = [torch.tensor(array) for array in operands.values()]
    if cotangent is None:
        return lambda: [function(*tensors)]
    leaves, dy = [tensor.requires_grad_() for tensor in tensors if tensor.is_floating_point()], torch.tensor(cotangent)

    def with_gradients() -> list[Any]:
        y = function(*tensors)
        return [y.detach(), *torch.autograd.grad(y, leaves, dy)]

    return with_gradients


def jax_call(name: str, operands: Arrays, cotangent: np.ndarray | None) -> Call:
    import jax
    from jax import nn
    from jax import numpy as jnp

    def group_norm(x: Any, w: Any, b: Any, groups: int) -> Any:
        y = nn.standardize(x.reshape(len(x), groups, -1)).reshape(x.shape)
        return y * w[:, None, None] + b[:, None, None]

    def cross_entropy(x: Any, labels: Any) -> Any:
        return jnp.mean(nn.logsumexp(x, axis=1) - x[jnp.arange(len(x)), labels])

    functions: dict[str, Callable[..., Any]] = {
        "instance_norm": partial(group_norm, groups=IMAGES[1]),
        "group_norm": partial(group_norm, groups=GROUPS),
        "layer_norm": lambda x, w, b: nn.standardize(x) * w + b,
        "log_softmax": nn.log_softmax,
        "cross_entropy": cross_entropy,
        "gelu": partial(nn.gelu, approximate=False),
        "log_sigmoid": nn.log_sigmoid,
        "celu": partial(nn.celu, alpha=ALPHA),
        "prelu": lambda x, w: jnp.where(x > 0, x, w * x),
    }

    @jax.jit
    def compute(floats: list[Any], labels: list[Any], dy: Any) -> list[Any]:
        if dy is None:
            return [functions[name](*floats, *labels)]
        y, pull_back = jax.vjp(lambda *floats: functions[name](*floats, *labels), *floats)
        return [y, *pull_back(dy)]

    floats = [array for key, array in operands.items() if key != "labels"]
    labels = [array for key, array in operands.items() if key == "labels"]
    on_device = jax.device_put((floats, labels, cotangent))
    return lambda: jax.block_until_ready(compute(*on_device))


def onnx_runtime_call(name: str, operands: Arrays, cotangent: np.ndarray | None) -> Call | None:
    import onnx.parser

    if cotangent is not None:
        return None
    inputs = ", ".join(f"{'int64' if key == 'labels' else 'float'}{list(a.shape)} {key}" for key, a in operands.items())
    graph = f"kernel ({inputs}) => (float[] y) {{ {KERNELS[name].onnx} }}"
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 21]> {graph}')
    return partial(measure.onnx_runtime_session(model.SerializeToString()).run, None, operands)


PEERS: dict[str, Callable[[str, Arrays, np.ndarray | None], Call | None]] = {
    "PyTorch": torch_call,
    "Inductor": partial(torch_call, compiled=True),
    "JAX": jax_call,
    "ONNX Runtime": onnx_runtime_call,
}


def time_peer(peer: str, name: str, order: list[str], folder: Path, seconds: float) -> float | None:
    feeds, ours = load_file(folder / "in.safetensors"), load_file(folder / "JIT.safetensors")
    call = PEERS[peer](name, {key: feeds[key] for key in order}, feeds.get("grad_y"))
    if call is None:
        return None
    results = [key for key in ["y", *(f"grad_{key}" for key in order)] if key in ours]
    measure.require_agreement(f"{name} on {peer}", ours, dict(zip(results, call(), strict=True)))
    elapsed = measure.median_ms(call, seconds)
    measure.settle()
    return elapsed


def time_ours(name: str, operands: Arrays, more: Arrays, folder: Path, args: argparse.Namespace) -> dict[str, float]:
    """The time of each engine. Its inputs and results stay in the folder, for the peers."""
    inputs = ", ".join(f"{key}: {'i64' if key == 'labels' else 'f32'}{list(a.shape)}" for key, a in operands.items())
    (folder / "model.uf").write_text(f"fn main({inputs}) {{ y = {KERNELS[name].ours} return y }}")
    save_file(operands | more, folder / "in.safetensors")
    job: list[str | Path] = [folder / "model.uf", "-i", folder / "in.safetensors", *(["--grad"] if more else [])]
    results, times = [], {}
    for engine, env in ENGINES.items():
        times[engine] = measure.bench_ms(args.lower, *job, seconds=args.seconds, env=env)
        output = folder / f"{engine}.safetensors"
        subprocess.run([*args.lower, "run", *job, "-o", output], env=os.environ | env, check=True)
        results.append(load_file(output))
    measure.require_agreement(f"{name} on the interpreter", results[0], results[1])
    return times


def main() -> None:
    parser = measure.arguments(__doc__, lower=True)
    parser.add_argument("--seconds", type=float, default=0.25, help="for each cell (default: %(default)s)")
    parser.add_argument("--scale", type=float, default=1, help="multiply the first axis by this")
    parser.add_argument("--odd", action="store_true", help="make every size odd, but for an image's channels")
    parser.add_argument("--svg", type=Path, metavar="FILE", help="draw the JIT's ratios, as in docs/kernels.svg")
    args = parser.parse_args()

    rows = [(name, mode) for name in KERNELS for mode in ("fwd", "grad") if re.search(args.only, f"{name} {mode}")]
    ratios: dict[str, dict[str, float]] = {engine: {} for engine in ENGINES}
    bars = []
    measure.print_header("row, in ms", *PEERS, "ours", "ratio", "interpreted", "ratio")
    with ExitStack() as stack:
        env = measure.KEEP_MEMORY | {"JAX_PLATFORMS": "cpu"}
        workers = {peer: stack.enter_context(measure.worker(env)) for peer in PEERS}
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        # The sides take turns in each row, so that a drift in the machine's speed falls on all alike.
        for name, mode in rows:
            operands, cotangent = draw(name, resized(KERNELS[name].shape, args.scale, args.odd))
            ours = time_ours(name, operands, {"grad_y": cotangent} if mode == "grad" else {}, folder, args)
            job = (name, list(operands), folder, args.seconds)
            theirs = {peer: workers[peer].submit(time_peer, peer, *job).result() for peer in PEERS}
            best, fastest = min((elapsed, peer) for peer, elapsed in theirs.items() if elapsed)
            row, cells = f"{name} {mode}", []
            for engine, elapsed in ours.items():
                ratios[engine][row] = best / elapsed
                cells += [elapsed, best / elapsed]
            measure.print_row(row, *(elapsed or "" for elapsed in theirs.values()), *cells)
            bars.append((ratios["JIT"][row], row, fastest))
    for engine in ENGINES:
        measure.print_summary(f"The {engine}", ratios[engine])
    if args.svg:
        args.svg.write_text("\n".join(chart.lines(bars)) + "\n")


if __name__ == "__main__":
    main()
