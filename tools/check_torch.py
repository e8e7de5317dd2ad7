#!/usr/bin/env python3
"""Compare twelve tiny architectures with eager PyTorch through a `.pt2` file, `from_torch` and `torch.compile`.

Each is in training mode without dropout. Its output, the gradient of every weight and its updated buffers must agree
with eager's in float64. Needs the package unfuse, transformers, timm and safetensors.
"""

import argparse
import copy
import logging
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import timm
import torch
import transformers
from check_architectures import ATOL, RTOL, Architecture, Positional, Tensors, from_config, image, text
from check_architectures import architectures as exported_to_onnx
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

import unfuse

# Runs a model on inputs and a cotangent. It gives `y`, `grad_<weight>` and `new_<buffer>`.
Way = Callable[[nn.Module, Tensors, Tensor], Tensors]


def architectures() -> dict[str, Architecture]:
    def speech(batch: int, length: int) -> Tensors:
        return {"input_features": torch.randn(batch, 8, 20), "decoder_input_ids": torch.randint(3, 50, (batch, length))}

    tokens = {"vocab_size": 50, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
    layers = {"layers": 1, "attention_heads": 2, "ffn_dim": 24}
    sides = {f"{side}_{key}": size for side in ("encoder", "decoder") for key, size in layers.items()}
    whisper = from_config(
        "whisper", d_model=16, num_mel_bins=8, max_source_positions=10, use_cache=False, **tokens, **sides
    )
    vit = {"img_size": 32, "patch_size": 8, "embed_dim": 16, "depth": 2, "num_heads": 2, "num_classes": 5}
    resnet = {"channels": (8, 8, 16, 16), "zero_init_last": False, "num_classes": 5}
    known = exported_to_onnx()
    return {
        "gpt2": text("gpt2", head=transformers.AutoModelForCausalLM),
        "bert": text("bert"),
        "llama": text("llama", num_key_value_heads=2),
        "whisper": Architecture(whisper, speech, (), (9, 9, 9)),
        "resnet": image(lambda: timm.models.ResNet(timm.models.BasicBlock, (1, 1, 1, 1), **resnet), (96, 128, 128)),
        "vit": image(lambda: timm.models.VisionTransformer(**vit), (32, 32, 32)),
    } | {name: known[name] for name in ("gemma2", "t5", "deberta-v2", "swin", "convnext-v2", "efficientnet")}


def without_dropout(model: nn.Module) -> nn.Module:
    for module in model.train().modules():
        for name in ("p", "drop_prob", "dropout", "attention_dropout", "activation_dropout"):
            if isinstance(vars(module).get(name), float):
                setattr(module, name, 0.0)
        # Whisper branches on a random number to skip layers, which no graph can hold.
        module.training = not hasattr(module, "layerdrop")
    return model


def trained(model: nn.Module) -> Tensors:
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}


def step(
    model: nn.Module, inputs: Tensors, cotangent: Tensor, backend: str | None = None, dynamic: bool = False
) -> Tensors:
    model = copy.deepcopy(model)
    before = {name: buffer.clone() for name, buffer in model.named_buffers()}
    y = (torch.compile(model, backend=backend, fullgraph=True, dynamic=dynamic) if backend else model)(*inputs.values())
    gradients = torch.autograd.grad(y, list(trained(model).values()), cotangent.to(y.dtype), materialize_grads=True)
    updated = {f"new_{name}": buffer for name, buffer in model.named_buffers() if not buffer.equal(before[name])}
    return {"y": y.detach()} | {f"grad_{name}": g for name, g in zip(trained(model), gradients, strict=True)} | updated


def ways(architecture: Architecture, dynamic: bool) -> dict[str, Way]:
    """With dynamic sizes, the export sees other ones than the comparison."""
    example = tuple(architecture.inputs(3, architecture.lengths[0]).values())
    axes = {axis: torch.export.Dim.DYNAMIC for axis in (0, *architecture.long_axes)}
    options: dict[str, Any] = {"dynamic_shapes": ((axes,) * len(example),)} if dynamic else {}

    def file(model: nn.Module, inputs: Tensors, cotangent: Tensor) -> Tensors:
        exported = torch.export.export(model, example, **options)
        signature = exported.graph_signature
        [y] = signature.user_outputs
        with tempfile.TemporaryDirectory() as folder:
            path, given, got = (f"{folder}/{name}" for name in ("model.pt2", "in.safetensors", "out.safetensors"))
            torch.export.save(exported, path)
            save_file(dict(zip(signature.user_inputs, inputs.values(), strict=True)) | {f"grad_{y}": cotangent}, given)
            command = [sys.executable, "-m", "unfuse", "run", path, "--grad", "--of", y, "-i", given, "-o", got]
            done = subprocess.run(command, capture_output=True, text=True, check=False)
            if done.returncode != 0:
                raise ValueError(done.stderr)
            return {"y" if name == y else name: value.clone() for name, value in load_file(got).items()}

    def from_torch(model: nn.Module, inputs: Tensors, cotangent: Tensor) -> Tensors:
        program = unfuse.from_torch(model, example, input_names=list(inputs), output_names=["y"], **options)
        outputs = program.grad(of=["y"]).run(inputs | {"grad_y": cotangent})
        return {name: torch.from_numpy(array) for name, array in outputs.items()}

    return {"pt2": file, "from_torch": from_torch, "compile": partial(step, backend="unfuse_strict", dynamic=dynamic)}


def check(architecture: Architecture, way: Way, dynamic: bool) -> int:
    """The number of values that were compared. Raises ValueError at the first that differs."""
    torch.manual_seed(0)
    inputs = (
        architecture.inputs(2, architecture.lengths[2]) if dynamic else architecture.inputs(3, architecture.lengths[0])
    )
    model = without_dropout(Positional(architecture.build(), list(inputs)))
    with torch.no_grad():  # A bias of 0 hides a fault.
        for weight in model.parameters():
            weight += 0.05 * torch.randn_like(weight)
        cotangent = torch.randn(model(*inputs.values()).shape)
    wide = {name: x.double() if x.is_floating_point() else x for name, x in inputs.items()}
    expected = step(copy.deepcopy(model).double(), wide, cotangent)
    found = way(model, inputs, cotangent)
    for name, want in expected.items():
        atol = ATOL * max(1.0, want.abs().max().item())
        if name not in found or found[name].shape != want.shape:
            raise ValueError(f"{name} is missing, or lacks the shape {list(want.shape)}")
        if not torch.allclose(found[name].double(), want.double(), RTOL, atol):
            raise ValueError(f"{name} is off by {(found[name] - want).abs().max():.2e}, where {atol:.2e} is allowed")
    return len(expected)


def main() -> int:
    known = architectures()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", help=f"default: all of {' '.join(known)}")
    parser.add_argument("--ways", nargs="+", default=["pt2", "from_torch", "compile"], help="default: %(default)s")
    parser.add_argument("--dynamic", action="store_true", help="leave the batch size and the lengths open")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)

    failed = 0
    for name in args.names or known:
        for way in args.ways:
            torch.compiler.reset()
            try:
                outcome = f"ok, {check(known[name], ways(known[name], args.dynamic)[way], args.dynamic)} values"
            except (ValueError, RuntimeError, unfuse.Error) as error:
                failed += 1
                outcome = f"FAILED: {' '.join(str(error).split())[:500]}"
            print(f"{name:14}{way:12}{outcome}", flush=True)
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
