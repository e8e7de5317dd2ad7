#!/usr/bin/env python3
"""Time every composite, and awkward layouts and dtypes, on `lower` and on PyTorch eager.

Each row is timed at a small and a large size, forward and with the gradient of every float input.
A cell is PyTorch's median time over ours. The results of the two must agree at the small size.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import measure
import torch
from measure import KEEP_MEMORY, median_ms
from safetensors.torch import load_file, save_file
from torch import Tensor
from width_cases import CASES, SIZES, Case

DTYPES = {"f16": torch.half, "bf16": torch.bfloat16, "f32": torch.float, "f64": torch.double}
DTYPES |= {"i8": torch.int8, "i64": torch.long}
INPUT = re.compile(r"(\w+): (\w+)\[([^]]*)\](?: in (-?\d+(?:\.\d+)?)\.\.(-?[\d.]+))?")


def spelt(text: str, sizes: dict[str, int]) -> str:
    return re.sub(r"\{(.*?)\}", lambda found: str(eval(found[1], {}, sizes)), text)


def sample(dtype: str, shape: str, low: str, high: str) -> Tensor:
    values = torch.empty(json.loads(f"[{shape}]"), dtype=torch.double).uniform_(float(low or -3), float(high or 3))
    return values.to(DTYPES[dtype])


def time_case(case: Case, size: str, args: argparse.Namespace, folder: Path) -> dict[str, list[float]]:
    """PyTorch's time and ours, for each mode."""
    declared = INPUT.findall(spelt(case.signature, SIZES[size]))
    inputs = {name: sample(*rest) for name, *rest in declared}
    signature = ", ".join(f"{name}: {dtype}[{shape}]" for name, dtype, shape, *_ in declared)
    body = spelt(case.body if " = " in case.body else f"y = {case.body}", SIZES[size])
    model, feeds, results = folder / "model.uf", folder / "in.safetensors", folder / "out.safetensors"
    model.write_text(f"fn main({signature}) {{ {body} return y }}")

    def time_lower(*flags: str, **more: Tensor) -> float:
        save_file(inputs | more, feeds)
        return measure.bench_ms(args.lower, model, *flags, "-i", feeds, seconds=args.seconds)

    y = case.peer(*inputs.values())
    times = {"fwd": [median_ms(lambda: case.peer(*inputs.values()), args.seconds), time_lower()]}
    if size == "small" and not case.is_random:
        subprocess.run([*args.lower, "run", model, "-i", feeds, "-o", results], check=True)
        tolerance = 5e-2 if y.element_size() == 2 else 1e-3
        torch.testing.assert_close(load_file(results)["y"], y, rtol=tolerance, atol=tolerance * y.abs().max().item())
    if case.has_gradient:
        leaves = {name: t.clone().requires_grad_(t.is_floating_point()) for name, t in inputs.items()}
        wrt, cotangent = [t for t in leaves.values() if t.requires_grad], torch.randn_like(y).contiguous()

        def gradients() -> dict[str, Tensor]:
            found = torch.autograd.grad(case.peer(*leaves.values()), wrt, cotangent, allow_unused=True)
            names = [name for name, t in leaves.items() if t.requires_grad]
            # Some gradients are mere views, such as a sum's. Ours are always written out.
            return {name: grad.contiguous() for name, grad in zip(names, found, strict=True) if grad is not None}

        own = time_lower("--grad", "--wrt", ",".join(gradients()), grad_y=cotangent)
        times["grad"] = [median_ms(gradients, args.seconds), own]
    return times


def main() -> None:
    if not KEEP_MEMORY.keys() <= os.environ.keys():
        os.execve(sys.executable, [sys.executable, *sys.argv], os.environ | KEEP_MEMORY)
    parser = measure.arguments(__doc__, lower=True)
    parser.add_argument("--seconds", type=float, default=0.1, help="for each cell (default: %(default)s)")
    args = parser.parse_args()

    torch.manual_seed(0)
    columns = [(size, mode) for size in SIZES for mode in ("fwd", "grad")]
    print("| row |", *(f"{size} {mode} |" for size, mode in columns), "our large ms |")
    print("| --- |" + " ---: |" * (len(columns) + 1))
    ratios: dict[tuple[str, str], list[float]] = {column: [] for column in columns}
    with tempfile.TemporaryDirectory() as folder:
        for case in (case for case in CASES if re.search(args.only, case.name)):
            times = {size: time_case(case, size, args, Path(folder)) for size in SIZES}
            row = {(size, mode): peer / own for size in SIZES for mode, (peer, own) in times[size].items()}
            for column, ratio in row.items():
                ratios[column].append(ratio)
            cells = (f"{row[column]:.2f} |" if column in row else "|" for column in columns)
            print(
                f"| {case.name} |",
                *cells,
                " / ".join(f"{own:.3g}" for _, own in times["large"].values()),
                "|",
                flush=True,
            )
    means = (f"**{statistics.geometric_mean(found):.2f}** |" if found else "|" for found in ratios.values())
    print("| **geometric mean** |", *means, "|")


if __name__ == "__main__":
    main()
