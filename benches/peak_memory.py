#!/usr/bin/env python3
"""Print the peak resident memory of a gradient run on `lower` and on PyTorch eager, in MiB. Linux only.

DIR holds the two cases that `time_models.py` writes. PyTorch's peak is given for the whole process, and without
what its imports take.
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path


def peak_of_torch(name: str, case: Path) -> str:
    import timm
    import torch
    from safetensors.torch import load_file
    from transformers import BertModel

    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    inputs, [cotangent] = load_file(case / "inputs.safetensors"), load_file(case / "cotangents.safetensors").values()
    if name == "minilm":
        net = BertModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2", add_pooling_layer=False).eval()
        torch.autograd.grad(net(**inputs)[0], [*net.parameters()], cotangent)
    else:
        net = timm.create_model("resnet18.a1_in1k", pretrained=True).eval().requires_grad_(False)
        torch.autograd.grad(net(inputs["x"].requires_grad_()), inputs["x"], cotangent)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return f"{peak // 1024} ({(peak - before) // 1024} without imports)"


def peak_of_lower(command: str, case: Path, flags: list[str]) -> float:
    from safetensors.numpy import load_file, save_file

    with tempfile.NamedTemporaryFile(suffix=".safetensors") as feeds:
        save_file(load_file(case / "inputs.safetensors") | load_file(case / "cotangents.safetensors"), feeds.name)
        args = [command, "bench", str(case / "model.onnx"), "--grad", *flags, "-i", feeds.name]
        _, status, usage = os.wait4(subprocess.Popen(args, stdout=subprocess.DEVNULL).pid, 0)
    if status:
        sys.exit(f"{' '.join(args)} failed")
    return usage.ru_maxrss / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("dir", type=Path)
    parser.add_argument("--lower", default="target/release/lower", help="default: %(default)s")
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        return print(peak_of_torch(args.worker, args.dir / args.worker))
    for name, flags in [("minilm", []), ("resnet18", ["--wrt", "x"])]:
        peer = subprocess.check_output([sys.executable, *sys.argv, "--worker", name], stderr=subprocess.DEVNULL)
        print(f"{name}: torch {peer.decode().strip()}, lower {peak_of_lower(args.lower, args.dir / name, flags):.0f}")


if __name__ == "__main__":
    main()
