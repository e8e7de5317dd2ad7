//! For a runtime that cannot fail a run. Where one of ours would, every element of every output is [`poison`].
//!
//! Whether it would is a 0-D bool. A branch gives that as a further result, and a loop carries it.

use std::borrow::Cow;

use indexmap::IndexSet;

use super::guards::{Inequality, inequalities};
use super::indices::addressed;
use super::ranges::AllRanges;
use crate::error::Result;
use crate::ir::{Builder, Expr, Graph, Loop, Node, Op, Repeat, Site, Value, Values, select};
use crate::shape::Symbol;
use crate::tensor::{DType, Scalar};

/// The graph with its outputs poisoned where an index is out of range or a guard does not hold.
pub fn poison_refused_runs(graph: &Graph) -> Result<Cow<'_, Graph>> {
    let builder = Builder::continuing(graph);
    let watch = Watch { builder: &builder, ranges: AllRanges::new(graph) };
    if !watch.may_fail(graph) {
        return Ok(Cow::Borrowed(graph));
    }
    let mut faults = Faults::new();
    let images = builder.replay(graph, &mut |site, args| watch.node(site, args, &mut faults))?;
    let refused = watch.any(faults)?;
    let outputs = graph.outputs().iter().map(|(name, output)| {
        let y = images[output.index()];
        (name, select(refused, poison(y.dtype()), y))
    });
    builder.finish(outputs).map(Cow::Owned)
}

type Faults = IndexSet<Value>;

struct Watch<'a, 'g> {
    builder: &'g Builder,
    ranges: AllRanges<'a>,
}

impl<'g> Watch<'_, 'g> {
    fn may_fail(&self, graph: &Graph) -> bool {
        graph.with_regions().any(|graph| {
            let may_fail = |node: &Node| {
                matches!(node.op, Op::Size(Symbol::Size(_))) || self.ranges.of(graph).unproved(graph, node).is_some()
            };
            graph.guards().next().is_some() || graph.nodes().iter().any(may_fail)
        })
    }

    /// Notes the faults of one node.
    fn node(&self, site: Site, args: &[Expr<'g>], faults: &mut Faults) -> Result<Option<Values<'g>>> {
        let Site { graph, node, .. } = site;
        let mut results = match &node.op {
            Op::Prim(_) if self.ranges.of(graph).unproved(graph, node).is_some() => {
                // As an unsigned number, a negative index lies beyond every axis.
                let outside = args[1].cast(DType::U64).ge(addressed(node, args[0]));
                faults.insert(outside.max(&outside.axes()).value());
                return Ok(None);
            }
            Op::Size(Symbol::Size(_)) => {
                faults.insert(args[0].lt(0).value());
                return Ok(None);
            }
            op if !op.regions().iter().any(|region| self.may_fail(region)) => return Ok(None),
            Op::Loop(repeat) => self.repeat(site, repeat, args)?,
            // A branch whose sizes cannot fit gives zeros, so it is asked whether it has passed.
            op => with_last_negated(self.builder.branch(args[0], |taken| {
                self.region(site, &op.regions()[usize::from(!taken)], &args[1..]).map(with_last_negated)
            })?),
        };
        faults.extend(results.pop().map(Expr::value));
        Ok(Some(results))
    }

    /// A region's outputs, and then whether it has failed.
    fn region(&self, site: Site, region: &Graph, inputs: &[Expr<'g>]) -> Result<Values<'g>> {
        let mut faults = Faults::new();
        let mut outputs =
            site.inline(self.builder, region, inputs, &mut |site, args| self.node(site, args, &mut faults))?;
        outputs.push(self.any(faults)?);
        Ok(outputs)
    }

    /// A loop's results, and then whether a step has failed. One with a condition stops there, since it might never end.
    fn repeat(&self, site: Site, old: &Loop, args: &[Expr<'g>]) -> Result<Values<'g>> {
        let Loop { conditional, reverse, carried: count, .. } = *old;
        let (sliced, captured) = args[count..].split_at(old.sliced);
        let carried = [&args[..count], &[self.builder.scalar(DType::Bool, false)]].concat();
        let repeat =
            Repeat { steps: old.steps.map(|steps| site.size(steps)), conditional, reverse, carried: &carried, sliced };
        let mut results = self.builder.repeat(repeat, |step| {
            let inputs = [&[step.index], &step.carried[..count], step.slices, captured].concat();
            let mut outputs = self.region(site, &old.body, &inputs)?;
            let failed = step.carried[count] | outputs.pop().expect("a region says whether it has failed");
            if conditional {
                outputs[0] = outputs[0] & !failed;
            }
            outputs.insert(count, failed);
            Ok(outputs)
        })?;
        results[count..].rotate_left(1);
        Ok(results)
    }

    /// Whether one of these is true, or a guard of what is being built does not hold.
    fn any(&self, mut faults: Faults) -> Result<Expr<'g>> {
        let builder = self.builder;
        let conditions = inequalities(&builder.graph(), builder.graph().guards())?;
        for Inequality { low, high, origin, .. } in conditions {
            builder.set_origin(origin);
            faults.insert(builder.size(high).lt(low).value());
        }
        builder.set_origin(Default::default());
        let any = faults.into_iter().map(|fault| Expr::new(builder, fault)).reduce(|a, b| a | b);
        Ok(any.unwrap_or_else(|| builder.scalar(DType::Bool, false)))
    }
}

fn with_last_negated(mut values: Values) -> Values {
    values.last_mut().into_iter().for_each(|last| *last = !*last);
    values
}

/// The value of a dtype that looks least like a result.
fn poison(dtype: DType) -> Scalar {
    match dtype {
        DType::F16 | DType::BF16 | DType::F32 | DType::F64 => f64::NAN.into(),
        DType::U8 | DType::U16 | DType::U32 | DType::U64 => dtype.highest(),
        DType::Bool | DType::I8 | DType::I16 | DType::I32 | DType::I64 => dtype.lowest(),
    }
}
