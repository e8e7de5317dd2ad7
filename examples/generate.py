#!/usr/bin/env python3
"""Generate text greedily from a language model in ONNX, as onnxruntime-genai's builder or Optimum writes one.

pip install . tokenizers
python examples/generate.py model.onnx tokenizer.json "The quick brown fox"
"""

import argparse
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np

import unfuse

PAST, PRESENT = "past_key_values", "present"


def empty_caches(program: unfuse.Program, window: int) -> dict[str, Any]:
    """Each is [batch, heads, tokens, width]. One that slides has all its rows from the start, and the others grow."""
    caches = {}
    for name, (dtype, shape) in program.inputs.items():
        if name.startswith(PAST):
            # A model may leave the width open on its inputs.
            _, heads, _, width = program.outputs[name.replace(PAST, PRESENT)][1]
            rows = window if "sliding" in str(shape[2]) else 0
            caches[name] = np.zeros((1, int(heads), rows, int(width)), dtype)
    return caches


def generate(program: unfuse.Program, prompt: list[int], window: int = 0) -> Iterator[int]:
    """The likeliest next token, again and again. After the prompt, each step reads one token and the caches."""
    caches = empty_caches(program, window)
    new, total = prompt, len(prompt)
    while True:
        offered = caches | {
            "input_ids": np.array([new]),
            "attention_mask": np.ones((1, total), np.int64),
            "position_ids": np.arange(total - len(new), total)[None],
        }
        outputs = program.run({name: offered[name] for name in program.inputs})
        caches = {name: outputs[name.replace(PAST, PRESENT)] for name in caches}
        new, total = [int(outputs["logits"][0, -1].argmax())], total + 1
        yield new[0]


def main() -> None:
    from tokenizers import Tokenizer

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("tokenizer", help="the model's tokenizer.json")
    parser.add_argument("prompt")
    parser.add_argument("--tokens", type=int, default=32, help="how many to generate")
    parser.add_argument("--window", type=int, default=4096, help="the rows of a sliding cache, if there is one")
    args = parser.parse_args()

    tokenizer = Tokenizer.from_file(args.tokenizer)
    prompt = tokenizer.encode(args.prompt).ids
    program = unfuse.load(args.model).lower()
    print(tokenizer.decode(prompt + list(islice(generate(program, prompt, args.window), args.tokens))))


if __name__ == "__main__":
    main()
