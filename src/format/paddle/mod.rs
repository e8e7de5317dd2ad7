//! Reads the programs that `paddle.jit.save` writes in Paddle 3: `model.json`, and `model.pdiparams` beside it.
//!
//! A dynamic size is named after its input and its axis, as `x_0`. A complex tensor is a real one with a last axis of 2.

mod ops;
mod program;
mod scope;
mod site;
mod weights;

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Instant;

use indexmap::IndexMap;
use itertools::Itertools;

use self::program::Operation;
use self::scope::Scope;
use self::site::Site;
use super::{Imported, ReadOptions};
use crate::error::{Result, bail, ensure, error};
use crate::ir::{Builder, Graph, Type, Values};
use crate::shape::Dim;
use crate::values;

/// Reads the bytes of the program at `path`, and the weights beside it.
pub fn read(bytes: &[u8], path: &Path, options: &ReadOptions) -> Result<Imported> {
    let start = Instant::now();
    let ops = program::decode(bytes)?;
    let decoding = start.elapsed();
    let graph = import(&ops, path, options)?;
    // Freeing what was decoded is the other half of decoding.
    let start = Instant::now();
    drop(ops);
    Ok(Imported { graph, decoding: decoding + start.elapsed() })
}

/// The rule of each op, or `None` for one of the program's own structure. One error lists all that are unknown.
fn rules(ops: &[Operation], scope: &Scope) -> Result<Vec<Option<ops::Rule>>> {
    let mut unknown: IndexMap<String, usize> = IndexMap::new();
    let rule = |op: &Operation| {
        let is_complex = scope.involves_complex(op);
        let rule = ops::find(&op.name, is_complex);
        if rule.is_none() && !matches!(op.name.as_str(), "data" | "parameter" | "fetch") {
            let operands = if is_complex { " on complex numbers" } else { "" };
            *unknown.entry(format!("{}{operands}", op.name.escape_debug())).or_default() += 1;
        }
        rule
    };
    let rules = ops.iter().map(rule).collect();
    if unknown.is_empty() {
        return Ok(rules);
    }
    let listed = unknown.iter().map(|(name, count)| format!("{name} ({count})")).join(", ");
    let other_way = "paddle2onnx may turn them into ONNX ops that unfuse reads";
    Err(error!("it has ops that are not supported: {listed}")
        .help(other_way)
        .command_help(format_args!("neither --keep nor --dim helps with these; {other_way}")))
}

fn import(ops: &[Operation], path: &Path, options: &ReadOptions) -> Result<Graph> {
    let builder = Builder::new();
    let mut scope = Scope::new(ops);
    let rules = rules(ops, &scope)?;
    let weights = weights::read(path, ops)?;
    let inputs: Vec<_> = ops.iter().filter(|op| op.name == "data").map(declared_input).try_collect()?;
    let bindings = options.sizes.resolve(&inputs.iter().map(|(name, ty)| (name.as_str(), *ty)).collect_vec())?;
    let mut inputs = inputs.iter();
    let mut outputs = BTreeMap::new();
    for (position, (op, rule)) in ops.iter().zip(rules).enumerate() {
        let layer = op.text("struct_name").unwrap_or_default();
        builder.begin(format!("{}{}_{position}", layer.trim_start_matches('/'), op.name), &op.name);
        let site = Site::new(op, &builder, &scope, &options.keep);
        let mut translate = || match (rule, op.name.as_str()) {
            (Some(rule), _) => rule(&site),
            (None, "data") => {
                // Its result's type repeats them.
                site.ignore(&["name", "shape", "dtype"]);
                let (name, ty) = inputs.next().expect("each data op declared an input");
                Ok(values![options.sizes.declare(&builder, name, *ty, &bindings)?])
            }
            (None, "parameter") => {
                site.attr::<String>("name").map(|name| values![builder.weight(&name, weights[&name].clone())])
            }
            (None, _) => {
                let column: i64 = site.attr("col")?;
                let name: String = site.attr("name")?;
                ensure!(outputs.insert(column, (name, site.input(0)?)).is_none(), "output {column} is given twice");
                Ok(Values::new())
            }
        };
        let results = translate().and_then(|results| site.check_read().map(|()| results));
        drop(site);
        scope.define(op, builder.status().and(results).map_err(|error| builder.blame(error))?);
    }
    ensure!(!outputs.is_empty(), "it has no output");
    builder.finish(outputs.into_values())
}

fn declared_input(op: &Operation) -> Result<(String, Type)> {
    let name = op.text("name")?.to_owned();
    let Some((declared, dtype)) = op.outputs.first().and_then(|output| Some((output, output.dtype?))) else {
        bail!("input {name:?} is not a tensor of a supported dtype")
    };
    let size =
        |(axis, &size): (usize, &i64)| if size == -1 { Dim::named(format!("{name}_{axis}")) } else { size.into() };
    let shape = declared.shape.iter().enumerate().map(size).chain(declared.is_complex.then_some(2.into()));
    let ty = Type { dtype, shape: shape.collect() };
    Ok((name, ty))
}
