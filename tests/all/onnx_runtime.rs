//! ONNX Runtime's own ops. `tools/check_runtime_ops.py` compares all their options with that runtime.

use itertools::Itertools;
use unfuse::{CheckOptions, DType, GradOptions, Tensor};

use crate::common::{assert_close, floats, integers};
use crate::onnx_models::*;

fn bytes(shape: &[usize], values: &[u8]) -> Tensor {
    Tensor::new(shape, values.to_vec())
}

/// Numbers between -1 and 1 in no order.
fn wave(shape: &[usize], phase: f32) -> Tensor {
    let angles = counting(shape).to_vec::<f32>().into_iter().map(|index| index * index + phase);
    Tensor::new(shape, angles.map(f32::sin).collect())
}

fn all_outputs(model: &Model, inputs: &[Tensor]) -> Vec<Tensor> {
    model.read().call(inputs, Default::default()).unwrap()
}

#[track_caller]
fn assert_same(found: &Tensor, expected: &Tensor) {
    let mut pairs = found.to_vec::<f64>().into_iter().zip(expected.to_vec::<f64>());
    assert!(found.shape() == expected.shape() && pairs.all(|(a, b)| (a - b).abs() < 1e-5), "{found:?}\n{expected:?}");
}

/// One column of weights: the codes 0 to 15 at a scale of 1, then 15 and 0 at a scale of 10.
fn four_bits(call: &str) -> Model {
    let codes = [0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE, 0x0F, 0, 0, 0, 0, 0, 0, 0];
    let main = graph(&["x: f32[n, 18]"], &["y"]).constant("w", bytes(&[1, 2, 8], &codes));
    let main = main.constant("scales", floats(&[1.0, 10.0])).constant("zeros", bytes(&[1], &[0x21]));
    main.op_with(call, &[int("K", 18), int("N", 1), int("block_size", 16), int("accuracy_level", 4)]).model(21)
}

#[test]
fn four_bit_weights_are_decoded_by_arithmetic_into_one_product() {
    let picks = (0..4 * 18).map(|at| f32::from(at % 18 == [1, 15, 16, 17][at / 18]));
    let x = [Tensor::new(&[4, 18], picks.collect())];
    let symmetric = four_bits("y = com.microsoft.MatMulNBits(x, w, scales)");
    assert_close(&symmetric.run(&x), &[-7.0, 7.0, 70.0, -80.0], 0.0);
    assert_close(
        &four_bits("y = com.microsoft.MatMulNBits(x, w, scales, zeros)").run(&x),
        &[0.0, 14.0, 130.0, -20.0],
        0.0,
    );

    let lowered = symmetric.read().lower().unwrap();
    assert_eq!((lowered.op_counts().get("dot"), lowered.op_counts().get("gather")), (Some(&1), None));
    symmetric.read().check(&CheckOptions { grad: Some(GradOptions::default()), ..Default::default() }).unwrap();
}

#[test]
fn a_quantised_table_gives_zeros_for_an_index_out_of_range() {
    let main = graph(&["ids: i64[n]"], &["y"]).constant("table", bytes(&[2, 1], &[0x9A, 0x07]));
    let main = main.constant("scales", Tensor::new(&[2, 1], vec![1f32, 0.5]));
    let model = main.op("y = com.microsoft.GatherBlockQuantized(table, ids, scales)").model(21);
    assert_close(&model.run(&[integers(&[0, -1, 2])]), &[2.0, 1.0, -0.5, -4.0, 0.0, 0.0], 0.0);
}

/// Two query heads and one key head, of width 4, with rotary embeddings.
fn grouped_query(attributes: &[Message]) -> Model {
    let inputs = ["qkv: f32[b, s, 16]", "k: f32[b, 1, p, 4]", "v: f32[b, 1, p, 4]", "last: i32[b]", "total: i32[]"];
    let main = graph(&inputs, &["y", "keys", "values"]).constant("cos", wave(&[9, 2], 1.0));
    let call = "y, keys, values = com.microsoft.GroupQueryAttention(qkv, , , k, v, last, total, cos, sin)";
    let attributes = [&[int("num_heads", 2), int("kv_num_heads", 1), int("do_rotary", 1)], attributes].concat();
    main.constant("sin", wave(&[9, 2], 2.0)).op_with(call, &attributes).model(21)
}

/// The outputs for six tokens that come so many at a time, with a cache that starts with so many rows.
fn in_steps(model: &Model, at_once: usize, rows: usize) -> Tensor {
    let tokens = wave(&[6, 16], 0.0).to_vec::<f32>();
    let mut caches = vec![Tensor::from_scalars(DType::F32, &[1, 1, rows, 4], vec![f32::NAN; rows * 4]); 2];
    let mut outputs = Vec::new();
    for (step, new) in tokens.chunks(16 * at_once).enumerate() {
        let total = ((step + 1) * at_once) as i32;
        let lengths = vec![Tensor::new(&[1], vec![total - 1]), Tensor::scalar(total)];
        caches = all_outputs(model, &[vec![Tensor::new(&[1, at_once, 16], new.to_vec())], caches, lengths].concat());
        outputs.extend(caches.remove(0).to_vec::<f32>());
    }
    floats(&outputs)
}

#[test]
fn a_cache_that_grows_or_is_a_buffer_or_slides_gives_what_the_whole_prompt_does() {
    let window = int("local_window_size", 2);
    let plain = grouped_query(std::slice::from_ref(&window));
    let sliding = grouped_query(&[window, int("sliding_window_cache", 1)]);
    let whole = in_steps(&plain, 6, 0);
    for (model, at_once, rows) in [(&plain, 1, 0), (&plain, 2, 8), (&sliding, 1, 2), (&sliding, 3, 3)] {
        assert_same(&in_steps(model, at_once, rows), &whole);
    }
    assert_ne!(in_steps(&grouped_query(&[]), 6, 0), whole);
}

#[test]
fn a_sink_takes_its_share_and_padding_takes_none() {
    let main = graph(&["q: f32[2, 2, 1]", "v: f32[2, 2, 1]"], &["y"]).constant("sink", floats(&[2f32.ln()]));
    let main = main.constant("last", Tensor::new(&[2], vec![1i32, 0])).constant("total", Tensor::scalar(2i32));
    let call = "y = com.microsoft.GroupQueryAttention(q, q, v, , , last, total, , , , , sink)";
    let model = main.op_with(call, &[int("num_heads", 1), int("kv_num_heads", 1)]).model(21);
    let inputs = [[0f32; 4], [3.0, 9.0, 6.0, 100.0]].map(|values| Tensor::new(&[2, 2, 1], values.to_vec()));
    assert_close(&model.run(&inputs), &[1.0, 3.0, 2.0, 2.0], 1e-6);
}

#[test]
fn every_form_of_mask_hides_the_same_keys() {
    let attend = |mask: Tensor| {
        let main = graph(&["x: f32[2, 3, 4]"], &["y"]).constant("w", wave(&[4, 12], 1.0)).constant("mask", mask);
        let model = main.op_with("y = com.microsoft.Attention(x, w, , mask)", &[int("num_heads", 2)]).model(21);
        model.run(&[wave(&[2, 3, 4], 0.0)])
    };
    let mask = |shape: &[usize], values: &[i32]| Tensor::new(shape, values.to_vec());
    let expected = attend(mask(&[2, 3], &[1, 1, 0, 0, 1, 1]));
    assert_same(&attend(mask(&[4], &[2, 3, 0, 1])), &expected);
    assert_same(&attend(mask(&[2, 3, 3], &[[1, 1, 0].repeat(3), [0, 1, 1].repeat(3)].concat())), &expected);
    assert_ne!(attend(mask(&[2], &[2, 3])), expected);
}

#[test]
fn the_top_experts_answer_by_their_shares() {
    let main = graph(&["x: f32[1, 1]", "logits: f32[1, 3]"], &["y"]);
    let main = main.constant("first", Tensor::new(&[3, 1, 1], vec![1f32, 2.0, -3.0]));
    let main = main.constant("second", Tensor::new(&[3, 1, 1], vec![10f32, 100.0, 1000.0]));
    let inputs = [Tensor::new(&[1, 1], vec![1f32]), Tensor::new(&[1, 3], [1f32, 4.0, 3.0].map(f32::ln).to_vec())];
    for (normalize, expected) in [(0, 200.0 * 4.0 / 8.0), (1, 200.0 * 4.0 / 7.0)] {
        let attributes = [int("k", 2), int("normalize_routing_weights", normalize)];
        let model = main.clone().op_with("y = com.microsoft.MoE(x, logits, first, , second)", &attributes).model(21);
        assert_close(&model.run(&inputs), &[expected], 1e-6);
    }
}

#[test]
fn bytes_are_computed_with_as_the_numbers_that_they_stand_for() {
    let main = graph(&["a: u8[1, 2]"], &["sum", "product"]).constant("zero", Tensor::scalar(10u8));
    let main = main.constant("half", Tensor::scalar(0.5f32)).constant("bias", Tensor::new(&[1], vec![4i32]));
    let main = main.op("sum = com.microsoft.QLinearAdd(a, half, zero, a, half, , half, zero)");
    let model = main.op_with("product = com.microsoft.QGemm(a, half, zero, a, half, zero, bias)", &[int("transB", 1)]);
    let outputs = all_outputs(&model.model(21), &[bytes(&[1, 2], &[14, 210])]);
    assert_eq!(outputs, [bytes(&[1, 2], &[28, 255]), Tensor::new(&[1, 1], vec![10005f32])]);
}

#[test]
fn a_sum_halfway_between_two_steps_goes_to_the_even_one() {
    let main =
        graph(&["a: u8[4]"], &["y"]).constant("one", Tensor::scalar(255u8)).constant("zero", Tensor::scalar(127u8));
    let main = main.constant("step", Tensor::scalar(2f32 / 255.0)).constant("fine", Tensor::scalar(1f32 / 255.0));
    let model = main.op("y = com.microsoft.QLinearAdd(a, step, zero, one, fine, , step)").model(21);
    assert_eq!(model.run(&[bytes(&[4], &[0, 1, 100, 201])]), bytes(&[4], &[0, 2, 100, 202]));
}

#[test]
fn each_op_is_made_of_the_composites_that_a_back_end_may_keep() {
    let skip = graph(&["x: f32[n, 4]", "w: f32[4]"], &["y"]).op("y = com.microsoft.SkipLayerNormalization(x, x, w)");
    let cases = [
        (skip.model(21), &["layer_norm"][..]),
        (grouped_query(&[]), &["attention", "rotary_embedding", "update_cache"]),
        (four_bits("y = com.microsoft.MatMulNBits(x, w, scales)"), &["decode", "dequantize"]),
    ];
    for (model, composites) in cases {
        let lowered = model.read().decompose(composites).unwrap();
        assert!(composites.iter().all(|name| lowered.calls(name)), "{}", lowered.op_counts().keys().join(" "));
    }
}

#[test]
fn an_option_that_we_cannot_compute_is_refused() {
    let refusal = |call: &str, attribute| {
        graph(&["x: f32[2, 2]"], &["y"]).op_with(&format!("y = com.microsoft.{call}"), &[attribute]).model(21).error()
    };
    assert!(refusal("MatMulNBits(x, x, x)", int("weight_prepacked", 1)).contains("prepacked for a GPU"));
    assert!(refusal("MatMulNBits(x, x, x)", int("bits", 3)).contains("weights of 3 bits"));
    assert!(refusal("MoE(x, x, x, , x)", int("use_sparse_mixer", 1)).contains("use_sparse_mixer"));
    assert!(refusal("FusedGemm(x, x)", word("activation", "Novel")).contains("the activation \"Novel\""));
    assert!(refusal("Gelu(x)", int("novel", 1)).contains("the attribute \"novel\", which we do not read"));
}
