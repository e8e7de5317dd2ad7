"""Time the lowering of two transformers to StableHLO against JAX's tracing and lowering of the same networks.

Both sides have fixed sizes, and take the weights as inputs. Their results must agree on a network of one layer.
Ours is the median over fresh processes, both the `ms` of `--stats`, which ends before the text is written, and the whole
command. JAX's is the median of `jit(f).lower(..)` in a warm process, with no imports, no printing and no compiling.
An op is one of `main`, with calls inlined. Constants and the bodies of reductions and scatters are not counted.
"""

import re
import statistics
import subprocess
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import jax
import measure
import numpy as np
from jax import numpy as jnp
from jax.interpreters import mlir
from jaxlib.mlir import ir
from measure import Arrays
from safetensors.numpy import load_file, save_file

BATCH, LENGTH, WIDTH, HEADS, HIDDEN, WORDS = 2, 16, 64, 4, 256, 100
HEAD = WIDTH // HEADS
PROCESSES = 21


def attention(q: Any, k: Any, v: Any, heads: int, kv_heads: int, causal: bool) -> Any:
    q, k, v = (x.reshape(BATCH, LENGTH, count, HEAD) for x, count in [(q, heads), (k, kv_heads), (v, kv_heads)])
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) * HEAD**-0.5
    if causal:
        scores = jnp.where(np.tri(LENGTH, dtype=bool), scores, -jnp.inf)
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), v).reshape(BATCH, LENGTH, WIDTH)


def rotary_embedding(x: Any, cos: Any, sin: Any, heads: int) -> Any:
    a, b = jnp.split(x.reshape(BATCH, LENGTH, heads, HEAD), 2, axis=-1)
    cos, sin = cos[:, :, None], sin[:, :, None]
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1).reshape(x.shape)


JAX_OPS: dict[str, Callable[..., Any]] = {
    "add": jnp.add,
    "attention": attention,
    "gather": lambda table, indices, axis: jnp.take(table, indices, axis, mode="clip"),
    "gelu": partial(jax.nn.gelu, approximate=False),
    "gemm": lambda x, w, bias=None: x @ w if bias is None else x @ w + bias,
    "layer_norm": lambda x, scale, bias: jax.nn.standardize(x) * scale + bias,
    "rms_norm": lambda x, scale: x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-5) * scale,
    "rotary_embedding": rotary_embedding,
    "swiglu": lambda gate, x: jax.nn.silu(gate) * x,
}


class Network:
    """A list of calls, which is both printed as a `.uf` text and run in JAX."""

    def __init__(self) -> None:
        self.random = np.random.default_rng(0)
        self.data: Arrays = {"tokens": self.random.integers(WORDS, size=(BATCH, LENGTH))}
        self.weights: Arrays = {}
        self.calls: list[tuple[str, str, tuple[str, ...], dict[str, int]]] = []

    def normal(self, *shape: int) -> np.ndarray:
        return self.random.standard_normal(shape, np.float32)

    def weight(self, *shape: int) -> str:
        name = f"w{len(self.weights)}"
        self.weights[name] = self.normal(*shape) / 8
        return name

    def call(self, op: str, *operands: str, **attributes: int) -> str:
        name = f"v{len(self.calls)}"
        self.calls.append((name, op, operands, attributes))
        return name

    def text(self) -> str:
        inputs = self.data | self.weights
        signature = (f"{name}: {'i64' if name == 'tokens' else 'f32'}{list(a.shape)}" for name, a in inputs.items())
        lines = [f"fn main({', '.join(signature)}) {{"]
        for name, op, operands, attributes in self.calls:
            spelt = [*operands, *(f"{key}={value}".lower() for key, value in attributes.items())]
            lines.append(f"  {name} = {op}({', '.join(spelt)})")
        return "\n".join([*lines, f"  return y = {self.calls[-1][0]}", "}"])

    def forward(self, data: Arrays, weights: Arrays) -> Any:
        values = data | weights
        for name, op, operands, attributes in self.calls:
            values[name] = JAX_OPS[op](*(values[operand] for operand in operands), **attributes)
        return values[self.calls[-1][0]]

    def jitted(self) -> Any:
        """A new function each time, so that JAX traces it again."""

        def results(data: Arrays, weights: Arrays, cotangent: np.ndarray | None) -> dict[str, Any]:
            if cotangent is None:
                return {"y": self.forward(data, weights)}
            y, pull_back = jax.vjp(partial(self.forward, data), weights)
            return {"y": y} | {f"grad_{name}": gradient for name, gradient in pull_back(cotangent)[0].items()}

        return jax.jit(results)


def llama(layers: int) -> Network:
    net = Network()
    net.data |= {name: net.normal(BATCH, LENGTH, HEAD // 2) for name in ("cos", "sin")}

    def linear(x: str, inputs: int = WIDTH, outputs: int = WIDTH) -> str:
        return net.call("gemm", x, net.weight(inputs, outputs))

    x = net.call("gather", net.weight(WORDS, WIDTH), "tokens", axis=0)
    for _ in range(layers):
        h = net.call("rms_norm", x, net.weight(WIDTH))
        q, k = (net.call("rotary_embedding", linear(h), "cos", "sin", heads=HEADS) for _ in range(2))
        mixed = net.call("attention", q, k, linear(h), heads=HEADS, kv_heads=HEADS, causal=True)
        x = net.call("add", x, linear(mixed))
        h = net.call("rms_norm", x, net.weight(WIDTH))
        gated = net.call("swiglu", linear(h, outputs=HIDDEN), linear(h, outputs=HIDDEN))
        x = net.call("add", x, linear(gated, inputs=HIDDEN))
    net.call("rms_norm", x, net.weight(WIDTH))
    return net


def bert(layers: int) -> Network:
    net = Network()

    def linear(x: str, inputs: int = WIDTH, outputs: int = WIDTH, bias: bool = True) -> str:
        return net.call("gemm", x, net.weight(inputs, outputs), *([net.weight(outputs)] if bias else []))

    def add_and_norm(x: str, y: str) -> str:
        return net.call("layer_norm", net.call("add", x, y), net.weight(WIDTH), net.weight(WIDTH))

    x = add_and_norm(net.call("gather", net.weight(WORDS, WIDTH), "tokens", axis=0), net.weight(LENGTH, WIDTH))
    for _ in range(layers):
        # A key's bias has a gradient of 0, whose rounding error could not be compared.
        q, k, v = linear(x), linear(x, bias=False), linear(x)
        x = add_and_norm(x, linear(net.call("attention", q, k, v, heads=HEADS, kv_heads=HEADS, causal=False)))
        x = add_and_norm(x, linear(net.call("gelu", linear(x, outputs=HIDDEN)), inputs=HIDDEN))
    return net


def count_ops(text: str) -> int:
    def count(function: Any) -> int:
        total = 0
        for op in function.regions[0].blocks[0].operations:
            if op.operation.name == "func.call":
                total += count(functions[op.attributes["callee"].value])
            elif op.operation.name not in ("func.return", "stablehlo.constant"):
                total += 1
        return total

    with mlir.make_ir_context():
        module = ir.Module.parse(text)
        functions = ir.SymbolTable(module.operation)
        return count(functions["main"])


def write(net: Network, grad: bool, folder: Path) -> tuple[list[str | Path], np.ndarray | None]:
    """The command's arguments for this network, and a cotangent."""
    (folder / "model.uf").write_text(net.text())
    if grad:
        return [folder / "model.uf", "--grad", "--wrt", ",".join(net.weights)], net.normal(BATCH, LENGTH, WIDTH)
    return [folder / "model.uf"], None


def compare(net: Network, grad: bool, lower: list[str], folder: Path) -> None:
    job, cotangent = write(net, grad, folder)
    feeds, results = folder / "in.safetensors", folder / "out.safetensors"
    save_file(net.data | net.weights | ({} if cotangent is None else {"grad_y": cotangent}), feeds)
    subprocess.run([*lower, "run", *job, "-i", feeds, "-o", results], check=True)
    measure.require_agreement("one layer", load_file(results), net.jitted()(net.data, net.weights, cotangent))


def print_times(row: str, net: Network, grad: bool, lower: list[str], folder: Path) -> None:
    job, cotangent = write(net, grad, folder)
    output, passes = folder / "model.mlir", []

    def ours() -> None:
        passes.append(measure.report(lower, *job, "--stats", "-o", output)["ms"])

    def theirs() -> Any:
        return net.jitted().lower(net.data, net.weights, cotangent)

    measure.settle()
    command, peer = measure.median_ms(ours, calls=PROCESSES), measure.median_ms(theirs)
    own = statistics.median(passes)
    own_ops, peer_ops = count_ops(output.read_text()), count_ops(theirs().as_text())
    measure.print_row(row, peer, own, peer / own, command, peer / command, peer_ops, own_ops, own_ops / peer_ops)


def main() -> None:
    parser = measure.arguments(__doc__, lower=True)
    parser.add_argument("--layers", type=int, help="default: 12 for BERT and 32 for Llama")
    args = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")

    times = ("JAX, ms", "our `--stats`, ms", "ratio", "our command, ms", "ratio")
    measure.print_header("model", *times, "JAX's ops", "our ops", "ours over JAX's")
    with tempfile.TemporaryDirectory() as folder:
        for name, build, layers in [("BERT", bert, args.layers or 12), ("Llama", llama, args.layers or 32)]:
            for grad in (False, True):
                row = f"{name}, {layers} layers" + (", with gradients" if grad else "")
                if re.search(args.only, row):
                    compare(build(1), grad, args.lower, Path(folder))
                    print_times(row, build(layers), grad, args.lower, Path(folder))


if __name__ == "__main__":
    main()
