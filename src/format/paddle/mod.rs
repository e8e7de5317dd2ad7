//! Reads and writes the programs that `paddle.jit.save` writes in Paddle 3: `model.json`, and `model.pdiparams` beside it.
//!
//! A dynamic size is named after its input and its axis, as `x_0`. A complex tensor is a real one with a last axis of 2.

mod dtypes;
mod liveness;
mod ops;
mod program;
mod refusal;
mod saved;
mod scope;
mod site;
mod walk;
mod weights;
mod write;
mod writes;

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Instant;

use itertools::Itertools;

use self::liveness::Liveness;
use self::program::{Operation, with_nested};
use self::scope::Scope;
use self::walk::{Reader, is_structure};
pub use self::write::write;
use super::{Imported, ReadOptions};
use crate::error::{Result, bail, ensure};
use crate::ir::{Builder, Graph, Metadata, Type};
use crate::shape::Dim;

/// An attribute of our own, which Paddle passes over. It says that the sizes of a reshape or the bounds of a slice mean
/// themselves: none is inferred, counted from the end or clamped. Read so, their formulas stay short.
const PLAIN_SIZES: &str = "plain_sizes";

/// Another, on the reshape that makes a size of a computed integer. It says whether that may be negative.
const SIGNED_SIZE: &str = "signed_size";

/// Reads the bytes of the program at `path`, and the weights beside it.
pub fn read(bytes: &[u8], path: &Path, options: &ReadOptions) -> Result<Imported> {
    let start = Instant::now();
    let (mut ops, metadata) = program::decode(bytes)?;
    let decoding = start.elapsed();
    writes::renumber(&mut ops);
    let graph = import(&ops, metadata, path, options).map_err(|error| match refusal::refusals(&ops) {
        refusals if refusals.count() > 0 => refusals.into_error(),
        _ => error,
    })?;
    // Freeing what was decoded is the other half of decoding.
    let start = Instant::now();
    drop(ops);
    Ok(Imported { graph, decoding: decoding + start.elapsed() })
}

/// The rule of each op, or `None` for one that needs none.
fn rules(ops: &[Operation], scope: &Scope) -> Result<Vec<Option<ops::Rule>>> {
    let rule = |op: &Operation| match ops::find(&op.name, scope.involves_complex(op)) {
        None if !is_structure(op) => bail!("it has an op that we do not know"),
        rule => Ok(rule),
    };
    with_nested(ops).map(rule).collect()
}

fn import(ops: &[Operation], metadata: Metadata, path: &Path, options: &ReadOptions) -> Result<Graph> {
    let builder = Builder::with_room(ops.len());
    metadata.into_iter().for_each(|(key, value)| builder.set_metadata(key, value));
    let scope = Scope::new(ops);
    let rules = rules(ops, &scope)?;
    let weights = weights::read(path, ops)?;
    let declared: Vec<_> = ops.iter().filter(|op| op.name == "data").map(declared_input).try_collect()?;
    let bindings = options.sizes.resolve(&declared.iter().map(|(name, ty)| (name.as_str(), *ty)).collect_vec())?;
    let input = |(name, ty): (String, Type)| options.sizes.declare(&builder, &name, ty, &bindings).map(|x| (name, x));
    let inputs = declared.into_iter().map(input).try_collect()?;
    let mut reader = Reader {
        builder: &builder,
        scope,
        liveness: Liveness::of(ops),
        rules,
        keep: &options.keep,
        inputs,
        weights,
        outputs: BTreeMap::new(),
        inner_ops: 0,
    };
    builder.status()?;
    reader.read(ops)?;
    ensure!(!reader.outputs.is_empty(), "it has no output");
    builder.finish(std::mem::take(&mut reader.outputs).into_values())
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
