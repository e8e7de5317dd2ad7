//! `If` and `Loop`. A subgraph reads what it captures from around it, and its guards are checked at its first output.

use itertools::Itertools;

use super::net::{Handle, Producer, Subgraph};
use super::primitives::{HeldValue, Speller};
use super::translate::Walk;
use crate::error::Result;
use crate::ir::{Graph, If, Loop, Type};
use crate::shape::{Dim, Guard, Shape};
use crate::tensor::DType;

impl Walk<'_> {
    pub fn branch(&self, choice: &If, args: &[HeldValue], types: &[Type]) -> Result<Vec<Handle>> {
        let Speller { net, sizes } = self.speller;
        let condition = args[0].held;
        let captured = args[1..].iter().map(|arg| arg.held).collect_vec();
        let write = |(branch, (attribute, taken)): (&Graph, (&'static str, bool))| {
            net.subgraph(attribute, &[], |_| {
                let mut outputs = self.region(branch, &captured)?;
                if branch.entry_guards().any(|(guard, _)| guard == Guard::NEVER) {
                    outputs[0] =
                        self.failing(outputs[0], if taken { condition } else { net.alike("Not", &[condition]) });
                }
                Ok(outputs)
            })
        };
        let subgraphs =
            choice.branches.iter().zip([("then_branch", true), ("else_branch", false)]).map(write).try_collect()?;
        let results = self.results("If", vec![Some(condition)], subgraphs, types);
        results.iter().for_each(|&result| sizes.read_symbols(result, &choice.sizes));
        Ok(results)
    }

    /// `x`, unless `fails` is true. A check that is false whatever the data would keep a runtime from loading the model.
    fn failing(&self, x: Handle, fails: Handle) -> Handle {
        let Speller { net, sizes } = self.speller;
        let alone = sizes.reshape(x, x.ty.shape.splice(0..0, &[Dim::ONE]));
        net.op("Gather", &[alone, net.cast(fails, DType::I64)], &[], x.ty)
    }

    /// A condition is given to the `Loop` as its own, and also carried, since it is a result.
    pub fn repeat(&self, repeat: &Loop, args: &[HeldValue], types: &[Type]) -> Result<Vec<Handle>> {
        let Speller { net, sizes } = self.speller;
        let Loop { carried, sliced, ref body, .. } = *repeat;
        let whole = args[..carried + sliced].iter().map(|&arg| self.speller.whole(arg)).collect_vec();
        let steps = repeat.steps.map(|steps| sizes.scalar(steps));
        let last = repeat.steps.filter(|_| repeat.reverse).map(|steps| sizes.scalar(steps - 1));
        let input_type = |position: usize| body[body.input_at(position)].ty;
        let parameters =
            [input_type(0), Type::new(DType::Bool, Shape::scalar())].into_iter().chain((1..=carried).map(input_type));

        let subgraph = net.subgraph("body", &parameters.collect_vec(), |given| {
            let index = last.map_or(given[0], |last| net.alike("Sub", &[last, given[0]]));
            let slices =
                (carried..carried + sliced).map(|at| net.op("Gather", &[whole[at], index], &[], input_type(1 + at)));
            let captured = args[carried + sliced..].iter().map(|arg| arg.held);
            let inputs = [index].into_iter().chain(given[2..].iter().copied()).chain(slices).chain(captured);
            let mut outputs = self.region(body, &inputs.collect_vec())?;
            outputs.insert(0, if repeat.conditional { outputs[0] } else { given[1] });
            Ok(outputs)
        })?;
        let inputs =
            [steps, repeat.conditional.then(|| whole[0])].into_iter().chain(whole[..carried].iter().copied().map(Some));
        let mut results = self.results("Loop", inputs.collect(), vec![subgraph], types);
        results.iter().for_each(|&result| sizes.read_symbols(result, &repeat.sizes));
        for stack in &mut results[carried..] {
            // With no step, a runtime cannot know the dynamic sizes of a row.
            let shape = stack.ty.shape;
            if !Dim::ONE.surely_at_most(shape[0]) && !shape.without(&[0]).is_static() {
                let unknown = (0..shape.rank()).map(|axis| Dim::named(format!("stack_{}_{axis}", stack.id)));
                net.restate(*stack, unknown.collect());
                *stack = net.reshape_by(*stack, sizes.assembled(shape), stack.ty);
            }
            if repeat.reverse {
                *stack = self.speller.reversed(*stack, &[0]);
            }
        }
        Ok(results)
    }

    fn region(&self, region: &Graph, inputs: &[Handle]) -> Result<Vec<Handle>> {
        let sizes = self.speller.sizes;
        sizes.scoped(|| {
            inputs.iter().for_each(|&input| sizes.read_symbols(input, region.varying()));
            let mut outputs = self.nodes(region, inputs)?;
            outputs[0] = self.checks.attach_at_end(outputs[0], region, true)?;
            Ok(outputs)
        })
    }

    fn results(
        &self,
        op: &'static str,
        inputs: Vec<Option<Handle>>,
        subgraphs: Vec<Subgraph>,
        types: &[Type],
    ) -> Vec<Handle> {
        let net = self.speller.net;
        let inputs = inputs.into_iter().map(|input| Some(input?.id)).collect();
        let node = net.add(Producer::Flow { op, inputs, subgraphs }, types[0]).id;
        types.iter().enumerate().map(|(index, &ty)| net.add(Producer::Result { node, index }, ty)).collect()
    }
}
