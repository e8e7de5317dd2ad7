//! DOT, SVG and the HTML report.

use unfuse::{GradOptions, Program};

use crate::common::{oddly_named, parse, snapshot};
use crate::flow::NESTED;

fn saved(program: &Program, file: &str) -> String {
    let folder = tempfile::tempdir().unwrap();
    program.save(folder.path().join(file)).unwrap();
    std::fs::read_to_string(folder.path().join(file)).unwrap()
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
    assert!(html.contains("<tr><td>reduce(op=max)</td><td>f32</td><td>1</td></tr>"));
    assert!(!html.contains(" src=") && !html.contains(" href=") && !html.contains("url("));
}

#[test]
fn regions_are_drawn_at_every_depth() {
    let program = parse(NESTED).lower().unwrap();
    snapshot("pictures", "regions", &saved(&program, "graph.dot"));

    let svg = program.to_svg();
    assert_eq!(svg.matches("<g class=\"forward").count(), program.op_counts().values().sum::<usize>());
    assert_eq!(svg.matches("<rect class=\"region\"").count(), 4);
    assert!(svg.contains(">if false returns v14<") && svg.contains(">sqrt e<"));

    let html = saved(&program, "report.html");
    assert!(
        html.contains("<td>sin</td><td>f32</td><td>1</td>") && html.contains("<td>loop</td><td>f32</td><td>2</td>")
    );
    assert!(html.contains(r#""forward":["v12: f32[] = sqrt(v7)"]"#));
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
        assert!(Program::parse(text).unwrap().to_svg().ends_with("</svg>\n"));
    }
}
