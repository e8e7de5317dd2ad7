"""The example that generates text, on a small decoder as onnxruntime-genai's builder writes one."""

import runpy
from itertools import islice
from pathlib import Path

import numpy as np
import onnx.parser
import onnxruntime
from onnx import numpy_helper

import unfuse

EXAMPLE = Path(__file__).parents[2] / "examples/generate.py"

DECODER = """
<ir_version: 10, opset_import: ["" : 21, "com.microsoft" : 1]>
decoder (
    int64[batch, new] input_ids, int64[batch, total] attention_mask,
    float[batch, 1, past, width] "past_key_values.0.key", float[batch, 1, past, width] "past_key_values.0.value"
) => (float[batch, new, 40] logits, float[batch, 1, total, width] "present.0.key", float[batch, 1, total, width] "present.0.value")
<int64[1] second = {1}, int64 one = {1}> {
    counts = ReduceSum <keepdims = 0> (attention_mask, second)
    wide_last = Sub (counts, one)
    last = Cast <to = 6> (wide_last)
    sizes = Shape (attention_mask)
    wide_total = Gather (sizes, one)
    length = Cast <to = 6> (wide_total)
    x = com.microsoft.GatherBlockQuantized <block_size = 32> (table, input_ids, table_scales)
    qkv = com.microsoft.MatMulNBits <K = 32, N = 64, block_size = 32> (x, weights, weight_scales)
    mixed, "present.0.key", "present.0.value" = com.microsoft.GroupQueryAttention <num_heads = 2, kv_num_heads = 1, do_rotary = 1> (
        qkv, , , "past_key_values.0.key", "past_key_values.0.value", last, length, cos, sin)
    normal = com.microsoft.SkipSimplifiedLayerNormalization (mixed, x, gamma)
    logits = MatMul (normal, head)
}
"""


def decoder():
    rng = np.random.default_rng(0)
    shapes = {"table_scales": (40, 1), "weight_scales": (64, 1), "cos": (32, 8), "sin": (32, 8)}
    shapes |= {"gamma": (32,), "head": (32, 40)}
    stored = {name: rng.standard_normal(shape, np.float32) / 4 for name, shape in shapes.items()}
    stored |= {
        "table": rng.integers(0, 256, (40, 16), np.uint8),
        "weights": rng.integers(0, 256, (64, 1, 16), np.uint8),
    }
    model = onnx.parser.parse_model(DECODER)
    model.graph.initializer.extend(numpy_helper.from_array(value, name) for name, value in stored.items())
    return model


def test_tokens_from_a_cache_are_those_that_onnx_runtime_gives_for_the_whole_text():
    model, prompt = decoder(), [3, 1, 4]
    generate = runpy.run_path(str(EXAMPLE))["generate"]
    tokens = list(islice(generate(unfuse.load(model).lower(), prompt), 12))

    text = np.array([prompt + tokens])
    feeds = {f"past_key_values.0.{part}": np.zeros((1, 1, 0, 16), np.float32) for part in ("key", "value")}
    feeds |= {"input_ids": text, "attention_mask": np.ones_like(text)}
    logits = onnxruntime.InferenceSession(model.SerializeToString()).run(["logits"], feeds)[0]
    assert logits[0, len(prompt) - 1 : -1].argmax(-1).tolist() == tokens
    assert len(set(tokens)) > 3
