//! Which outputs are differentiated, with respect to what, and how the new values are named.

use indexmap::IndexMap;
use itertools::Itertools;
use rustc_hash::FxHashSet;

use crate::error::{Result, ensure, error};
use crate::ir::{Graph, Op, Role, Value};

/// What to differentiate.
#[derive(Clone, Debug, Default)]
pub struct GradOptions {
    /// The inputs and weights whose gradients are wanted. Empty means every float input and weight.
    pub wrt: Vec<String>,
    /// The outputs to differentiate. Empty means every float output.
    pub of: Vec<String>,
}

pub struct Selection {
    pub wrt: Vec<Target>,
    pub of: Vec<Target>,
}

pub struct Target {
    pub name: String,
    pub value: Value,
    /// The name of its gradient or cotangent.
    pub gradient: String,
}

impl Selection {
    pub fn new(graph: &Graph, options: &GradOptions) -> Result<Self> {
        let inputs = graph.inputs().iter().map(|(name, &input)| (name.as_str(), input));
        let leaves: IndexMap<_, _> =
            inputs.chain(graph.weights().map(|(at, weight)| (weight.name.as_str(), at))).collect();
        let outputs: IndexMap<_, _> = graph.outputs().iter().map(|(name, &output)| (name.as_str(), output)).collect();
        let role = |value: Value| if let Op::Weight(weight) = &graph[value].op { weight.role } else { Role::Trainable };

        let of = choose(graph, &outputs, &options.of, "output", |_| true)?;
        let wrt = choose(graph, &leaves, &options.wrt, "input or weight", |leaf| role(leaf) == Role::Trainable)?;
        for &(name, leaf) in &wrt {
            ensure!(role(leaf) != Role::Attribute, "{name:?} is read as a size or an attribute, so it has no gradient");
        }
        let mut taken: FxHashSet<String> = leaves.keys().chain(outputs.keys()).map(|&name| name.into()).collect();
        let mut target = |(name, value): (&str, Value)| {
            let numbered = (2..).map(|count| format!("grad_{name}_{count}"));
            let mut candidates = std::iter::once(format!("grad_{name}")).chain(numbered);
            let gradient = candidates.find(|candidate| taken.insert(candidate.clone())).expect("the names never end");
            Target { name: name.into(), value, gradient }
        };
        let of = of.into_iter().map(&mut target).collect();
        Ok(Self { wrt: wrt.into_iter().map(target).collect(), of })
    }
}

/// The named values, or with no names the floats among the `usual` ones.
fn choose<'a>(
    graph: &Graph,
    known: &IndexMap<&'a str, Value>,
    names: &'a [String],
    what: &str,
    usual: impl Fn(Value) -> bool,
) -> Result<Vec<(&'a str, Value)>> {
    let is_float = |value: Value| graph[value].ty.dtype.is_float();
    if names.is_empty() {
        let all = known.iter().map(|(&name, &value)| (name, value));
        let chosen: Vec<_> = all.filter(|&(_, value)| is_float(value) && usual(value)).collect();
        ensure!(!chosen.is_empty(), "there is no float {what}, so there is no gradient");
        return Ok(chosen);
    }
    let find = |name: &'a String| {
        let missing = || error!("there is no float {what} named {name:?}").suggest(name, known.keys().copied());
        let value = *known.get(name.as_str()).ok_or_else(missing)?;
        ensure!(is_float(value), "{name:?} is {}, and only floats have gradients", graph[value].ty);
        Ok((name.as_str(), value))
    };
    names.iter().unique().map(find).collect()
}
