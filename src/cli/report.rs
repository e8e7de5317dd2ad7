//! What the command says about passes, timings and results.

use std::time::Duration;

use itertools::Itertools;
use serde_json::json;

use crate::format::text::spell_number;
use crate::shape::Name;
use crate::{Program, Tensor, Tensors, Type};

fn ms(time: Duration) -> f64 {
    time.as_nanos() as f64 / 1e6
}

fn total_ms(program: &Program) -> f64 {
    ms(program.passes().iter().map(|pass| pass.time).sum())
}

pub fn stats(source: &Program, program: &Program) -> String {
    let passes =
        program.passes().iter().map(|pass| format!("{:<20}{:>9}{:>10.2}\n", pass.name, pass.nodes, ms(pass.time)));
    let before = source.op_counts();
    let after = program.op_counts();
    let ops = before.keys().chain(after.keys()).unique().map(|&op| {
        let [before, after] = [&before, &after].map(|counts| counts.get(op).copied().unwrap_or(0));
        format!("{:<20}{before:>9}{after:>10}\n", Name(op).to_string())
    });
    let head = |first: &str, second: &str, third: &str| format!("{first:<20}{second:>9}{third:>10}\n");
    let total = head("total", "", &format!("{:.2}", total_ms(program)));
    [head("pass", "nodes", "ms"), passes.collect(), total, "\n".into(), head("op", "before", "after"), ops.collect()]
        .concat()
}

pub fn stats_json(source: &Program, program: &Program) -> String {
    let passes =
        program.passes().iter().map(|pass| json!({"name": pass.name, "nodes": pass.nodes, "ms": ms(pass.time)}));
    let counts =
        |program: &Program| program.op_counts().into_iter().map(|(op, count)| (op.to_owned(), json!(count))).collect();
    let [ops_in, ops_out]: [serde_json::Map<_, _>; 2] = [source, program].map(counts);
    let [nodes_in, nodes_out] = [source, program].map(|program| program.op_counts().values().sum::<usize>());
    let line = json!({
        "nodes_in": nodes_in, "nodes_out": nodes_out, "ms": total_ms(program),
        "passes": passes.collect_vec(), "ops_in": ops_in, "ops_out": ops_out,
    });
    format!("{line}\n")
}

pub fn timing(compile: Duration, mut calls: Vec<Duration>, as_json: bool) -> String {
    calls.sort_unstable();
    let compile = ms(compile);
    let median = ms(calls[calls.len() / 2]);
    let count = calls.len();
    match as_json {
        true => format!("{}\n", json!({"compile_ms": compile, "median_ms": median, "calls": count})),
        false => format!("from file to plan  {compile:.3} ms\nmedian call        {median:.4} ms, of {count}\n"),
    }
}

/// Each output's type and first elements, and for a longer one its range and mean.
pub fn summary(outputs: &Tensors) -> String {
    const SHOWN: usize = 6;
    let line = |(name, tensor): (&String, &Tensor)| {
        let first = tensor.scalars().take(SHOWN).map(|value| spell_number(value, tensor.dtype())).join(", ");
        let head = format!("{}: {} = [{first}", Name(name), Type::of(tensor));
        if tensor.numel() <= SHOWN {
            return format!("{head}]\n");
        }
        let numbers = || tensor.scalars().map(|value| value.to_f64()).filter(|value| !value.is_nan());
        let (low, high) = numbers().minmax().into_option().unwrap_or((f64::NAN, f64::NAN));
        let count = numbers().count();
        let mean = numbers().sum::<f64>() / count as f64;
        let nans = if count < tensor.numel() { format!(", {} NaN", tensor.numel() - count) } else { String::new() };
        format!("{head}, ...]\n  min {:?}, mean {:?}, max {:?}{nans}\n", low as f32, mean as f32, high as f32)
    };
    outputs.iter().map(line).collect()
}
