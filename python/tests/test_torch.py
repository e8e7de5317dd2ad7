"""PyTorch through its three ways in: a `.pt2` file, `from_torch` and `torch.compile`."""

import copy

import numpy as np
import pytest

import unfuse

torch = pytest.importorskip("torch")
nn = torch.nn


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)
    torch.compiler.reset()


@pytest.fixture(params=["pt2", "from_torch"])
def read(request, tmp_path):
    def through_a_file(module, inputs, **options):
        torch.export.save(torch.export.export(module, inputs, **options), tmp_path / "model.pt2")
        return unfuse.load(tmp_path / "model.pt2")

    return through_a_file if request.param == "pt2" else unfuse.from_torch


class Model(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        self.w = nn.Parameter(torch.randn(3))
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        return x

    @staticmethod
    def backward(_, g):
        return -g


def close(found, expected):
    torch.testing.assert_close(torch.as_tensor(found), expected.detach(), rtol=1e-4, atol=1e-5)


def step(model, x, backend=None):
    """The output, the gradients and the buffers after one step on a copy of the model."""
    model, x = copy.deepcopy(model), x.detach().requires_grad_()
    y = (torch.compile(model, backend=backend, fullgraph=True) if backend else model)(x)
    g = torch.linspace(-1, 2, y.numel(), dtype=y.dtype).view(y.shape)
    wrt = {"x": x} | dict(model.named_parameters())
    gradients = torch.autograd.grad(y, list(wrt.values()), g, materialize_grads=True)
    values = {"y": y} | {f"grad_{name}": gradient for name, gradient in zip(wrt, gradients, strict=True)}
    return g, values | {f"new_{name}": buffer for name, buffer in model.named_buffers()}


def assert_agrees(program, model, x):
    g, expected = step(model, x)
    y = next(iter(program.outputs))
    found = program.grad(of=[y]).run({"x": x, f"grad_{y}": g})
    for name, value in expected.items():
        close(found[y if name == "y" else name], value)


def without_gradient(model, x):
    with torch.no_grad():
        scale = (x * model.w).exp()
    return x * scale * model.w


def through_views(model, x):
    y = x * model.w
    column, copied, flat = y[:, 1], y.t().reshape(-1), y.reshape(-1)
    y[1:, ::2] *= x[0, :2]
    y.t()[1].add_(model.w[0])
    copied.zero_()
    kept = y.detach()
    kept[0] = model.w
    with torch.no_grad():
        y[3].clamp_(-0.1, 0.1)
    return torch.cat([column, copied, flat, kept[0]]).sin()


SILENT_FAULTS = {
    "batch norm": lambda: Model(lambda model, x: model.norm(x * model.w), norm=nn.BatchNorm1d(3)),
    "detach": lambda: Model(lambda model, x: x * (x * model.w).detach() * model.w),
    "no_grad": lambda: Model(without_gradient),
}


@pytest.mark.parametrize("fault", SILENT_FAULTS)
def test_an_exported_model_trains_as_in_eager(read, fault):
    model, x = SILENT_FAULTS[fault](), torch.randn(4, 3)
    assert_agrees(read(model, (x,)), model, x)


@pytest.mark.parametrize("fault", [*SILENT_FAULTS, "custom backward"])
def test_a_compiled_model_trains_as_in_eager(fault):
    model = SILENT_FAULTS.get(fault, lambda: Model(lambda model, x: Reversal.apply(x * model.w) * x))()
    x = torch.randn(4, 3)
    torch.testing.assert_close(step(model, x, "unfuse_strict"), step(model, x))


def test_from_torch_refuses_a_custom_backward():
    reverse, x = Reversal.apply, torch.randn(3)
    with pytest.raises(unfuse.Error, match="custom backward.*Reversal"):
        unfuse.from_torch(lambda x: reverse(x) * 2, x)
    with torch.no_grad():
        program = unfuse.from_torch(lambda x: reverse(x) * 2, x, output_names=["y"])
    close(program.run({"x": x})["y"], x * 2)
    with pytest.raises(unfuse.Error, match="Reversal"):
        program.grad()


def test_the_callers_no_grad_does_not_hide_the_models():
    model, x = Model(without_gradient), torch.randn(4, 3)
    with torch.no_grad():
        program = unfuse.from_torch(model, x)
    assert_agrees(program, model, x)


def test_writes_reach_views_and_their_bases(read):
    model, x = Model(through_views), torch.randn(4, 3)
    assert_agrees(read(model, (x,)), model, x)


def test_tied_transposed_and_scalar_weights(read):
    first, second = nn.Linear(3, 3), nn.Linear(3, 3)
    second.weight = first.weight = nn.Parameter(torch.randn(3, 3).t())
    model = Model(lambda m, x: m.b(m.a(x)) * m.gain, a=first, b=second, gain=nn.Parameter(torch.tensor(2.0)))
    x = torch.randn(4, 3)
    program = read(model, (x,))
    assert program.split_weights()[1].keys() == dict(model.named_parameters()).keys()
    assert_agrees(program, model, x)


def test_branches_and_loops(read):
    from torch._higher_order_ops import scan, while_loop

    def flow(model, x):
        _, x = scan(lambda total, row: (total + row, total * row * model.w), torch.ones(3), x)
        x = torch.cond(x.sum() > 0, lambda x: x * model.w, lambda x: x.cos(), (x,))
        return while_loop(lambda i, _: i < 3, lambda i, x: (i + 1, (x * model.w).sin()), (torch.tensor(0), x))[1]

    def unrolled(model, x):
        x = (1 + x.cumsum(0) - x) * x * model.w
        x = x * model.w if x.sum() > 0 else x.cos()
        for _ in range(3):
            x = (x * model.w).sin()
        return x

    model = Model(flow)
    nn.init.uniform_(model.w, 0.5, 1.5)
    program = read(model, (torch.randn(4, 3),), dynamic_shapes=({0: torch.export.Dim("batch")},))
    model.function = unrolled
    for sign in (1, -1):
        assert_agrees(program, model, sign * torch.rand(5, 3) / 5)


def test_recurrent_layers(read):
    layers = {"lstm": nn.LSTM(3, 2, 2, bidirectional=True), "gru": nn.GRU(4, 2, batch_first=True)}
    model, x = Model(lambda model, x: model.gru(model.lstm(x)[0])[0], **layers), torch.randn(4, 2, 3)
    assert_agrees(read(model, (x,)), model, x)


def test_sizes_that_take_another_branch_of_the_python_are_refused(read):
    model = Model(lambda _, x: x + 1 if x.shape[0] % 2 == 0 else x - 1)
    program = read(model, (torch.ones(4),), dynamic_shapes=({0: torch.export.Dim.AUTO},))
    assert program.run({"x": torch.ones(6)})["add"].tolist() == [2] * 6
    with pytest.raises(unfuse.Error, match="must satisfy"):
        program.run({"x": torch.ones(5)})


def test_from_torch_keeps_names_and_decomposes_rare_ops():
    def function(x, scale):
        return torch.xlogy(x, scale).rot90()

    shapes = {"x": {0: torch.export.Dim("batch"), 1: "width"}, "scale": {0: "width"}}
    program = unfuse.from_torch(function, (torch.ones(2, 3), torch.ones(3)), dynamic_shapes=shapes, output_names=["y"])
    assert program.inputs == {"x": ("float32", ("batch", "width")), "scale": ("float32", ("width",))}
    x, scale = torch.randn(1, 5), torch.rand(5)
    close(program.run({"x": x, "scale": scale})["y"], function(x, scale))


def test_run_takes_tensors_as_they_are():
    pytest.importorskip("ml_dtypes")
    program = unfuse.parse("fn main(x: bf16[n, 2]) { y = mul(x, x) return y }")
    x = torch.arange(6.0).view(3, 2).bfloat16().requires_grad_()
    for given in (x, x.t().contiguous().t(), x[:1].expand(4, 2), x._neg_view()):
        assert np.array_equal(program.run({"x": given})["y"].astype(np.float32), given.detach().float().square())
    assert x.untyped_storage().resizable()


def test_compiled_results_have_eagers_strides_and_share_memory_as_in_eager():
    def function(x):
        y = x.t() * 2
        torch._dynamo.graph_break()
        z = y.t().view(-1) + 1
        return y, z, z[1:], z.clone(), x.clone()

    for x in (torch.randn(3, 4), torch.randn(3, 8)[:, ::2], torch.randn(4).expand(3, 4).bfloat16()):
        found, expected = torch.compile(function, backend="unfuse_strict")(x), function(x)
        for results in (found, expected):
            results[1].add_(1)
            results[4].zero_()
        torch.testing.assert_close(found, expected, check_stride=True)
        assert x.any()


def test_one_compilation_serves_every_size():
    layer = nn.TransformerEncoderLayer(8, 2, 8, dropout=0.0, batch_first=True)
    compiled = torch.compile(layer, backend="unfuse_strict", dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for shape in ((3, 5, 8), (2, 7, 8)):
            x, g = torch.randn(shape, requires_grad=True), torch.randn(shape)
            found, expected = (torch.autograd.grad(f(x), [x, *layer.parameters()], g) for f in (compiled, layer))
            torch.testing.assert_close(found, expected)


def test_an_unknown_op_is_left_to_pytorch_or_refused():
    def function(x):
        return torch.linalg.cholesky(x @ x.T + torch.eye(3)).sin()

    x = torch.randn(3, 3)
    with pytest.warns(UserWarning, match="unfuse leaves aten.linalg_cholesky_ex"):
        close(torch.compile(function, backend="unfuse")(x), function(x))
    with pytest.raises(Exception, match="cannot lower aten.linalg_cholesky_ex"):
        torch.compile(function, backend="unfuse_strict")(x)


def test_dropout_follows_pytorchs_seed_and_its_gradient_has_the_same_mask():
    compiled = torch.compile(lambda x: nn.functional.dropout(x, 0.25), backend="unfuse_strict")
    x = torch.ones(200_000, requires_grad=True)
    draws = []
    for _ in range(2):
        torch.manual_seed(1)
        draws.append(compiled(x))
    assert draws[0].equal(draws[1]) and not draws[0].equal(compiled(x))
    assert abs((draws[0] == 0).float().mean() - 0.25) < 0.01
    close(torch.autograd.grad(draws[0].sum(), x)[0], draws[0])
