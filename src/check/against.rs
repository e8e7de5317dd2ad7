//! Finding the wrong kernel of a back end, from the values that it computed.
//!
//! Each node is computed again from the back end's own operands. So errors do not add up, and a node is never blamed for
//! what came before it.

use std::path::PathBuf;

use indexmap::IndexMap;
use rustc_hash::FxHashMap;

use super::Reference;
use super::cases::{Case, Tolerance};
use crate::error::{Error, Result, ensure, error};
use crate::format::text::{Listing, spell_number};
use crate::ir::{Attr, BeforeStep, BoundNode, Graph, Op, Prim, Readable, Run, Type, Value};
use crate::tensor::{Tensor, Tensors};

/// How to check a back end's values.
#[derive(Clone, Debug, Default)]
pub struct AgainstOptions {
    /// The seed of its run. Without one, its random numbers are taken as they are.
    pub seed: Option<u64>,
    /// A folder to which the first wrong node is written, as a case.
    pub case: Option<PathBuf>,
}

/// A value on the way.
#[derive(Clone)]
struct Known {
    tensor: Tensor,
    /// Whether the back end had just these bits. Otherwise it did not tell, and its own may be rounded differently.
    is_theirs: bool,
}

impl Readable for Known {
    fn to_tensor(&self) -> Result<Tensor> {
        Ok(self.tensor.clone())
    }
}

/// How many values were compared, or the first that is wrong.
pub fn against(
    graph: &Graph,
    names: &IndexMap<String, Value>,
    inputs: &[Tensor],
    values: &Tensors,
    options: &AgainstOptions,
    before_step: BeforeStep,
) -> Result<usize> {
    let theirs = by_value(names, values)?;
    let seed = options.seed.unwrap_or(0);
    let mut reference = Reference { seed, ..Reference::default() };
    let mut compared = 0;
    graph.walk(&Run::new(graph, inputs, seed)?.until(before_step), &[], |node, known: &[Known]| {
        let operands: Vec<_> = known.iter().map(|known| known.tensor.clone()).collect();
        let right = reference.compute(graph, node, &operands)?;
        let tolerance = Tolerance::of(&node.op, &operands, &right);
        let is_local = known.iter().all(|known| known.is_theirs);
        let is_unknowable =
            options.seed.is_none() && node.value.is_some_and(|value| draws_afresh(&graph[graph.producer(value)].op));
        let mut results = Vec::new();
        for (position, right) in (0..).zip(&right) {
            let Some(&(name, found)) = node.value.and_then(|first| theirs.get(&Value(first.0 + position))) else {
                results.push(Known { tensor: right.clone(), is_theirs: is_local && tolerance.is_exact() });
                continue;
            };
            let tolerance = if is_local { tolerance } else { tolerance.loosened(right) };
            if let Some(cause) = fault(found, right, Some(tolerance).filter(|_| !is_unknowable)) {
                return Err(explained(cause, name, graph, node, &operands, options));
            }
            compared += usize::from(!is_unknowable);
            results.push(Known { tensor: found.clone(), is_theirs: true });
        }
        Ok(results)
    })?;
    Ok(compared)
}

fn by_value<'a>(
    names: &IndexMap<String, Value>,
    values: &'a Tensors,
) -> Result<FxHashMap<Value, (&'a str, &'a Tensor)>> {
    ensure!(!values.is_empty(), "there are no values to check");
    let mut theirs: FxHashMap<_, (&str, &Tensor)> = FxHashMap::default();
    for (name, tensor) in values {
        let unknown = || error!("the lowered program has no value named {name:?}").help(SAME_PROGRAM);
        if let Some((other, same)) = theirs.insert(*names.get(name).ok_or_else(unknown)?, (name, tensor)) {
            ensure!(same == tensor, "{name:?} and {other:?} name one value, but they differ");
        }
    }
    Ok(theirs)
}

const SAME_PROGRAM: &str = "names are those of the text form, for the same model and the same options";

fn draws_afresh(op: &Op) -> bool {
    op.attributes().contains(&("seed", Attr::None))
        || op.regions().iter().flat_map(Graph::nodes).any(|node| draws_afresh(&node.op))
}

/// What is wrong with a value. Without a tolerance, only its type can be.
fn fault(found: &Tensor, right: &Tensor, tolerance: Option<Tolerance>) -> Option<Error> {
    if Type::of(found) != Type::of(right) {
        return Some(error!("it is {}, and must be {}", Type::of(found), Type::of(right)).help(SAME_PROGRAM));
    }
    let mut misses = tolerance?.misses(found, right);
    let first = misses.next()?;
    let [given, due] = [found, right].map(|x| spell_number(x.get(first), x.dtype()));
    Some(error!(
        "{} of {} elements differ; element {first} is {given}, and must be {due}",
        1 + misses.count(),
        right.numel()
    ))
}

fn explained(
    cause: Error,
    name: &str,
    graph: &Graph,
    node: &BoundNode,
    operands: &[Tensor],
    options: &AgainstOptions,
) -> Error {
    let value = graph.producer(node.value.expect("a value with a name has a place"));
    let statement = Listing::new(graph).statement(value).map(|statement| format!("\n  {statement}"));
    let error = cause.context(format_args!(
        "{name:?} is the first wrong value{}\n  {}",
        statement.unwrap_or_default(),
        if graph[value].op.is_flow() { graph[value].op.name() } else { node.op.name() }
    ));
    let Some(folder) =
        options.case.as_ref().filter(|_| !matches!(node.op, Op::Prim(Prim::Const(_))) && !graph[value].op.is_flow())
    else {
        return error;
    };
    match Case::of_node(node, operands).and_then(|case| case.save(folder, &Default::default())) {
        Ok(()) => error.help(format_args!("{} holds that node alone, as a case", folder.display())),
        Err(cause) => error.help(format_args!("its case could not be written: {cause}")),
    }
}
