"""The models of training.py. Each comes with a batch, and with labels for the last axis of its output."""

import torch
from torch import Tensor, nn
from torch.nn import functional as f

Task = tuple[nn.Module, Tensor, Tensor]


class LlamaLayer(nn.Module):
    def __init__(self, width: int, hidden: int, length: int) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.RMSNorm(width, eps=1e-5) for _ in range(2))
        self.q, self.out = (nn.Linear(width, width, bias=False) for _ in range(2))
        self.k, self.v = (nn.Linear(width, width // 2, bias=False) for _ in range(2))
        self.gate, self.up = (nn.Linear(width, hidden, bias=False) for _ in range(2))
        self.down = nn.Linear(hidden, width, bias=False)
        angles = torch.outer(torch.arange(length), 1e4 ** -(torch.arange(24) / 24))
        self.cos, self.sin = nn.Buffer(angles.cos()), nn.Buffer(angles.sin())

    def rotated(self, x: Tensor) -> Tensor:
        a, b = x.chunk(2, -1)
        return torch.cat([a * self.cos - b * self.sin, b * self.cos + a * self.sin], -1)

    def forward(self, x: Tensor) -> Tensor:
        h = self.norms[0](x)
        q, k, v = (linear(h).unflatten(2, (-1, 48)).transpose(1, 2) for linear in (self.q, self.k, self.v))
        mixed = f.scaled_dot_product_attention(self.rotated(q), self.rotated(k), v, is_causal=True, enable_gqa=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        h = self.norms[1](x)
        return x + self.down(f.silu(self.gate(h)) * self.up(h))


def llama() -> Task:
    """3 layers of width 288, with 6 query heads and 3 key heads, on 4 × 160 tokens of 6,000."""
    layers = (LlamaLayer(288, 768, 160) for _ in range(3))
    net = nn.Sequential(nn.Embedding(6000, 288), *layers, nn.RMSNorm(288, eps=1e-5), nn.Linear(288, 6000, bias=False))
    text = torch.randint(6000, (4, 161))
    return net, text[:, :-1].contiguous(), text[:, 1:].contiguous()


class VisionTransformer(nn.Module):
    def __init__(self, width: int, patches: int, classes: int) -> None:
        super().__init__()
        self.embed = nn.Conv2d(3, width, 8, stride=8)
        self.token = nn.Parameter(torch.zeros(1, 1, width))
        self.positions = nn.Parameter(0.02 * torch.randn(patches + 1, width))
        options = {"dropout": 0.0, "activation": "gelu", "batch_first": True, "norm_first": True}
        self.layers = nn.Sequential(*(nn.TransformerEncoderLayer(width, 3, 4 * width, **options) for _ in range(4)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, classes))

    def forward(self, images: Tensor) -> Tensor:
        patches = self.embed(images).flatten(2).transpose(1, 2)
        x = torch.cat([self.token.expand(len(images), -1, -1), patches], 1)
        return self.head(self.layers(x + self.positions)[:, 0])


def vit() -> Task:
    """4 layers of width 192, on 16 images of 64 × 64 in patches of 8."""
    return VisionTransformer(192, 64, 100), torch.randn(16, 3, 64, 64), torch.randint(100, (16,))


def normed_conv(inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs))


class InvertedResidual(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        wide = 4 * inputs
        expand, depthwise = normed_conv(inputs, wide, 1), normed_conv(wide, wide, 3, stride, groups=wide)
        self.body = nn.Sequential(expand, nn.ReLU6(), depthwise, nn.ReLU6(), normed_conv(wide, outputs, 1))

    def forward(self, x: Tensor) -> Tensor:
        y = self.body(x)
        return x + y if x.shape == y.shape else y


def mobilenet() -> Task:
    """5 blocks of MobileNetV2's kind, on 16 images of 96 × 96."""
    sizes = [(16, 24, 2), (24, 24, 1), (24, 48, 2), (48, 48, 1), (48, 96, 2)]
    blocks = (InvertedResidual(*size) for size in sizes)
    head = (nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(96, 100))
    net = nn.Sequential(normed_conv(3, 16, 3, 2), nn.ReLU6(), *blocks, *head)
    return net, torch.randn(16, 3, 96, 96), torch.randint(100, (16,))


def mlp() -> Task:
    """784, 2,048, 2,048 and 10 units, on a batch of 256."""
    net = nn.Sequential(nn.Linear(784, 2048), nn.ReLU(), nn.Linear(2048, 2048), nn.ReLU(), nn.Linear(2048, 10))
    return net, torch.randn(256, 784), torch.randint(10, (256,))
