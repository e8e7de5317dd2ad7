//! DOT, SVG and the HTML report. `tests/browser` drives the report in a browser.

use serde_json::Value;
use unfuse::{GradOptions, Program, Target};

use crate::common::{oddly_named, parse, snapshot};
use crate::flow::NESTED;

fn saved(program: &Program, file: &str) -> String {
    let folder = tempfile::tempdir().unwrap();
    program.save(folder.path().join(file)).unwrap();
    std::fs::read_to_string(folder.path().join(file)).unwrap()
}

/// The graphs that a report holds.
fn reported(program: &Program) -> Vec<Value> {
    let html = saved(program, "report.html");
    let json = html.split_once("application/json\">").unwrap().1.split_once("</script>").unwrap().0;
    serde_json::from_str::<Value>(json).unwrap()["graphs"].as_array().unwrap().clone()
}

fn counted_ops(graph: &Value) -> Vec<&str> {
    let values = graph["values"].as_array().unwrap().iter();
    values.filter(|value| value["counted"] == true).map(|value| value["op"].as_str().unwrap()).collect()
}

fn classifier() -> Program {
    Program::load("examples/classifier.uf").unwrap().grad(&GradOptions::default()).unwrap().lower().unwrap()
}

#[test]
fn dot_groups_primitives_by_their_source() {
    snapshot(
        "pictures",
        "dot",
        &saved(&Program::load("examples/classifier.uf").unwrap().lower().unwrap(), "graph.dot"),
    );
}

#[test]
fn svg_has_a_box_for_each_node_in_the_colour_of_its_direction() {
    let program = classifier();
    let svg = saved(&classifier(), "graph.svg");
    let boxes = |class: &str| {
        ["", " output"].map(|mark| svg.matches(&format!("<g class=\"{class}{mark}\"")).count()).iter().sum::<usize>()
    };
    assert_eq!(boxes("forward") + boxes("backward"), program.op_counts().values().sum::<usize>());
    assert!(boxes("backward") > 10 && svg.contains(">∇ celu active<") && svg.contains(">f32[batch, 4]<"));
    assert_eq!(svg, saved(&classifier(), "graph.svg"));
}

#[test]
fn the_report_lists_what_a_back_end_needs_and_loads_nothing() {
    let html = saved(&classifier(), "report.html");
    let graphs = reported(&classifier());
    assert_eq!(counted_ops(&graphs[0]), ["gemm", "celu", "gemm", "log_softmax"]);
    assert_eq!(counted_ops(&graphs[1]).len(), classifier().op_counts().values().sum::<usize>());
    assert!(counted_ops(&graphs[1]).contains(&"reduce:max"));
    assert!(!html.contains(" src=") && !html.contains(" href=") && !html.contains("url("));
}

#[test]
fn the_report_has_the_lowering_without_a_target_only_right_after_one() {
    let program = parse("fn main(x: f32[4]) { y = softmax(x) return y }");
    let fitted = program.lower_to(&Target::parse(r#"ops = ["Softmax", "Add", "Mul"]"#).unwrap()).unwrap();
    let graphs = reported(&fitted);
    assert_eq!(graphs[1]["values"], reported(&program.lower().unwrap())[1]["values"]);
    assert_eq!(counted_ops(&graphs[2]), ["softmax"]);
    assert_eq!(reported(&fitted.simplify().unwrap()).len(), 2);
    assert_eq!(reported(&program.lower_to(&Target::default()).unwrap()).len(), 2);
}

#[test]
fn every_output_and_every_result_is_drawn() {
    let program =
        parse("fn main(x: f32[4]) { best, place = top_k(x, k=2) y = neg(place) return best, y, again = y, same = x }");
    let svg = program.to_svg();
    let dot = saved(&program, "graph.dot");
    for label in ["best, v0 = top_k", "again", "same"] {
        assert!(svg.contains(&format!(">{label}</text>")) && dot.contains(&format!("label=\"{label}\"")), "{label}");
    }
    assert!(svg.contains(">v0</text>") && dot.contains("[label=\"v0: i64[2]\"]"));
}

#[test]
fn regions_are_drawn_at_every_depth() {
    let program = parse(NESTED).lower().unwrap();
    snapshot("pictures", "regions", &saved(&program, "graph.dot"));

    let svg = program.to_svg();
    assert_eq!(svg.matches("<rect class=\"region\"").count(), 4);
    for label in ["if false", "sqrt e", "v2: starts as 0.0", "v3: slice of xs", "stacked in partial", "becomes v9"] {
        assert!(svg.contains(&format!(">{label}</text>")), "{label}");
    }
    assert_eq!(counted_ops(&reported(&program)[1]).len(), program.op_counts().values().sum::<usize>());
}

#[test]
fn a_captured_weight_is_drawn_where_it_is_used() {
    let program = parse(
        "fn main(c: bool[], x: f32[2]) {
           w: f32[2] = weight(values=[1.0, 2.0])
           y = if(c) { a = mul(x, w) return a } else { return w }
           return y
         }",
    );
    let svg = program.to_svg();
    let (outside, inside) = svg.split_once("class=\"region\"").unwrap();
    assert!(!outside.contains(">w</text>"));
    assert_eq!(inside.lines().filter(|line| line.contains("class=\"data") && line.contains(">w</text>")).count(), 2);
}

#[test]
fn names_stay_text() {
    let program = oddly_named().lower().unwrap();
    for (file, scripts) in [("odd.svg", 0), ("odd.html", 2)] {
        let text = saved(&program, file);
        assert_eq!([text.matches("<script").count(), text.matches("</script").count()], [scripts; 2]);
        assert!(text.contains("&lt;script&gt;") && text.contains("重み") && !text.contains('\u{1}'));
    }
    for line in saved(&program, "odd.dot").lines() {
        assert_eq!(line.replace("\\\\", "").replace("\\\"", "").matches('"').count() % 2, 0, "{line}");
    }
}

#[test]
fn a_program_with_no_operations_has_a_picture() {
    for text in
        ["fn main() { return }", "fn main(x: f32[]) { return x }", "fn main() { y: f32[2] = const(1) return y }"]
    {
        assert!(parse(text).to_svg().ends_with("</svg>\n"));
        assert!(counted_ops(&reported(&parse(text))[1]).is_empty());
    }
}
