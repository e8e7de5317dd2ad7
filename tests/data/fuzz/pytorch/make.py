"""Writes model.pt2, and in expected.safetensors an input with eager's results for it."""

from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor, nn


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv = nn.Conv1d(2, 2, 3, padding=1)
        self.norm = nn.BatchNorm1d(2)
        self.gain = nn.Parameter(torch.tensor(1.5))

    def forward(self, x: Tensor) -> Tensor:
        y = self.norm(self.conv(x)) * self.gain
        with torch.no_grad():
            scale = y.abs().amax()
        y[:, 0] *= y[:, 1].detach() / scale
        y = torch.cond(x.sum() > 0, torch.sin, torch.cos, (y,))
        return nn.functional.max_pool1d(y, 2).reshape(x.shape[0], -1).log_softmax(1)


torch.manual_seed(0)
folder = Path(__file__).parent
model = Model()
exported = torch.export.export(model, (torch.randn(3, 2, 4),), dynamic_shapes=({0: torch.export.Dim("batch")},))
for graph in exported.graph_module.modules():
    for node in graph.graph.nodes:
        node.meta = {"val": node.meta.get("val")}
exported.example_inputs = None
torch.export.save(exported, folder / "model.pt2")

x, g = torch.randn(5, 2, 4), torch.randn(5, 4)
y = model(x)
y.backward(g)
expected = {"x": x, "grad_log_softmax": g, "log_softmax": y.detach()}
expected |= {f"grad_{name}": weight.grad for name, weight in model.named_parameters() if name != "conv.bias"}
save_file(expected | {f"new_{name}": buffer for name, buffer in model.named_buffers()}, folder / "expected.safetensors")
