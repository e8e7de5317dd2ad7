"""Life in a long-running process: forks, signals, pickles, memory, and arrays that misbehave."""

import contextlib
import copy
import itertools
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import pytest

import unfuse

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="these fork, and read /proc"),
    pytest.mark.filterwarnings("ignore:.*fork"),
]

# A child that hangs is ended after so many seconds.
PATIENCE = 60


def scaling(weights: Any) -> onnx.ModelProto:
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["" : 21]> g (float[1] x) => (float[{len(weights)}] y) {{ y = Mul (x, w) }}'
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.array(weights, np.float32), "w"))
    return model


def in_child(work: Callable[[], object]) -> str:
    """What a function returns in a forked child, as text."""
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(PATIENCE)
            os.write(writer, str(work()).encode())
        finally:
            os._exit(0)
    os.close(writer)
    assert os.waitpid(child, 0)[1] == 0
    with os.fdopen(reader) as pipe:
        return pipe.read()


@contextlib.contextmanager
def beside(work: Callable[[int], object]) -> Iterator[None]:
    """Another thread calls a function with 0, 1, 2 and so on meanwhile."""
    stop = threading.Event()

    def repeat() -> None:
        for turn in itertools.takewhile(lambda _: not stop.is_set(), itertools.count()):
            work(turn)

    thread = threading.Thread(target=repeat)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def test_a_fork_beside_a_thread_that_lowers_plans_and_runs() -> None:
    text = "fn main(x: f32[n, m]) { a = layer_norm(x) y = softmax(a) return y }"
    shared = unfuse.parse(text)

    def run(turn: int) -> list[float]:
        inputs = {"x": np.ones((turn % 100 + 1, 2), np.float32)}
        return [program.run(inputs)["y"][0, 0].item() for program in (shared, unfuse.parse(text))]

    with beside(run):
        assert {in_child(lambda: run(0)) for _ in range(30)} == {"[0.5, 0.5]"}


FORKS_BESIDE_A_FIRST_RUN = f"""
import os, signal, threading, ml_dtypes, numpy as np, unfuse

program = unfuse.parse("fn main(x: f32[1]) {{ a = cast(x, to=bf16) b = cast(x, to=i8) return a, b }}")
inputs = {{"x": np.ones(1, np.float32)}}

def use():
    program.run(inputs)
    return program.nodes

thread, children = threading.Timer(0.01, use), []
thread.start()
while thread.is_alive():
    if (child := os.fork()) == 0:
        signal.alarm({PATIENCE})
        use()
        os._exit(0)
    children.append(child)
assert not any([os.waitpid(child, 0)[1] for child in children])
"""


def test_a_fork_beside_the_first_run_of_a_process() -> None:
    subprocess.run([sys.executable, "-c", FORKS_BESIDE_A_FIRST_RUN], check=True)


def test_a_forked_child_starts_its_own_helpers() -> None:
    program = unfuse.parse("fn main(x: f32[n]) { y = exp(x) return y }")

    def has_helpers() -> bool:
        program.run({"x": np.ones(1 << 20, np.float32)})
        return len(os.listdir("/proc/self/task")) > 1

    has_helpers()
    if not any(task.read_text().startswith("unfuse-") for task in Path("/proc/self/task").glob("*/comm")):
        pytest.skip("there is only one core")
    assert in_child(has_helpers) == "True"


def test_forked_children_draw_their_own_numbers() -> None:
    program = unfuse.parse("fn main() { y = normal(shape=[4]) return y }")
    program.run({})
    assert len({in_child(lambda: program.run({})["y"]) for _ in range(3)}) == 3


def test_ctrl_c_stops_a_run() -> None:
    # These 2^46 multiplications would take many minutes.
    products = " ".join(f"v{step + 1} = dot(v{step}, v0, contract=[[1], [0]])" for step in range(1024))
    program = unfuse.parse(f"fn main(v0: f32[4096, 4096]) {{ {products} return v1024 }}")

    def interrupted() -> bool:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
        try:
            program.run({"v0": np.zeros((4096, 4096), np.float32)})
        except KeyboardInterrupt:
            return True
        return False

    assert in_child(interrupted) == "True"


ENDLESS = """fn main() {
  yes: bool[] = const(true)
  zero: f32[] = const(0.0)
  _, y = loop() for (while go = yes, a = zero) { b = cos(a) more = compare(b, 2.0, op=lt) return more, b }
  return y
}"""


@pytest.mark.parametrize("call", [lambda p: p.run({}), lambda p: p.interpret({}, {}, fallback=True)])
def test_ctrl_c_stops_a_loop_that_never_ends(call: Callable[[unfuse.Program], object]) -> None:
    program = unfuse.parse(ENDLESS)

    def interrupted() -> bool:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
        try:
            call(program)
        except KeyboardInterrupt:
            return True
        return False

    assert in_child(interrupted) == "True"


@pytest.mark.parametrize("options", [[], ["--fused"], ["-o", "y.safetensors"]])
def test_ctrl_c_stops_the_command_in_such_a_loop(tmp_path: Path, options: list[str]) -> None:
    (tmp_path / "endless.uf").write_text(ENDLESS)
    command = subprocess.Popen([sys.executable, "-m", "unfuse", "run", "endless.uf", *options], cwd=tmp_path)
    try:
        with pytest.raises(subprocess.TimeoutExpired):
            command.wait(2)
        command.send_signal(signal.SIGINT)
        assert command.wait(PATIENCE) in (-signal.SIGINT, 128 + signal.SIGINT)
    finally:
        command.kill()
    assert os.listdir(tmp_path) == ["endless.uf"]


def first_output(program: unfuse.Program) -> list[float]:
    return program.run({"x": np.array([2], np.float32)})["y"].tolist()


def test_a_program_pickles_and_copies_with_its_weights() -> None:
    weights = np.arange(1000)
    for program in unfuse.load(scaling(weights)), unfuse.load(scaling(weights)).lower():
        for twin in pickle.loads(pickle.dumps(program)), copy.deepcopy(program), copy.copy(program):
            assert first_output(twin) == (2 * weights).tolist()
            assert list(twin.split_weights()[1]) == ["w"]
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply(first_output, [program]) == (2 * weights).tolist()


def test_a_program_outlives_its_file(tmp_path: Path) -> None:
    onnx.save(scaling(np.ones(5 << 20)), tmp_path / "model.onnx")
    program = unfuse.load(tmp_path / "model.onnx")
    onnx.save(scaling([3]), tmp_path / "model.onnx")
    assert (program.run({"x": np.array([2], np.float32)})["y"] == 2).all()


def test_freed_outputs_return_their_memory() -> None:
    def megabytes() -> int:
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") >> 20

    program = unfuse.parse("fn main(x: f32[n]) { y = neg(x) return y }")
    inputs = {"x": np.ones(1 << 20, np.float32)}
    outputs = [program.run(inputs) for _ in range(100)]
    held = megabytes()
    del outputs
    assert held - megabytes() > 300


@pytest.mark.parametrize("op", ["gather(x, i, axis=0)", "scatter(x, i, x, axis=0, op=max)"])
def test_indices_that_another_thread_changes_are_never_used_unchecked(op: str) -> None:
    program = unfuse.parse(f"fn main(x: f32[n], i: i64[n]) {{ y = {op} return y }}")
    x, indices = np.ones(1 << 18, np.float32), np.zeros(1 << 18, np.int64)

    def outcomes() -> set[str]:
        seen = set()
        with beside(lambda turn: indices[-4096:].fill(turn % 2 << 45)):
            for _ in range(50):
                try:
                    seen.add(str((program.run({"x": x, "i": indices})["y"] == 1).all()))
                except unfuse.Error as error:
                    seen.add(str("is out of range" in str(error)))
        return seen

    assert in_child(outcomes) == "{'True'}"


def test_any_nonzero_byte_is_true() -> None:
    program = unfuse.parse("fn main(x: bool[3]) { y = cast(x, to=f32) return x, y }")
    outputs = program.run({"x": np.array([0, 2, 255], np.uint8).view(np.bool_)})
    assert outputs["x"].view(np.uint8).tolist() == outputs["y"].tolist() == [0, 1, 1]


def test_a_subclass_cannot_misreport_its_memory() -> None:
    class Liar(np.ndarray[Any, Any]):
        def astype(self, *_: Any, **__: Any) -> Any:
            return np.broadcast_to(np.float32(7), self.shape)

    x = np.arange(2000, dtype=np.float32)[::2]
    program = unfuse.parse("fn main(x: f32[n]) { y = neg(x) return y }")
    np.testing.assert_array_equal(program.run({"x": x.view(Liar)})["y"], -x)
