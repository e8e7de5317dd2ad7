//! Tests that every composite gets from its samples.

use std::panic::{AssertUnwindSafe, catch_unwind};

use petgraph::graph::DiGraph;
use serde_json::json;
use unfuse::build::composites;
use unfuse::{CheckOptions, Error, GradOptions, Program, ReadOptions, Result};

use crate::common::{snapshot, without_headings};
use crate::onnx_models::graph;
use crate::paddle;

/// Runs a test on each sample, and reports all that fail. `OP=celu` narrows it to one composite.
fn for_each_sample(test: impl Fn(&Program, CheckOptions) -> Result<()>) {
    for_each_changed_sample(str::to_owned, test);
}

fn for_each_changed_sample(change: impl Fn(&str) -> String, test: impl Fn(&Program, CheckOptions) -> Result<()>) {
    let mut failures = Vec::new();
    for op in composites().iter().filter(|op| std::env::var("OP").ok().is_none_or(|only| only == op.name())) {
        for sample in op.samples() {
            let outcome =
                Program::sample(&**op, &change(sample)).and_then(|(program, options)| test(&program, options));
            failures.extend(outcome.err().map(|error| format!("{}({sample}): {error}", op.name())));
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

fn has_gradient(program: &Program) -> bool {
    [program.inputs(), program.outputs()].iter().all(|values| values.iter().any(|(_, ty)| ty.dtype.is_float()))
}

fn with_gradients(options: CheckOptions) -> CheckOptions {
    CheckOptions { grad: Some(GradOptions::default()), ..options }
}

fn is_dynamic(program: &Program) -> bool {
    program.inputs().iter().any(|(_, ty)| !ty.shape.is_static())
}

#[test]
fn every_composite_is_documented_and_has_samples() {
    for op in composites() {
        assert!(!op.doc().trim().is_empty() && !op.samples().is_empty(), "{}", op.name());
    }
}

/// The operator reference and `--keep` take a composite's word for the ops that are read as it.
#[test]
fn every_source_op_has_a_reader() {
    let is_unknown = |source: &str| match source.split_once(':') {
        Some(("onnx", name)) => {
            let is_refused = |(domain, opset): (&str, i64)| {
                let model = graph(&["x: f32[2]"], &["y"]).op(&format!("y = {domain}{name}(x)")).model(opset);
                let error = model.read_with(&ReadOptions::default()).err().map(|error| error.to_string());
                error.is_some_and(|error| error.contains("we do not know") || error.contains("an op of the domain"))
            };
            // The experimental ops end with opset 9.
            [("", 9), ("", 29), ("ai.onnx.preview.training.", 29)].into_iter().all(is_refused)
        }
        Some(("paddle", name)) => {
            let read = paddle::load(vec![paddle::input("x", &[2]), paddle::op(name, &[1], json!({}), &[2])]);
            read.is_err_and(|error| error.to_string().contains("we do not know"))
        }
        _ => true,
    };
    assert!(["onnx:Fancy", "paddle:fancy", "Relu"].into_iter().all(is_unknown));
    let all = composites();
    let unread: Vec<_> = all.iter().flat_map(|op| op.sources()).filter(|source| is_unknown(source)).collect();
    assert!(unread.is_empty(), "no reader knows {unread:?}");
}

#[test]
fn lowerings_match_fused_kernels() {
    for_each_sample(|program, options| {
        program.check(&CheckOptions { simplify: false, ..options.clone() })?;
        let report = program.check(&options)?;
        if report.without_kernel.is_empty() { Ok(()) } else { Err(Error::new("it has no fused kernel")) }
    });
}

/// A rule does not ask whether an earlier line has failed, so it must get to its end on any operands.
#[test]
fn operands_of_other_types_give_an_error_or_a_graph() {
    for op in composites() {
        for sample in op.samples() {
            let operands = sample.split(';').next().unwrap();
            let mut changed = Vec::new();
            for (open, _) in operands.match_indices('[') {
                let close = open + operands[open..].find(']').unwrap();
                let before = &sample[..=open];
                let sizes = &sample[open + 1..close];
                let after = &sample[close..];
                let (first, rest) = sizes.split_once(", ").unwrap_or((sizes, ""));
                let other_sizes = [
                    "".into(),
                    rest.into(),
                    first.into(),
                    format!("2, {sizes}"),
                    format!("7, {rest}"),
                    format!("0, {rest}"),
                ];
                changed.extend(other_sizes.map(|sizes: String| format!("{before}{sizes}{after}")));
                let dtype = before.rfind(' ').map_or(0, |space| space + 1);
                changed.extend(
                    ["bool", "i32", "f64"].map(|other| format!("{}{other}{}", &sample[..dtype], &sample[open..])),
                );
            }
            for sample in changed {
                let lowered =
                    AssertUnwindSafe(|| Program::sample(&*op, &sample).and_then(|(program, _)| program.lower()));
                assert!(catch_unwind(lowered).is_ok(), "{}({sample}) panics", op.name());
            }
        }
    }
}

#[test]
fn gradients_match_central_differences() {
    for_each_sample(
        |program, options| {
            if has_gradient(program) { program.check(&with_gradients(options)).map(drop) } else { Ok(()) }
        },
    );
}

#[test]
fn decompositions_differentiate_by_themselves() {
    for_each_sample(|program, options| {
        let lowered = program.lower()?;
        let refuses_a_gradient = lowered.to_string().contains("unfuse.lost_gradient");
        match has_gradient(program) && !refuses_a_gradient {
            true => lowered.check(&with_gradients(options)).map(drop),
            false => Ok(()),
        }
    });
}

/// In f64: at a size of 1, a norm's second derivative cancels terms of `epsilon^-1.5`, which f32 cannot do.
#[test]
fn second_gradients_match_central_differences() {
    let in_f64 = |sample: &str| sample.replace("bf16", "f64").replace("f16", "f64").replace("f32", "f64");
    for_each_changed_sample(in_f64, |program, options| {
        // No cotangent can be drawn beforehand for a result whose size depends on data.
        let computes_sizes = program.graph().nodes().iter().any(|node| !node.op.sizes().is_empty());
        match has_gradient(program) && !computes_sizes {
            true => program.grad(&GradOptions::default())?.check(&with_gradients(options)).map(drop),
            false => Ok(()),
        }
    });
}

#[test]
fn text_parses_back_to_the_same_graph() {
    for_each_sample(|program, _| {
        let gradient = has_gradient(program).then(|| program.grad(&GradOptions::default())?.lower()).transpose()?;
        for program in [program.clone(), program.lower()?].into_iter().chain(gradient) {
            let folder = tempfile::tempdir().unwrap();
            program.save(folder.path().join("saved.uf"))?;
            assert_eq!(Program::load(folder.path().join("saved.uf"))?.to_string(), program.to_string());
        }
        Ok(())
    });
}

/// A rule may call other composites. Lowering ends because none of them leads back to it.
#[test]
fn rules_depend_on_each_other_without_a_cycle() {
    let all = composites();
    let mut calls = DiGraph::<(), (), usize>::default();
    for (caller, op) in all.iter().enumerate() {
        let others: Vec<_> = all.iter().map(|other| other.name()).filter(|name| *name != op.name()).collect();
        for sample in op.samples() {
            let once = Program::sample(&**op, sample).unwrap().0.decompose(&others).unwrap();
            let called = (0..all.len()).filter(|&callee| once.op_counts().contains_key(all[callee].name()));
            calls.extend_with_edges(called.map(|callee| (caller, callee)));
        }
    }
    assert!(calls.edge_count() > 0 && !petgraph::algo::is_cyclic_directed(&calls));
}

/// The first static and the first dynamic sample: decomposed, simplified, and with gradients.
#[test]
fn lowered_graphs() {
    for op in composites().iter().filter(|op| std::env::var("OP").ok().is_none_or(|only| only == op.name())) {
        let programs: Vec<_> = op.samples().iter().map(|sample| Program::sample(&**op, sample).unwrap().0).collect();
        let mut text = String::new();
        for program in
            [false, true].into_iter().filter_map(|dynamic| programs.iter().find(|p| is_dynamic(p) == dynamic))
        {
            let decomposed = program.decompose(&[] as &[&str]).unwrap();
            let simplified = program.lower().unwrap();
            text += &format!("# source\n{program}\n# decomposed\n{decomposed}\n");
            if simplified.to_string() != decomposed.to_string() {
                text += &format!("# simplified\n{simplified}\n");
            }
            if has_gradient(program) {
                text += &format!("# gradient\n{}\n", program.grad(&GradOptions::default()).unwrap().lower().unwrap());
            }
        }
        snapshot("composites", op.name(), &without_headings(&text));
    }
}
