"""Train an ONNX model on several processes, each of which holds a share of every batch.

    python examples/data_parallel.py                  two processes on 127.0.0.1
    python examples/data_parallel.py --coordinator HOST:PORT --processes N --rank R      on each machine of a cluster

unfuse derives the gradient graph, and XLA adds up the processes' gradients. It needs `pip install jax onnx`.
"""

import argparse
import socket
import subprocess
import sys
from pathlib import Path
from typing import Any

import jax
import numpy as np
import onnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from numpy.typing import NDArray

import unfuse
import unfuse.jax

FEATURES, HIDDEN, CLASSES = 16, 64, 4
BATCH, RATE = 256, 0.5

Arrays = dict[str, NDArray[Any]]


def classifier() -> onnx.ModelProto:
    """Two layers and their loss. Any ONNX model whose output is its loss can stand in for it."""
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["" : 21]>
        classifier (float[batch, {FEATURES}] x, int64[batch] labels) => (float loss) {{
            hidden = Gemm (x, w1, b1)
            active = Gelu (hidden)
            scores = Gemm (active, w2, b2)
            loss = SoftmaxCrossEntropyLoss (scores, labels)
        }}""")
    random = np.random.default_rng(0)
    shapes = {"w1": (FEATURES, HIDDEN), "b1": (HIDDEN,), "w2": (HIDDEN, CLASSES), "b2": (CLASSES,)}
    for name, shape in shapes.items():
        model.graph.initializer.append(
            onnx.numpy_helper.from_array(random.standard_normal(shape, np.float32) / 4, name)
        )
    return model


def batch(step: int) -> Arrays:
    """Points, each labelled with the quadrant of its first two features."""
    x = np.random.default_rng(step).standard_normal((BATCH, FEATURES), np.float32)
    return {"x": x, "labels": (x[:, 0] > 0) * 2 + (x[:, 1] > 0)}


def train(steps: int, gradients_file: Path | None) -> None:
    program, initial = unfuse.load(classifier()).split_weights()
    loss_and_gradients = unfuse.jax.function(program.grad(wrt=list(initial)))

    mesh = Mesh(jax.devices(), ("batch",))
    whole, shared_out = NamedSharding(mesh, PartitionSpec()), NamedSharding(mesh, PartitionSpec("batch"))

    def update(weights: dict[str, jax.Array], data: dict[str, jax.Array]) -> tuple[dict[str, jax.Array], ...]:
        results = loss_and_gradients({**weights, **data, "grad_loss": np.float32(1)})
        return {name: weight - RATE * results[f"grad_{name}"] for name, weight in weights.items()}, results

    def own_share(rows: NDArray[Any]) -> jax.Array:
        return jax.make_array_from_process_local_data(
            shared_out, np.split(rows, jax.process_count())[jax.process_index()]
        )

    step_once, weights = jax.jit(update, out_shardings=whole), jax.device_put(initial, whole)
    for step in range(steps):
        weights, results = step_once(weights, {name: own_share(rows) for name, rows in batch(step).items()})
        loss = float(results["loss"])
        if jax.process_index() == 0 and (step % 20 == 0 or step == steps - 1):
            print(f"step {step:3}  loss {loss:.4f}", flush=True)
        if jax.process_index() == 0 and step == 0 and gradients_file:
            np.savez(gradients_file, **jax.device_get(results))


def launch(processes: int) -> int:
    """Run this script once for each rank, on a free port of this machine."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        coordinator = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, *sys.argv, "--coordinator", coordinator, "--rank"]
    workers = [subprocess.Popen([*command, str(rank)]) for rank in range(processes)]
    return max(abs(worker.wait()) for worker in workers)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--coordinator", help="the address that rank 0 listens on")
    parser.add_argument("--processes", type=int, default=2, help="how many there are in all (default: 2)")
    parser.add_argument("--rank", type=int, default=0, help="which of them this is, from 0")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--gradients", type=Path, metavar="FILE.npz", help="save the first step's loss and gradients")
    args = parser.parse_args()
    if args.coordinator is None:
        return launch(args.processes)
    jax.distributed.initialize(args.coordinator, args.processes, args.rank, coordinator_bind_address=args.coordinator)
    train(args.steps, args.gradients)
    return 0


if __name__ == "__main__":
    sys.exit(main())
