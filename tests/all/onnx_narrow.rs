//! ONNX's integers of under 8 bits and floats of 8 or fewer.

use unfuse::{GradOptions, Tensor};

use crate::common::{assert_close, floats};
use crate::onnx_models::*;

const E4M3: i64 = 17;
const E4M3_UZ: i64 = 18;
const E5M2: i64 = 19;
const U4: i64 = 21;
const I4: i64 = 22;
const E2M1: i64 = 23;
const E8M0: i64 = 24;
const I2: i64 = 26;
const E2M3: i64 = 27;
const NAN: f64 = f64::NAN;
const INF: f64 = f64::INFINITY;

fn stored(name: &str, code: i64, dims: &[i64], bytes: &[u8]) -> Message {
    tensor(name, &code.to_string(), dims).bytes(9, bytes)
}

fn as_floats(graph: Graph) -> Model {
    graph.op_with("y = Cast(narrow)", &[int("to", 1)]).model(25)
}

#[test]
fn stored_bytes_decode_to_the_numbers_of_their_format() {
    let cases: [(i64, &[u8], &[f64]); 9] = [
        (U4, &[0xF1, 0x08], &[1.0, 15.0, 8.0]),
        (I4, &[0xF1, 0x78], &[1.0, -1.0, -8.0, 7.0]),
        (I2, &[0b1110_0100, 0b01], &[0.0, 1.0, -2.0, -1.0, 1.0]),
        (E2M1, &[0x71, 0x0D], &[0.5, 6.0, -3.0]),
        (E2M3, &[0b1100_0001, 0b1000_0111, 0b10], &[0.125, 7.5, -1.0]),
        (E4M3, &[0x01, 0x38, 0xFE, 0x7F], &[1.0 / 512.0, 1.0, -448.0, NAN]),
        (E4M3_UZ, &[0x40, 0x7F, 0x80], &[1.0, 240.0, NAN]),
        (E5M2, &[0x3D, 0x7B, 0xFC, 0x7D], &[1.25, 57344.0, -INF, NAN]),
        (E8M0, &[0, 126, 254, 255], &[2f64.powi(-127), 0.5, 2f64.powi(127), NAN]),
    ];
    for (code, bytes, expected) in cases {
        let model = as_floats(graph(&[], &["y"]).stored(stored("narrow", code, &[expected.len() as i64], bytes)));
        assert_close(&model.run(&[]), expected, 0.0);
    }
}

#[test]
fn a_cast_rounds_halves_to_even_and_saturates_unless_told_not_to() {
    let x = floats(&[17.0, 19.0, -0.001, 464.0, 465.0, -1e9, f32::INFINITY, f32::NAN]);
    let cast = |attributes: &[Message]| {
        as_floats(graph(&["x: f32[n]"], &["y"]).op_with("narrow = Cast(x)", attributes)).run(std::slice::from_ref(&x))
    };
    let least = -1.0 / 512.0;
    assert_close(&cast(&[int("to", E4M3)]), &[16.0, 20.0, least, 448.0, 448.0, -448.0, 448.0, NAN], 0.0);
    assert_close(&cast(&[int("to", E4M3), int("saturate", 0)]), &[16.0, 20.0, least, 448.0, NAN, NAN, NAN, NAN], 0.0);
    let unsaturated = cast(&[int("to", E5M2), int("saturate", 0)]);
    assert_close(&unsaturated, &[16.0, 20.0, -1.0 / 1024.0, 448.0, 448.0, -INF, INF, NAN], 0.0);
}

#[test]
fn a_format_lasts_through_layout_ops_and_branches() {
    let branch = |name, byte| {
        let zero = graph(&[], &["flat"]).stored(stored("own", I4, &[1, 1], &[byte])).list("to", &[1]);
        subgraph(name, zero.op("flat = Reshape(own, to)"))
    };
    let main = graph(&["x: f32[3]", "flag: bool[]"], &["y"]).constant("scale", Tensor::scalar(0.5f32));
    let main = main.op_with("zero = If(flag)", &[branch("then_branch", 0x0F), branch("else_branch", 0x02)]);
    let model = as_floats(main.op("narrow = QuantizeLinear(x, scale, zero)"));
    let run = |flag| model.run(&[floats(&[-9.0, 1.0, 9.0]), Tensor::scalar(flag)]);
    assert_eq!([run(true), run(false)], [floats(&[-8.0, 1.0, 7.0]), floats(&[-8.0, 4.0, 7.0])]);
}

#[test]
fn the_gradient_passes_straight_through_within_a_formats_range() {
    for (format, expected) in [(I4, [0.0, 1.0, 1.0, 1.0, 0.0]), (E2M1, [0.0, 1.0, 1.0, 0.0, 0.0])] {
        let main = graph(&["x: f32[5]"], &["y"]).constant("scale", Tensor::scalar(1f32));
        let main = main.op_with("q = QuantizeLinear(x, scale)", &[int("output_dtype", format)]);
        let gradient = main.op("y = DequantizeLinear(q, scale)").model(25).read().grad(&GradOptions::default());
        let inputs = [floats(&[-9.0, -0.1, 6.0, 7.2, 8.0]), floats(&[1.0; 5])];
        assert_close(&gradient.unwrap().call(&inputs, Default::default()).unwrap()[1], &expected, 0.0);
    }
}

#[test]
fn a_refusal_names_the_format_and_where_it_stands() {
    let main = graph(&["x: 17[2]"], &["y", "w", "sum"]).stored(stored("w", U4, &[2], &[0]));
    let error = main.op_with("y = Cast(x)", &[int("to", 1)]).op("sum = Add(w, w)").model(25).error();
    let lines = [
        "input, \"x\": the dtype float8e4m3fn",
        "Add, \"sum\": input 0 has the dtype uint4",
        "output, \"w\": the dtype uint4",
    ];
    assert!(lines.iter().all(|line| error.contains(line)), "{error}");
    let short = as_floats(graph(&[], &["y"]).stored(stored("narrow", U4, &[5], &[0, 0])));
    assert_eq!(short.error(), "initializer \"narrow\": 5 of uint4 take 3 bytes, but the data has 2");
}
