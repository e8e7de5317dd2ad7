"""Programs inside JAX: on one device, and across two processes."""

import importlib.metadata
import runpy
import subprocess
import sys
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pytest
from jax import numpy as jnp
from numpy.typing import NDArray
from packaging.requirements import Requirement

import unfuse
import unfuse.jax

EXAMPLE = Path(__file__).parents[2] / "examples/data_parallel.py"

# Runs inside new namespaces: it brings up `lo`, the only interface, and names the host so that Gloo binds there.
ON_LOOPBACK = """
import fcntl, os, socket, struct, sys
SIOCSIFFLAGS, IFF_UP = 0x8914, 1
fcntl.ioctl(socket.socket(), SIOCSIFFLAGS, struct.pack("16sH14x", b"lo", IFF_UP))
socket.sethostname("localhost")
os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
"""

LOSS = unfuse.parse("fn main(x: f32[n, 4], labels: i64[n]) { loss, logs = cross_entropy(x, labels) return loss }")


def test_one_function_serves_every_shape() -> None:
    loss = jax.jit(unfuse.jax.function(LOSS))
    for rows in (1, 6):
        x = np.random.default_rng(0).standard_normal((rows, 4), np.float32)
        inputs: dict[str, NDArray[Any]] = {"x": x, "labels": np.arange(rows) % 4}
        np.testing.assert_allclose(loss(inputs)["loss"], LOSS.run(inputs)["loss"], 1e-6)


def test_jax_differentiates_through_it() -> None:
    x, labels, loss = jnp.arange(8.0).reshape(2, 4) / 3, jnp.array([3, 0]), unfuse.jax.function(LOSS)
    ours = jax.jit(jax.grad(lambda x: loss({"x": x * x, "labels": labels})["loss"]))(x)
    theirs = jax.grad(lambda x: -jax.nn.log_softmax(x * x)[jnp.arange(2), labels].mean())(x)
    np.testing.assert_allclose(ours, theirs, 1e-5, 1e-6)


def test_a_seed_gives_the_numbers_of_the_executor() -> None:
    program = unfuse.parse("fn main(seed: f32[n]) { y = uniform(shape=[n]) return y }")
    draw, inputs = unfuse.jax.function(program), {"seed": np.zeros(5, np.float32)}
    np.testing.assert_array_equal(jax.jit(draw)(inputs, seed=9)["y"], program.run(inputs, seed=9)["y"])
    with pytest.raises(unfuse.Error, match="needs a seed"):
        draw(inputs)


def test_a_wrong_dtype_is_not_converted() -> None:
    with pytest.raises(unfuse.Error, match="input 'labels' must be int64, but it is float32"):
        unfuse.jax.function(LOSS)({"x": np.ones((2, 4), np.float32), "labels": np.ones(2, np.float32)})


@pytest.mark.skipif(sys.platform != "linux", reason="it needs Linux's namespaces to stay on loopback")
def test_two_processes_get_the_gradients_of_one(tmp_path: Path) -> None:
    isolated = ["unshare", "--map-root-user", "--net", "--uts", sys.executable, "-c", ON_LOOPBACK]
    command = [*isolated, str(EXAMPLE), "--steps", "21", "--gradients", str(tmp_path / "first.npz")]
    printed = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
    assert printed.returncode == 0, printed.stderr

    example = runpy.run_path(str(EXAMPLE))
    program = unfuse.load(example["classifier"]()).grad(wrt=["w1", "b1", "w2", "b2"])
    found = np.load(tmp_path / "first.npz")
    for name, expected in program.run(example["batch"](0) | {"grad_loss": np.float32(1)}).items():
        np.testing.assert_allclose(found[name], expected, 1e-4, 1e-6, err_msg=name)
    first, last = (float(line.split()[-1]) for line in printed.stdout.splitlines() if line.startswith("step"))
    assert last < first / 2


def test_the_extra_admits_the_last_jax_of_python_3_10() -> None:
    requirements = [Requirement(line) for line in importlib.metadata.requires("unfuse") or []]
    environment = {"python_version": "3.10", "python_full_version": "3.10.0", "extra": "jax"}
    (chosen,) = (each for each in requirements if each.marker and each.marker.evaluate(environment))
    assert chosen.name == "jax"
    assert "0.6.2" in chosen.specifier
