"""What the scripts of this folder share: the timer, the command, processes of their own, and tables. Linux only."""

import argparse
import json
import multiprocessing
import os
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar
from unittest import mock

import numpy as np

T = TypeVar("T")
Arrays = dict[str, np.ndarray]

CORES = len(os.sched_getaffinity(0))
WARM_UP_CALLS = 2
# Else a peer would pay for fresh pages at each large output.
KEEP_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(1 << 34), "MALLOC_TRIM_THRESHOLD_": str(1 << 34), "MALLOC_ARENA_MAX": "1"}


def once_ms(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return (time.perf_counter() - start) * 1e3


def median_ms(call: Callable[[], object], seconds: float = 0, calls: int = 5) -> float:
    """The median of warm calls: at least that many, for at least that long."""
    for _ in range(WARM_UP_CALLS):
        call()
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(times) < calls or time.perf_counter() < deadline:
        times.append(once_ms(call))
    return statistics.median(times)


def settle() -> None:
    """A runtime's threads spin for a while after its last call, and would slow the next one to be timed."""
    time.sleep(0.3)


def peak_mib() -> float:
    """This process's peak resident memory. `ru_maxrss` would start from its parent's."""
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1024


def arguments(description: str | None, *, lower: bool) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", default="", metavar="REGEX", help="just the rows with such a name")
    if lower:
        path = "target/release/lower"
        parser.add_argument("--lower", nargs=1, default=[path], metavar="PATH", help=f"default: {path}")
    return parser


def report(lower: Sequence[str], *args: str | Path, env: Mapping[str, str] = {}) -> dict[str, Any]:
    """What the command says with `--json`."""
    return json.loads(subprocess.check_output([*lower, *args, "--json"], env={**os.environ, **env}))


def bench_ms(lower: Sequence[str], *args: str | Path, seconds: float, env: Mapping[str, str] = {}) -> float:
    return report(lower, "bench", *args, "--seconds", str(seconds), env=env)["median_ms"]


@contextmanager
def worker(env: Mapping[str, str] = {}) -> Iterator[ProcessPoolExecutor]:
    """A new interpreter, which shares no threads, caches or memory with this one."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        with mock.patch.dict(os.environ, env):
            # The first task starts it.
            process.submit(int).result()
        yield process


def in_fresh_process(call: Callable[..., T], *args: object, env: Mapping[str, str] = {}) -> T:
    with worker(env) as process:
        return process.submit(call, *args).result()


def onnx_runtime_session(model: Path | bytes) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    # By default it counts the machine's physical cores, and not those that we may use.
    options.intra_op_num_threads = CORES
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def difference(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> float:
    """The largest difference in any of their results, as a share of that result's largest finite value."""
    worst = 0.0
    for name in theirs:
        own, peer = np.asarray(ours[name], np.float64), np.asarray(theirs[name], np.float64)
        if own.shape != peer.shape:
            return np.inf
        unequal = (own != peer) & ~(np.isnan(own) & np.isnan(peer))
        error = np.abs(own[unequal] - peer[unequal]).max(initial=0)
        scale = np.abs(peer[np.isfinite(peer)]).max(initial=0) or 1
        worst = max(worst, np.inf if np.isnan(error) else error / scale)
    return worst


def require_agreement(what: str, ours: Mapping[str, Any], theirs: Mapping[str, Any], tolerance: float = 1e-3) -> None:
    if (found := difference(ours, theirs)) > tolerance:
        raise ValueError(f"{what}: the results differ by {found:.2g} of the largest")


def print_row(*cells: str | float) -> None:
    def spelt(cell: str | float) -> str:
        if isinstance(cell, str):
            return cell
        return f"{cell:,.0f}" if isinstance(cell, int) or cell >= 100 else f"{cell:#.3g}"

    print("|", " | ".join(map(spelt, cells)), "|", flush=True)


def print_header(*titles: str) -> None:
    print_row(*titles)
    print_row("---", *["---:"] * (len(titles) - 1))


def print_summary(title: str, ratios: Mapping[str, float]) -> None:
    if ratios:
        mean = statistics.geometric_mean(ratios.values())
        worst = ", ".join(f"{row} {ratios[row]:.2f}" for row in sorted(ratios, key=ratios.__getitem__)[:3])
        print(f"\n{title}: the geometric mean of {len(ratios)} rows is {mean:.2f}. The worst: {worst}.")
