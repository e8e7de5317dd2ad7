//! Sequences and optionals inside an ONNX model.

use unfuse::{GradOptions, Tensor};

use crate::common::{floats, integers};
use crate::onnx_flow::{branches, call};
use crate::onnx_models::*;

fn joined(graph: Graph, list: &str) -> Graph {
    graph.op_with(&format!("y = ConcatFromSequence({list})"), &[int("axis", 0)])
}

/// Joins what a loop of `count` steps makes of an empty `list`.
fn building(body: Graph) -> Model {
    let main = graph(&["x: f32[n]", "count: i64[]"], &["y"]).op("empty = SequenceEmpty()");
    let main = main.list("zero", &[0]).list("one", &[1]).number("last", -1);
    joined(main.op_with("all = Loop(count, , empty)", &[subgraph("body", body)]), "all").model(17)
}

fn step() -> Graph {
    graph(&["i", "go", "list"], &["go", "next"])
}

#[test]
fn a_sequence_that_a_loop_appends_to_has_a_gradient() {
    let body = step().op("square = Mul(x, x)").op("more = SequenceInsert(list, x)");
    let program =
        building(body.op("next = SequenceInsert(more, square)")).read().grad(&GradOptions::default()).unwrap();
    let outputs = call(&program, &[floats(&[3.0]), Tensor::scalar(2i64), floats(&[1.0; 4])]);
    assert_eq!(outputs, [floats(&[3.0, 9.0, 3.0, 9.0]), floats(&[14.0])]);
}

#[test]
fn a_loop_may_append_tensors_of_differing_lengths() {
    let model = building(
        step().op("end = Add(i, one)").op("head = Slice(x, zero, end)").op("next = SequenceInsert(list, head)"),
    );
    assert_eq!(model.run(&[counting(&[5]), Tensor::scalar(3i64)]), floats(&[0.0, 0.0, 1.0, 0.0, 1.0, 2.0]));
}

#[test]
fn a_loop_may_read_its_sequence_and_append_in_a_branch() {
    let first = graph(&[], &["t"]).op("t = SequenceInsert(list, x)");
    let later = graph(&[], &["t"]).op("end = SequenceAt(list, last)").op("twice = Add(end, end)");
    let body = step().op("length = SequenceLength(list)").op("is_empty = Equal(length, zero)");
    let model =
        building(body.op_with("next = If(is_empty)", &branches(first, later.op("t = SequenceInsert(list, twice)"))));
    assert_eq!(model.run(&[floats(&[1.0, 3.0]), Tensor::scalar(3i64)]), floats(&[1.0, 3.0, 2.0, 6.0, 4.0, 12.0]));
}

#[test]
fn a_branch_may_decide_the_length_of_a_sequence() {
    let [one, two] = ["t = SequenceConstruct(x)", "t = SequenceConstruct(z, x)"].map(|op| graph(&[], &["t"]).op(op));
    let main = graph(&["x: f32[1]", "z: f32[2]", "flag: bool[]"], &["y", "length"]);
    let main = main.op_with("list = If(flag)", &branches(one, two)).op("length = SequenceLength(list)");
    let program = joined(main, "list").model(17).read();
    let run = |flag: bool| call(&program, &[floats(&[1.0]), floats(&[2.0, 3.0]), Tensor::scalar(flag)]);
    assert_eq!(run(true), [floats(&[1.0]), Tensor::scalar(1i64)]);
    assert_eq!(run(false), [floats(&[2.0, 3.0, 1.0]), Tensor::scalar(2i64)]);
}

/// Lists of even and uneven parts, and sequences whose length only a run gives.
#[test]
fn a_computed_position_reads_inserts_and_erases() {
    let main =
        || graph(&["x: f32[n]", "at: i64[]", "lengths: i64[parts]"], &["y"]).constant("new", floats(&[9.0, 9.0]));
    let sequences: [(Graph, &[&[f32]]); 4] = [
        (main().list("sizes", &[2, 2]).op("list = SplitToSequence(x, sizes)"), &[&[0.0, 1.0], &[2.0, 3.0]]),
        (main().list("sizes", &[1, 0, 3]).op("list = SplitToSequence(x, sizes)"), &[&[0.0], &[], &[1.0, 2.0, 3.0]]),
        (main().number("size", 3).op("list = SplitToSequence(x, size)"), &[&[0.0, 1.0, 2.0], &[3.0]]),
        (main().op("list = SplitToSequence(x, lengths)"), &[&[0.0], &[1.0, 2.0, 3.0]]),
    ];
    for (made, items) in sequences {
        let models = [
            made.clone().op("y = SequenceAt(list, at)"),
            joined(made.clone().op("less = SequenceErase(list, at)"), "less"),
            joined(made.op("more = SequenceInsert(list, new, at)"), "more"),
        ];
        let programs = models.map(|main| main.model(17).read());
        let count = items.len() as i64;
        for at in -count - 1..=count + 1 {
            let inputs = [counting(&[4]), Tensor::scalar(at), integers(&[1, 3])];
            let found =
                programs.each_ref().map(|program| Some(program.call(&inputs, Default::default()).ok()?[0].to_vec()));
            let place = usize::try_from(if at < 0 { at + count } else { at }).unwrap_or(usize::MAX - 1);
            let spliced = |new: &[f32], end: usize| {
                Some([&items.get(..place)?.concat(), new, &items.get(end..)?.concat()].concat())
            };
            let expected =
                [items.get(place).map(|item| item.to_vec()), spliced(&[], place + 1), spliced(&[9.0; 2], place)];
            assert_eq!(found, expected, "{at} of {items:?}");
        }
    }
}

#[test]
fn a_map_over_a_sequence_of_unknown_length_is_a_loop() {
    let body = subgraph("body", graph(&["column", "factor"], &["t"]).op("t = Mul(column, factor)"));
    let main = graph(&["x: f32[2, n]", "w: f32[2]"], &["y"]);
    let main = main.op_with("columns = SplitToSequence(x)", &[int("axis", 1), int("keepdims", 0)]);
    let main = main.op_with("scaled = SequenceMap(columns, w)", &[body]);
    let program =
        main.op_with("y = ConcatFromSequence(scaled)", &[int("axis", -1), int("new_axis", 1)]).model(17).read();
    assert_eq!(program.outputs()[0].1.to_string(), "f32[2, n]");
    let expected = floats(&[0.0, 2.0, 4.0, -3.0, -4.0, -5.0]).reshape(&[2, 3]);
    assert_eq!(call(&program, &[counting(&[2, 3]), floats(&[2.0, -1.0])]), [expected]);
}

#[test]
fn uneven_parts_cannot_be_stacked() {
    let main = graph(&["x: f32[n]"], &["y"]).number("two", 2).op("parts = SplitToSequence(x, two)");
    let program = main.op_with("y = ConcatFromSequence(parts)", &[int("axis", 0), int("new_axis", 1)]).model(17).read();
    assert_eq!(call(&program, &[counting(&[4])]), [counting(&[2, 2])]);
    assert!(
        program.call(&[counting(&[3])], Default::default()).unwrap_err().to_string().contains("(ConcatFromSequence)")
    );
}

#[test]
fn an_optional_is_its_value_or_nothing() {
    let held = graph(&[], &["t"]).op("t = OptionalGetElement(maybe)");
    let run = |optional: &str| {
        let main =
            graph(&["x: f32[1]"], &["y"]).op("minus = Neg(x)").op(optional).op("has = OptionalHasElement(maybe)");
        main.op_with("y = If(has)", &branches(held.clone(), graph(&[], &["x"]))).model(18).run(&[floats(&[2.0])])
    };
    assert_eq!(["maybe = Optional(minus)", "maybe = Optional()"].map(run), [floats(&[-2.0]), floats(&[2.0])]);
}

#[test]
fn a_sequence_is_no_tensor() {
    let main = || graph(&["x: f32[1]"], &["y"]).op("list = SequenceConstruct(x)");
    assert!(main().op("y = Clip(x, list)").model(17).error().ends_with("but it is a sequence of f32[1]"));
    assert!(main().op("y = SequenceLength(x)").model(17).error().ends_with("it needs a sequence where it has f32[1]"));
}
