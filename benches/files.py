"""Time ONNX files against ONNX Runtime with its optimiser, both through Python, and each in a fresh process.

A file needs an `inputs.safetensors` beside it or one folder below. A ratio is ONNX Runtime's figure over ours.
The difference is the largest in any output, as a share of that output's largest value; quantised files have large ones.

With --decode, only decoders with a cache are run: a prompt of 16 tokens at batch 1, and then one token at a time,
so that each call has new shapes. The first result is the prompt's, counted from the file, without Python's imports.
"""

import importlib
import re
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import measure
import numpy as np
from measure import Arrays
from safetensors.numpy import load_file

SIDES = ("unfuse", "onnxruntime")
PROMPT = 16
PAST = "past_key_values."


class Decoded(NamedTuple):
    median_ms: float
    mean_ms: float
    first_ms: float
    peak_mib: float
    logits: np.ndarray


def cases(folders: list[Path], only: str) -> Iterator[tuple[str, Path, Arrays]]:
    for model in sorted(model for folder in folders for model in folder.resolve().rglob("*.onnx")):
        name = model.parent.name if model.stem == "model" else f"{model.parent.name}/{model.stem}"
        near = [*model.parent.glob("inputs.safetensors"), *sorted(model.parent.glob("*/inputs.safetensors"))]
        if near and re.search(only, name):
            yield name, model, load_file(near[0])


def open_model(side: str, model: Path) -> Callable[[Arrays], Arrays]:
    if side == "unfuse":
        import unfuse

        return unfuse.load(model).lower().run
    session = measure.onnx_runtime_session(model)
    names = [output.name for output in session.get_outputs()]
    return lambda feeds: dict(zip(names, session.run(names, feeds), strict=True))


def forward(side: str, model: Path, feeds: Arrays, seconds: float) -> tuple[float, Arrays]:
    run = open_model(side, model)
    return measure.median_ms(lambda: run(feeds), seconds), run(feeds)


def is_decoder(feeds: Arrays) -> bool:
    others = {name for name in feeds if not name.startswith(PAST)}
    return len(others) < len(feeds) and others - {"position_ids"} == {"input_ids", "attention_mask"}


def decode(side: str, model: Path, sample: Arrays, tokens: int) -> Decoded:
    # Neither the import nor the disk is timed.
    importlib.import_module(side)
    with model.open("rb") as file:
        while file.read(1 << 20):
            pass
    cache = {name: past[:1, :, :0].copy() for name, past in sample.items() if name.startswith(PAST)}
    # Both sides get the same tokens, whatever they predict.
    text = np.random.default_rng(0).integers(100, size=(1, PROMPT + tokens))

    def feed(start: int, end: int) -> np.ndarray:
        positions = np.arange(start, end)[None]
        new = {"input_ids": text[:, start:end], "attention_mask": np.ones((1, end)), "position_ids": positions}
        outputs = run(cache | {name: new[name].astype(sample[name].dtype) for name in new.keys() & sample.keys()})
        cache.update({name: outputs[name.replace(PAST, "present.")] for name in cache})
        return outputs["logits"]

    marks = [time.perf_counter()]
    run = open_model(side, model)
    for end in range(PROMPT, PROMPT + tokens + 1):
        logits = feed(0 if end == PROMPT else end - 1, end)
        marks.append(time.perf_counter())
    first, *rest = (np.diff(marks) * 1e3).tolist()
    return Decoded(statistics.median(rest), statistics.mean(rest), first, measure.peak_mib(), logits)


def print_decoders(found: Iterator[tuple[str, Path, Arrays]], tokens: int) -> None:
    figures = ("median token, ms", "mean token, ms", "first result, ms", "peak, MiB")
    measure.print_header("file", "figure", "ours", "ONNX Runtime", "ratio")
    for name, model, sample in found:
        if is_decoder(sample):
            ours, theirs = (measure.in_fresh_process(decode, side, model, sample, tokens) for side in SIDES)
            for figure, own, peer in zip(figures, ours[:4], theirs[:4], strict=True):
                measure.print_row(name, figure, own, peer, peer / own)
            difference = measure.difference({"logits": ours.logits}, {"logits": theirs.logits})
            measure.print_row(name, "difference of the last logits", f"{difference:.0e}", "", "")


def print_forward(found: Iterator[tuple[str, Path, Arrays]], seconds: float) -> None:
    ratios, failures = {}, []
    measure.print_header("file", "ours, ms", "ONNX Runtime, ms", "ratio", "difference")
    for name, model, feeds in found:
        try:
            (own, ours), (peer, theirs) = (measure.in_fresh_process(forward, s, model, feeds, seconds) for s in SIDES)
        except Exception as error:  # noqa: BLE001 (ONNX Runtime's errors share no other base)
            failures.append(f"{name} is left out: {error}")
            continue
        ratios[name] = peer / own
        measure.print_row(name, own, peer, peer / own, f"{measure.difference(ours, theirs):.0e}")
    measure.print_summary("Forward", ratios)
    if failures:
        sys.exit("\n".join(failures))


def main() -> None:
    parser = measure.arguments(__doc__, lower=False)
    parser.add_argument("folders", type=Path, nargs="+", metavar="FOLDER")
    parser.add_argument("--seconds", type=float, default=0.5, help="for each cell (default: %(default)s)")
    parser.add_argument("--decode", type=int, metavar="N", help="time N tokens of each decoder")
    args = parser.parse_args()
    if args.decode:
        print_decoders(cases(args.folders, args.only), args.decode)
    else:
        print_forward(cases(args.folders, args.only), args.seconds)


if __name__ == "__main__":
    main()
