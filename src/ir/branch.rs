//! Building an `if`.

use std::sync::Arc;

use itertools::Itertools;

use super::computed::NewSizes;
use super::region::{Hoist, Region};
use super::{Builder, Expr, If, Op, Type, Values};
use crate::error::{Result, ensure};
use crate::shape::{Dim, Guard, Shape};
use crate::tensor::DType;

impl Builder {
    /// Computes `branch(true)` where a bool of one element is true, and `branch(false)` where it is not.
    ///
    /// The two give values of the same dtypes and ranks, and a size on which they differ becomes a new symbol. A branch may
    /// read any earlier value, and what it makes must not be used after it. Sizes that do not fit in it fail only a run
    /// that takes it.
    pub fn branch<'g>(
        &'g self,
        condition: Expr<'g>,
        mut branch: impl FnMut(bool) -> Result<Values<'g>>,
    ) -> Result<Values<'g>> {
        ensure!(condition.dtype() == DType::Bool, "a condition must be bool, but it is {}", condition.ty());
        let condition = condition.reshape(Shape::scalar());
        self.status()?;
        if let Some(known) = condition.splat().filter(|_| !self.keeps_history()) {
            return branch(known.to_f64() != 0.0);
        }
        let first = self.build_branch(|| branch(true));
        if let Err(error) = &first
            && !error.is_of_sizes()
        {
            return Err(error.clone());
        }
        let regions = match (first, self.build_branch(|| branch(false))) {
            (Ok(first), Ok(second)) => [first, second],
            (Err(_), Ok(second)) => [self.failing_branch(&second)?, second],
            (Ok(first), Err(error)) if error.is_of_sizes() => {
                let second = self.failing_branch(&first)?;
                [first, second]
            }
            (_, Err(error)) => return Err(error),
        };
        self.join_branches(condition, regions)
    }

    fn build_branch<'g>(&'g self, build: impl FnOnce() -> Result<Values<'g>>) -> Result<Region> {
        let draft = self.open_region(&[], |_| build())?;
        Ok(self.close_region(&draft, &[], Hoist::Nothing))
    }

    /// A branch that fails when it is taken, with the types of the other.
    fn failing_branch(&self, other: &Region) -> Result<Region> {
        let zeros = |ty: Type| {
            let shape =
                ty.shape.map(|dim| if other.decides(dim) || !Dim::ZERO.surely_at_most(dim) { Dim::ZERO } else { dim });
            self.full(Type { shape, ..ty }, 0)
        };
        self.build_branch(|| {
            self.assume([Guard::NEVER]);
            Ok(self.output_types(other).into_iter().map(zeros).collect())
        })
    }

    fn output_types(&self, region: &Region) -> Vec<Type> {
        region.excerpt.outputs.iter().map(|&output| self.graph()[output].ty).collect()
    }

    fn join_branches<'g>(&'g self, condition: Expr<'g>, mut regions: [Region; 2]) -> Result<Values<'g>> {
        let [first, second] = regions.each_ref().map(|region| self.output_types(region));
        let agree = |(a, b): (&Type, &Type)| a.dtype == b.dtype && a.shape.rank() == b.shape.rank();
        ensure!(
            first.len() == second.len() && first.iter().zip(&second).all(agree),
            "its branches must agree in dtypes and ranks, but one gives {} and the other {}",
            first.iter().format(", "),
            second.iter().format(", ")
        );
        // What both give alike needs no choice.
        let pairs = regions[0].excerpt.outputs.iter().zip(&regions[1].excerpt.outputs);
        let common = pairs.map(|(&a, &b)| (a == b).then(|| Expr::new(self, a))).collect_vec();
        let chosen = common.iter().positions(Option::is_none).collect_vec();

        let mut new_sizes = NewSizes::new(self);
        let mut size = |(&a, &b): (&Dim, &Dim)| {
            let is_settled = a == b && !regions[0].decides(a);
            if is_settled { a } else { new_sizes.named("size", (a, b)) }
        };
        let mut join =
            |a: Type, b: Type| Type::new(a.dtype, a.shape.iter().zip(b.shape.dims()).map(&mut size).collect_vec());
        let types = chosen.iter().map(|&at| join(first[at], second[at])).collect_vec();

        let mut captured = Default::default();
        for region in &mut regions {
            region.excerpt.outputs = chosen.iter().map(|&at| region.excerpt.outputs[at]).collect();
            region.excerpt.inputs = captured;
            self.capture(region);
            captured = region.excerpt.inputs.clone();
        }
        let operands: Values =
            [condition].into_iter().chain(captured.iter().map(|&value| Expr::new(self, value))).collect();
        regions[0].excerpt.inputs = captured;
        let branches = regions.map(|region| region.excerpt.to_graph(&self.graph()));
        let choice = Op::If(Arc::new(If { branches, sizes: new_sizes.symbols() }));
        let mut results = self.push_results(choice, &operands, &types).into_iter();
        Ok(common.into_iter().filter_map(|common| common.or_else(|| results.next())).collect())
    }
}
