//! `lower ops`: the primitives and the registry, as a table and as the operator reference.

use std::sync::Arc;

use itertools::Itertools;

use crate::check::cases;
use crate::decomp::{composites, find_any};
use crate::error::{Result, error};
use crate::format::{find_composite, onnx};
use crate::ir::{Composite, Entry, PRIMITIVES};
use crate::{DType, GradOptions, Program, Target};

fn signature(op: &dyn Composite) -> String {
    let attributes = op.attributes().iter().map(|(name, default)| format!("{name}={default}")).join(", ");
    format!(
        "{}({})",
        op.name(),
        [op.operands().join(", "), attributes].iter().filter(|part| !part.is_empty()).format("; ")
    )
}

fn doc(op: &dyn Composite) -> String {
    op.doc().lines().map(str::trim).join("\n")
}

fn source_names(op: &dyn Composite, format: &str) -> String {
    op.sources().iter().filter_map(|source| source.strip_prefix(format)?.strip_prefix(':')).join(", ")
}

fn dtypes(primitive: &Entry) -> String {
    let accepted = cases::dtypes_of(primitive.name);
    let is =
        |class: fn(DType) -> bool| DType::ALL.into_iter().filter(|&dtype| class(dtype)).eq(accepted.iter().copied());
    match () {
        () if is(|_| true) => "all".into(),
        () if is(|dtype| dtype != DType::Bool) => "numbers".into(),
        () if is(DType::is_float) => "floats".into(),
        () if is(|dtype| !dtype.is_float()) => "bool, integers".into(),
        () => accepted.iter().join(", "),
    }
}

pub fn table() -> String {
    let primitives =
        PRIMITIVES.iter().map(|entry| format!("{:<12}{:<16}{}\n", entry.name, dtypes(entry), entry.signature));
    let row = |op: &Arc<dyn Composite>| {
        let line = format!("{:<36}{:<44}{}", op.name(), source_names(&**op, "onnx"), source_names(&**op, "paddle"));
        format!("{}\n", line.trim_end())
    };
    format!(
        "{:<12}{:<16}operands; attributes\n{}\n{:<36}{:<44}Paddle\n{}\n`lower ops NAME` shows one op, and how it lowers.\n",
        "primitive",
        "dtypes",
        primitives.format(""),
        "composite",
        "ONNX",
        composites().iter().map(row).format("")
    )
}

pub fn markdown() -> String {
    let cell = |text: &str| text.split_whitespace().join(" ").replace('|', "\\|");
    let primitives = PRIMITIVES.iter().map(|entry| {
        format!("| `{}({})` | {} | {} |\n", entry.name, entry.signature, dtypes(entry), cell(entry.meaning))
    });
    let row = |op: &Arc<dyn Composite>| {
        let [onnx, paddle] = ["onnx", "paddle"].map(|format| source_names(&**op, format));
        format!("| `{}` | {} | {onnx} | {paddle} |\n", signature(&**op), cell(op.doc()))
    };
    format!(
        include_str!("operators.md"),
        onnx = onnx::supported().chunks(8).map(|line| line.join(" ")).format("\n"),
        runtime = onnx::supported_of_runtime().chunks(6).map(|line| line.join(" ")).format("\n"),
        primitives = primitives.format(""),
        composites = composites().iter().map(row).format("")
    )
}

/// A primitive's meaning, or a composite's with its static, dynamic and gradient graphs.
pub fn describe(name: &str, target: &Target) -> Result<String> {
    if let Some(entry) = PRIMITIVES.iter().find(|entry| entry.name == name) {
        return Ok(format!("{name}({}): a primitive on {}\n\n{}\n", entry.signature, dtypes(entry), entry.meaning));
    }
    let op = find_composite(name).or_else(|| find_any(name)).ok_or_else(|| {
        let all = composites();
        let known = PRIMITIVES.iter().map(|entry| entry.name).chain(all.iter().map(|op| op.name()));
        error!("there is no op named {name:?}").suggest(name, known)
    })?;
    let samples: Vec<_> =
        op.samples().iter().map(|sample| Program::sample(&*op, sample).map(|(program, _)| program)).try_collect()?;
    let is_static = |program: &&Program| program.inputs().iter().all(|(_, ty)| ty.shape.is_static());
    let fixed = samples.iter().find(is_static);
    let dynamic = samples.iter().find(|program| !is_static(program) && !target.is_static);
    // An op on integers has no gradient.
    let gradient = dynamic.or(fixed).and_then(|program| program.grad(&GradOptions::default()).ok());
    let graphs = [("static", fixed), ("dynamic", dynamic), ("gradient", gradient.as_ref())].into_iter();
    let graphs = graphs
        .filter_map(|(kind, program)| program.map(|program| Ok(format!("\n# {kind}\n{}", program.lower_to(target)?))));
    Ok(format!("{}\n\n{}\n{}", signature(&*op), doc(&*op), graphs.collect::<Result<String>>()?))
}
