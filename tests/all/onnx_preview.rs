//! ONNX's preview domains: FlexAttention and the optimisers.

use unfuse::Tensor;

use crate::common::{assert_close, floats};
use crate::onnx_models::*;

fn flex(attributes: &[Message]) -> Model {
    let inputs = ["q: f32[1, 2, 1, 1]", "k: f32[1, 1, 2, 1]", "v: f32[1, 1, 2, 1]"];
    let graph = graph(&inputs, &["y"]).op_with("y = ai.onnx.preview.FlexAttention(q, k, v)", attributes);
    graph.model(26).importing("ai.onnx.preview", 1)
}

fn modifier(name: &str, op: &str) -> Message {
    subgraph(name, graph(&["before"], &["after"]).op(op))
}

#[test]
fn flex_attention_changes_its_scores_and_its_weights() {
    // The two heads' scores are (0, 0) and (0, ln 3).
    let inputs = [
        Tensor::new(&[1, 2, 1, 1], vec![0.0, 3f32.ln()]),
        Tensor::new(&[1, 1, 2, 1], vec![0f32, 1.0]),
        Tensor::new(&[1, 1, 2, 1], vec![0f32, 8.0]),
    ];
    let negated = modifier("score_mod", "after = Neg(before)");
    let squared = modifier("prob_mod", "after = Mul(before, before)");
    assert_close(&flex(&[]).run(&inputs), &[4.0, 6.0], 1e-6);
    assert_close(&flex(std::slice::from_ref(&negated)).run(&inputs), &[4.0, 2.0], 1e-6);
    assert_close(&flex(&[negated, squared]).run(&inputs), &[2.0, 0.5], 1e-6);
    assert!(flex(&[modifier("prob_mod", "after = Shape(before)")]).error().contains("prob_mod must give one tensor"));
    assert!(flex(&[modifier("score_mod", "after = Unheard(before)")]).error().contains("1 Unheard"));
}

#[test]
fn one_optimiser_node_updates_several_tensors() {
    let inputs = ["x: f32[1]", "y: f32[2]", "gx: f32[1]", "gy: f32[2]", "vx: f32[1]", "vy: f32[2]"];
    let attributes = [real("alpha", 0.5), real("beta", 2.0), real("norm_coefficient", 0.0), word("mode", "standard")];
    let model = graph(&inputs, &["x2", "y2", "vx2", "vy2"])
        .constant("rate", Tensor::scalar(0.25f32))
        .number("step", 1)
        .op_with("x2, y2, vx2, vy2 = ai.onnx.preview.training.Momentum(rate, step, x, y, gx, gy, vx, vy)", &attributes)
        .model(21)
        .importing("ai.onnx.preview.training", 1);
    let inputs = [&[10.0][..], &[20.0, 30.0], &[1.0], &[2.0, 3.0], &[4.0], &[8.0, 12.0]].map(floats);
    let expected = [&[9.0][..], &[18.0, 27.0], &[4.0], &[8.0, 12.0]].map(floats);
    assert_eq!(model.read().call(&inputs, Default::default()).unwrap(), expected);
}
