"""Compare a back end with the cases that `lower ops --cases` writes.

    python -m unfuse.cases CASES BACKEND.py

The file defines `KERNELS`, as `Program.interpret` takes them.
"""

import argparse
import json
import runpy
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import Error, Node, Program, load, load_tensors

Kernels = Mapping[str, Callable[..., Any]] | Callable[..., Any]
MODELS = ("model.uf", "model.onnx", "model.json")


def find(folder: str | Path) -> list[Path]:
    """The cases in a folder, at any depth."""
    return sorted({model.parent for name in MODELS for model in Path(folder).rglob(name)})


def fault(case: Path, kernels: Kernels) -> str | None:
    """What is wrong with the kernels on one case, if anything."""
    source = load(next(case / name for name in MODELS if (case / name).exists()))
    settings = json.loads((case / "case.json").read_text()) if (case / "case.json").exists() else {}
    for data in sorted(case.glob("data*/")) or [case]:
        inputs, expected = _tensors(data, "inputs") | _tensors(data, "cotangents"), _tensors(data, "outputs")
        gradients = _tensors(data, "grads")
        program = source.grad([name.removeprefix("grad_") for name in gradients]) if gradients else source
        try:
            outputs = _lowered(program, kernels).interpret(inputs, kernels)
        except Exception as error:  # noqa: BLE001 - whatever a kernel raises fails this case alone
            return f"{type(error).__name__}: {error}"
        for name, right in (expected | gradients).items():
            if difference := _difference(np.asarray(outputs[name]), right, settings):
                return f"{name}: {difference}"
    return None


def _tensors(folder: Path, name: str) -> dict[str, NDArray[Any]]:
    path = folder / f"{name}.safetensors"
    return load_tensors(path) if path.exists() else {}


def _composites(nodes: list[Node]) -> set[str]:
    inner = (_composites(region.nodes) for node in nodes for region in node.regions)
    return {node.op for node in nodes if node.is_composite}.union(*inner)


def _lowered(program: Program, kernels: Kernels) -> Program:
    """Composites stay whole where there are kernels for them. A case of one primitive must not be simplified away."""
    composites = _composites(program.nodes)
    kept = composites & kernels.keys() if isinstance(kernels, Mapping) else set()
    return program.lower(keep=sorted(kept)) if composites else program


def _difference(found: NDArray[Any], right: NDArray[Any], settings: dict[str, float]) -> str | None:
    if (found.dtype, found.shape) != (right.dtype, right.shape):
        return f"it is {found.dtype}{list(found.shape)}, and must be {right.dtype}{list(right.shape)}"
    if right.dtype.kind in "biu":
        wrong = found != right
    else:
        found, right = found.astype(np.float64), right.astype(np.float64)
        largest = np.abs(right[np.isfinite(right)]).max(initial=1.0)
        rtol, atol = settings.get("rtol", 1e-4), settings.get("atol", 5e-5 * largest)
        wrong = ~np.isclose(found, right, rtol, atol, equal_nan=True)
    if not wrong.any():
        return None
    return f"{wrong.sum()} of {wrong.size} differ; the first is {found[wrong][0]}, and must be {right[wrong][0]}"


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m unfuse.cases", description=__doc__.splitlines()[0])
    parser.add_argument("cases", type=Path, help="a case, or a folder of cases")
    parser.add_argument("backend", help="a Python file that defines KERNELS")
    args = parser.parse_args()
    cases = find(args.cases)
    if not cases:
        parser.error(f"{args.cases} holds no case; `lower ops --cases {args.cases}` writes them")
    kernels = runpy.run_path(args.backend).get("KERNELS")
    if kernels is None:
        parser.error(f"{args.backend} does not define KERNELS")
    failed = 0
    for case in cases:
        try:
            cause = fault(case, kernels)
        except Error as error:
            cause = f"the case cannot be read: {error}"
        if cause:
            failed += 1
            print(f"FAIL {case.name}: {cause}")
    print(f"{len(cases) - failed} passed, {failed} failed")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
