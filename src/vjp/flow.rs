//! The gradients of branches and loops.
//!
//! A region is differentiated as a graph of its own, which computes its forward values again. So a branch that was not
//! taken adds nothing to a gradient, and a loop keeps only the values that it carried into each step.

use std::sync::Arc;

use itertools::Itertools;

use super::activity::operands_reached;
use super::{Flow, Tape, cotangent_type, reverse};
use crate::error::Result;
use crate::ir::{Builder, Dot, Expr, Graph, If, Loop, Op, Prim, Repeat, Type, Values};
use crate::shape::{Axes, Dim};

/// A branch or a loop, and what is wanted of its gradient.
struct Wanted<'a, 'g> {
    builder: &'g Builder,
    operands: &'a [Expr<'g>],
    results: &'a [Expr<'g>],
    /// The cotangent of each result.
    cotangents: Vec<Option<Expr<'g>>>,
    /// The positions of the operands that a cotangent reaches.
    reached: Vec<usize>,
    is_covered: bool,
}

impl<'g> Tape<'g> {
    pub(super) fn through_regions(
        &self,
        op: &Op,
        operands: &[Expr<'g>],
        results: &[Expr<'g>],
    ) -> Result<Vec<Flow<'g>>> {
        let cotangent = |&result: &Expr<'g>| {
            let total = self.cotangents[result.value().index()].filter(|_| self.is_active(result))?;
            Some(total.cast(cotangent_type(result).dtype))
        };
        let cotangents = results.iter().map(cotangent).collect_vec();
        let reached = operands_reached(op).into_iter().zip(&cotangents).filter(|(_, cotangent)| cotangent.is_some());
        // What a loop carries may depend on the leaves from its second step on.
        let carried = if let Op::Loop(repeat) = op { repeat.carried } else { 0 };
        let is_active =
            |&position: &usize| self.is_active(if position < carried { results[position] } else { operands[position] });
        let reached = reached.flat_map(|(positions, _)| positions).filter(is_active).sorted().dedup().collect_vec();
        if reached.is_empty() {
            return Ok(Vec::new());
        }
        let is_covered = results.iter().any(|result| self.covered[result.value().index()]);
        let wanted = Wanted { builder: self.builder, operands, results, cotangents, reached, is_covered };
        let gradients = match op {
            Op::If(choice) => wanted.through_branches(choice)?,
            Op::Loop(repeat) => wanted.through_steps(repeat)?,
            _ => unreachable!("only a branch or a loop has regions"),
        };
        Ok(wanted.reached.iter().map(|&position| operands[position]).zip(gradients).collect())
    }
}

impl<'g> Wanted<'_, 'g> {
    /// The region that also takes a cotangent for each of the outputs `of`, and gives one for each of the inputs `wrt`.
    fn pull_back(&self, region: &Graph, wrt: impl Iterator<Item = usize>, of: &[usize]) -> Result<Graph> {
        let region = region.clone().finished_in(&self.builder.graph());
        let builder = Builder::continuing(&region);
        let wrt = wrt.map(|position| region.input_at(position)).collect_vec();
        let of = of.iter().map(|&position| (region.outputs()[position], format!("cotangent{position}"))).collect_vec();
        let (_, gradients) = reverse(&builder, &region, &wrt, &of, self.is_covered)?;
        builder.finish(gradients.into_iter().enumerate().map(|(position, gradient)| (position.to_string(), gradient)))
    }

    fn through_branches(&self, choice: &If) -> Result<Values<'g>> {
        let of = self.cotangents.iter().positions(Option::is_some).collect_vec();
        let inputs: Values = self.operands[1..].iter().chain(self.cotangents.iter().flatten()).copied().collect();
        self.builder.branch(self.operands[0], |taken| {
            let wrt = self.reached.iter().map(|operand| operand - 1);
            self.builder.inline(&self.pull_back(&choice.branches[usize::from(!taken)], wrt, &of)?, &inputs)
        })
    }

    /// A loop the other way. It carries the cotangents of what was carried and the sums for what was captured, and stacks
    /// those of what was sliced.
    fn through_steps(&self, forward: &Loop) -> Result<Values<'g>> {
        let builder = self.builder;
        let (sliced, captured) = self.operands[forward.carried..].split_at(forward.sliced);
        let history = &self.results[self.results.len() - forward.carried..];
        let taken = history.first().map(|stack| stack.dim(0)).or(forward.steps).expect("a loop carries or has steps");

        let count_before = |end: usize| self.reached.partition_point(|&position| position < end);
        let carried_count = count_before(forward.carried);
        let sliced_count = count_before(forward.carried + forward.sliced) - carried_count;
        let (carried_reached, rest) = self.reached.split_at(carried_count);
        let (sliced_reached, captured_reached) = rest.split_at(sliced_count);
        let stacked = (forward.carried..self.results.len()).filter(|&position| self.cotangents[position].is_some());
        let of = carried_reached.iter().copied().chain(stacked.clone()).collect_vec();
        let one_step = self.pull_back(&forward.body, self.reached.iter().map(|operand| operand + 1), &of)?;

        let last = |&position: &usize| {
            self.cotangents[position].unwrap_or_else(|| builder.full(cotangent_type(self.results[position]), 0.0))
        };
        let no_sum = |&position: &usize| {
            let Type { dtype, shape } = cotangent_type(self.operands[position]);
            builder.full(Type::new(dtype.widened(), shape), 0.0)
        };
        let carried: Values = carried_reached.iter().map(last).chain(captured_reached.iter().map(no_sum)).collect();
        let inputs = history.iter().copied().chain(sliced.iter().map(|whole| whole.narrow(0, 0, taken)));
        let rows: Values = inputs.chain(stacked.filter_map(|position| self.cotangents[position])).collect();
        let repeat = Repeat {
            steps: Some(taken),
            conditional: false,
            reverse: !forward.reverse,
            carried: &carried,
            sliced: &rows,
        };
        let fixed_sizes = carried.iter().map(|value| vec![None; value.rank()]).collect();
        let mut postponed = Vec::new();
        let results = builder.repeat_with(repeat, &fixed_sizes, |step| {
            let (cotangents, sums) = step.carried.split_at(carried_count);
            let (given, of_stacked) = step.slices.split_at(forward.carried + forward.sliced);
            let gradients =
                builder.inline(&one_step, &[&[step.index], given, captured, cotangents, of_stacked].concat())?;
            let (of_carried, rest) = gradients.split_at(carried_count);
            let (of_sliced, of_captured) = rest.split_at(sliced_count);
            postponed = of_captured.iter().map(|&term| Product::of(term)).collect();
            let add = |((&sum, term), product): ((&Expr<'g>, &Expr<'g>), &Option<_>)| {
                if product.is_some() { sum } else { sum + term.widened() }
            };
            let sums = sums.iter().zip(of_captured).zip(&postponed).map(add);
            let factors = postponed.iter().flatten().flat_map(|product| product.factors);
            Ok(of_carried.iter().copied().chain(sums).chain(of_sliced.iter().copied()).chain(factors).collect())
        })?;

        let (of_carried, rest) = results.split_at(carried_count);
        let (sums, rest) = rest.split_at(captured_reached.len());
        let (of_sliced, factors) = rest.split_at(sliced_count);
        let mut factors = factors.iter().copied().tuples();
        let total = |(&sum, product): (&Expr<'g>, Option<Product>)| {
            product.and_then(|product| Some(product.over_steps(factors.next()?))).unwrap_or(sum)
        };
        let of_captured = sums.iter().zip(postponed).map(total);
        let to_whole = |(stack, &position): (&Expr<'g>, &usize)| {
            stack.pad_axis(0, Dim::ZERO, self.operands[position].dim(0) - taken, 0.0)
        };
        let of_sliced = of_sliced.iter().zip(sliced_reached).map(to_whole);
        Ok(of_carried.iter().copied().chain(of_sliced).chain(of_captured).collect())
    }
}

/// One step's gradient for a matrix, as a `dot` of few terms. Adding it to a sum would read and write the whole matrix for
/// little arithmetic, so its factors are stacked, and one `dot` after the loop sums over the steps too.
struct Product<'g> {
    factors: [Expr<'g>; 2],
    pairs: Arc<Dot>,
    /// Of a transpose that follows it.
    permutation: Axes,
}

impl<'g> Product<'g> {
    /// With so many terms, a step's own `dot` hides the cost of the sum.
    const MANY_TERMS: i64 = 256;

    fn of(term: Expr<'g>) -> Option<Self> {
        let (product, permutation) = match term.op() {
            Op::Prim(Prim::Transpose(permutation)) => (term.operands()[0], permutation),
            _ => (term, term.axes()),
        };
        let Op::Prim(Prim::Dot(pairs)) = product.op() else { return None };
        let factors = [0, 1].map(|side| product.operands()[side]);
        let terms = factors[0].shape().pick(&pairs.contract[0]).numel();
        let mut symbols = factors.iter().flat_map(|factor| factor.shape().dims()).flat_map(|size| size.symbols());
        let can_stack = !symbols.any(|symbol| term.builder().is_computed(symbol));
        (can_stack && !Dim::from(Self::MANY_TERMS).surely_at_most(terms)).then_some(Self {
            factors,
            pairs,
            permutation,
        })
    }

    fn over_steps<'h>(self, (left, right): (Expr<'h>, Expr<'h>)) -> Expr<'h> {
        let shifted = |axes: &Axes| axes.iter().map(|axis| axis + 1).collect::<Axes>();
        let batch = self.pairs.batch.each_ref().map(shifted);
        let contract = self.pairs.contract.each_ref().map(|axes| [&[0], &shifted(axes)[..]].concat());
        left.dot(right, [&batch[0], &batch[1]], [&contract[0], &contract[1]]).transpose(&self.permutation)
    }
}
