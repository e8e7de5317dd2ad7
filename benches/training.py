"""Time a training step (forward, backward and fused AdamW) in PyTorch eager, on Inductor and on unfuse.

Each runs in a fresh process with the stock allocator. The first step includes compiling, for Inductor with an empty
cache but for its precompiled headers. A ratio is the better peer's step over ours, and all steps' losses must agree.
Peak memory is the whole process's, without Inductor's compilers; `aot_eager` shows what torch.compile itself takes.
"""

import re
import tempfile
from typing import Any, NamedTuple

import measure

MODELS = {"Llama": "llama", "ViT": "vit", "MobileNet": "mobilenet", "MLP": "mlp"}
BACKENDS = {"eager": None, "aot_eager": "aot_eager", "Inductor": "inductor", "ours": "unfuse_strict"}


class Trained(NamedTuple):
    step_ms: float
    first_s: float
    peak_mib: float
    losses: dict[str, list[float]]


def train(model: str, backend: str | None, steps: int) -> Trained:
    import torch
    import training_models

    torch.set_num_threads(measure.CORES)
    torch.manual_seed(0)
    net, batch, labels = getattr(training_models, model)()
    optimizer = torch.optim.AdamW(net.parameters(), lr=1e-4, fused=True)

    def loss_of(batch: Any, labels: Any) -> Any:
        return torch.nn.functional.cross_entropy(net(batch).flatten(0, -2), labels.flatten())

    forward = torch.compile(loss_of, backend=backend, fullgraph=True) if backend else loss_of
    losses = []

    def step() -> None:
        optimizer.zero_grad()
        loss = forward(batch, labels)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())

    first = measure.once_ms(step) / 1e3
    return Trained(measure.median_ms(step, calls=steps), first, measure.peak_mib(), {"loss": losses})


def main() -> None:
    parser = measure.arguments(__doc__, lower=False)
    parser.add_argument("--steps", type=int, default=15, help="how many are timed (default: %(default)s)")
    args = parser.parse_args()

    times = ("eager, ms", "Inductor, ms", "ours, ms", "ratio", "Inductor's first, s", "our first, s")
    measure.print_header("model", *times, "losses differ by")
    peaks = {}
    for name in (name for name in MODELS if re.search(args.only, name)):
        runs = {}
        for title, backend in BACKENDS.items():
            with tempfile.TemporaryDirectory() as cache:
                env = {"TORCHINDUCTOR_CACHE_DIR": cache}
                runs[title] = measure.in_fresh_process(train, MODELS[name], backend, args.steps, env=env)
            measure.require_agreement(f"{name} with {title}", runs[title].losses, runs["eager"].losses)
        eager, _, inductor, ours = runs.values()
        steps = (eager.step_ms, inductor.step_ms, ours.step_ms, min(eager.step_ms, inductor.step_ms) / ours.step_ms)
        difference = measure.difference(ours.losses, eager.losses)
        measure.print_row(name, *steps, inductor.first_s, ours.first_s, f"{difference:.0e}")
        peaks[name] = [run.peak_mib for run in runs.values()]
    print()
    measure.print_header("peak memory, MiB", *BACKENDS)
    for name, row in peaks.items():
        measure.print_row(name, *row)


if __name__ == "__main__":
    main()
