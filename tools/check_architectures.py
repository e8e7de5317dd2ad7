#!/usr/bin/env python3
"""Export small random models with both of PyTorch's ONNX exporters, and compare `lower` with PyTorch.

Each model is exported once, with dynamic sizes. Its output, and the gradients of its float inputs and of every weight
that keeps its name, are then compared with PyTorch's in float64 at two sizes, neither of which the exporter saw.
Needs torch, transformers, timm, onnx, onnxscript and safetensors.
"""

import argparse
import contextlib
import copy
import io
import logging
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
import timm
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

Tensors = dict[str, Tensor]

RTOL = 1e-4
ATOL = 5e-5  # of the largest expected value, or of 1 if that is larger


@dataclass
class Architecture:
    build: Callable[[], nn.Module]
    # The inputs for a batch size and a length. Axis 0 is the batch.
    inputs: Callable[[int, int], Tensors]
    # The axes of each input that have that length.
    long_axes: tuple[int, ...]
    # The length for the export, then those for the comparisons.
    lengths: tuple[int, int, int]


class Positional(nn.Module):
    """Gives a model positional inputs and one output."""

    def __init__(self, model: nn.Module, names: list[str]) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs: Tensor) -> Tensor:
        y = self.model(*inputs) if self.names == ["x"] else self.model(**dict(zip(self.names, inputs, strict=True)))
        first: Tensor = y if isinstance(y, Tensor) else y[0]
        return first


def from_config(kind: str, head: Any = transformers.AutoModel, **settings: Any) -> Callable[[], nn.Module]:
    return lambda: head.from_config(transformers.AutoConfig.for_model(kind, **settings))


def text(kind: str, *, decoder: bool = False, **settings: Any) -> Architecture:
    def inputs(batch: int, length: int) -> Tensors:
        mask = torch.ones(batch, length, dtype=torch.int64)
        mask[-1, -2:] = 0
        named = {"input_ids": torch.randint(3, 50, (batch, length)), "attention_mask": mask}
        return named | ({"decoder_input_ids": torch.randint(3, 50, (batch, length))} if decoder else {})

    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}
    common = {"vocab_size": 50, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "use_cache": False}
    return Architecture(from_config(kind, **(sizes | common | settings)), inputs, (1,), (9, 6, 14))


def image(build: Callable[[], nn.Module], sides: tuple[int, int, int], name: str = "x") -> Architecture:
    axes = (2, 3) if len(set(sides)) > 1 else ()
    return Architecture(build, lambda batch, side: {name: torch.randn(batch, 3, side, side)}, axes, sides)


def timm_model(name: str, sides: tuple[int, int, int], **settings: Any) -> Architecture:
    return image(lambda: timm.create_model(name, num_classes=5, **settings), sides)


def efficientnet() -> nn.Module:
    """Two blocks with TensorFlow's padding, which is computed from the image's size."""
    blocks = timm.models.efficientnet.decode_arch_def([["ds_r1_k3_s1_e1_c8_se0.25"], ["ir_r1_k5_s2_e2_c16_se0.25"]])
    model: nn.Module = timm.models.EfficientNet(blocks, 5, 16, stem_size=8, pad_type="same", act_layer=nn.Hardswish)
    return model


def architectures() -> dict[str, Architecture]:
    segformer = from_config(
        "segformer",
        transformers.AutoModelForSemanticSegmentation,
        hidden_sizes=[8, 8, 16, 16],
        depths=[1, 1, 1, 1],
        num_attention_heads=[1, 1, 2, 2],
        decoder_hidden_size=8,
    )
    wav2vec2 = from_config(
        "wav2vec2",
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=24,
        conv_dim=[8, 8],
        conv_kernel=[10, 3],
        conv_stride=[5, 2],
        num_conv_pos_embeddings=4,
        num_conv_pos_embedding_groups=2,
    )
    return {
        "t5": text("t5", decoder=True, d_kv=8, d_ff=48, num_decoder_layers=1, attn_implementation="eager"),
        "deberta-v2": text("deberta-v2", relative_attention=True, position_buckets=8, pos_att_type=["p2c", "c2p"]),
        "gemma2": text("gemma2", num_key_value_heads=2, head_dim=8, sliding_window=4),
        "bloom": text("bloom"),
        "gpt-neox": text("gpt_neox"),
        "wav2vec2": Architecture(
            wav2vec2, lambda n, length: {"input_values": torch.randn(n, length)}, (1,), (200, 143, 260)
        ),
        "segformer": image(segformer, (64, 96, 72), "pixel_values"),
        "convnext-v2": timm_model("convnextv2_atto", (64, 96, 72), depths=(1, 1, 1, 1), dims=(8, 8, 16, 16)),
        "swin": timm_model(
            "swin_tiny_patch4_window7_224",
            (32, 32, 32),
            img_size=32,
            window_size=4,
            embed_dim=8,
            depths=(2, 2),
            num_heads=(1, 2),
        ),
        "efficientnet": image(efficientnet, (32, 48, 37)),
        "poolformer": image(lambda: timm.models.MetaFormer(num_classes=5, depths=(1, 1), dims=(8, 16)), (32, 48, 37)),
    }


def export(model: nn.Module, architecture: Architecture, path: Path, dynamo: bool) -> None:
    example = architecture.inputs(3, architecture.lengths[0])
    axes = {0: "batch"} | {axis: f"size{axis}" for axis in architecture.long_axes}
    dynamic: dict[str, Any] = {"dynamic_axes": dict.fromkeys(example, axes)}
    if dynamo:
        dynamic = {"dynamic_shapes": ((axes,) * len(example),), "verbose": False}
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        inputs = tuple(example.values())
        # Folding would merge weights, and leave fewer gradients to compare.
        torch.onnx.export(
            model,
            inputs,
            path,
            input_names=list(example),
            output_names=["y"],
            dynamo=dynamo,
            do_constant_folding=False,
            **dynamic,
        )


def unchanged_weights(model: nn.Module, path: Path) -> list[str]:
    stored = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in onnx.load(path).graph.initializer}
    same = (name for name, weight in model.named_parameters() if name in stored and weight.shape == stored[name].shape)
    return [name for name in same if (model.get_parameter(name).detach().numpy() == stored[name]).all()]


def reference(model: nn.Module, inputs: Tensors, weights: list[str]) -> tuple[Tensor, Tensors]:
    """A cotangent, and the output and the gradients that it gives."""
    exact = copy.deepcopy(model).double()
    wide = {name: x.double().requires_grad_() if x.is_floating_point() else x for name, x in inputs.items()}
    wrt = {name: x for name, x in wide.items() if x.requires_grad} | {
        name: exact.get_parameter(name) for name in weights
    }
    y = exact(*wide.values())
    cotangent = torch.randn(y.shape)
    gradients = torch.autograd.grad(y, list(wrt.values()), cotangent.double(), materialize_grads=True)
    return cotangent, {"y": y.detach()} | {f"grad_{name}": g for name, g in zip(wrt, gradients, strict=True)}


def compare(command: str, model: nn.Module, path: Path, inputs: Tensors) -> int:
    """The number of gradients that were compared. Raises ValueError at the first value that differs."""
    cotangent, expected = reference(model, inputs, unchanged_weights(model, path))
    given, got = path.with_name("in.safetensors"), path.with_name("out.safetensors")
    save_file(inputs | {"grad_y": cotangent}, given)
    wrt = ",".join(name.removeprefix("grad_") for name in expected if name != "y")
    arguments = [command, "run", str(path), "--grad", "--wrt", wrt, "-i", str(given), "-o", str(got)]
    done = subprocess.run(arguments, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        raise ValueError(done.stderr.strip())
    found = load_file(got)
    for name, want in expected.items():
        have, atol = found[name].double(), ATOL * max(1.0, want.abs().max().item())
        if have.shape != want.shape:
            raise ValueError(f"{name} has the shape {list(have.shape)}, expected {list(want.shape)}")
        if not torch.allclose(have, want, RTOL, atol):
            raise ValueError(f"{name} is off by {(have - want).abs().max():.2e}, where {atol:.2e} is allowed")
    return len(expected) - 1


def check(command: str, architecture: Architecture, path: Path, dynamo: bool) -> int:
    torch.manual_seed(0)
    model = Positional(architecture.build(), list(architecture.inputs(1, architecture.lengths[0]))).eval()
    with torch.no_grad():  # Exporters merge equal weights, and a bias of 0 hides a fault.
        for weight in model.parameters():
            weight += 0.05 * torch.randn_like(weight)
    if not path.exists():
        export(model, architecture, path, dynamo)
    sizes = zip((1, 2), architecture.lengths[1:], strict=True)
    return min(compare(command, model, path, architecture.inputs(batch, length)) for batch, length in sizes)


def main() -> int:
    known = architectures()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", help=f"default: all of {' '.join(known)}")
    parser.add_argument("--lower", default="target/release/lower", help="the command under test")
    parser.add_argument("--models", type=Path, help="keep the exported models in this folder, and reuse those in it")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)

    failed = 0
    with tempfile.TemporaryDirectory() as scratch:
        for name in args.names or known:
            for exporter in ("torchscript", "dynamo"):
                path = (args.models or Path(scratch)) / f"{name}-{exporter}" / "model.onnx"
                path.parent.mkdir(parents=True, exist_ok=True)
                try:
                    outcome = f"ok, with {check(args.lower, known[name], path, exporter == 'dynamo')} gradients"
                except (ValueError, RuntimeError) as error:
                    failed += 1
                    outcome = f"FAILED: {' '.join(str(error).split())[:400]}"
                print(f"{name:14}{exporter:13}{outcome}", flush=True)
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
