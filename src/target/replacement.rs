//! A rule, traced on stand-ins into a small graph that is then copied in wherever its situation recurs.
//!
//! So the guards that the builder cannot prove of a rule's own slices and reshapes never reach the fitted graph.

use std::cell::OnceCell;

use smallvec::SmallVec;

use super::rule::{Operation, Rule};
use crate::error::Result;
use crate::ir::{Builder, Expr, Graph, Prim, Type, Value, Values};
use crate::shape::Guard;
use crate::tensor::Scalar;

/// All that decides whether a rule takes an operation, and what it builds.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Situation {
    pub prim: Prim,
    pub operands: SmallVec<[StandIn; 3]>,
    /// The type of its result.
    pub ty: Type,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct StandIn {
    pub ty: Type,
    /// The first operand that is the same value.
    pub first: usize,
    /// The bits of its splat.
    splat: Option<i128>,
}

pub struct Replacement {
    /// The position of the rule that built it.
    pub rule: usize,
    /// Its outputs are the result, and then the operands.
    pub graph: Graph,
    limits: Vec<Guard>,
    /// The copies of the nodes that depend on no operand, such as constants and sizes. Every use shares them.
    shared: OnceCell<Vec<Option<Value>>>,
}

impl StandIn {
    pub fn splat(&self) -> Option<Scalar> {
        let is_float = self.ty.dtype.is_float();
        self.splat.map(|bits| if is_float { Scalar::Float(f64::from_bits(bits as u64)) } else { Scalar::Int(bits) })
    }
}

impl Situation {
    /// That of a primitive on these values of a graph.
    pub fn new(graph: &Graph, prim: &Prim, args: impl Iterator<Item = Value> + Clone, ty: Type) -> Self {
        // Only a concat has more operands, and no rule compares those.
        const COMPARED: usize = 3;
        let bits = |splat| match splat {
            Scalar::Int(value) => value,
            Scalar::Float(value) => value.to_bits().into(),
        };
        let stand_in = |(position, arg): (usize, Value)| StandIn {
            ty: graph[arg].ty,
            first: args.clone().take(COMPARED).position(|other| other == arg).unwrap_or(position),
            splat: graph.splat(arg).map(bits),
        };
        Self { prim: prim.clone(), operands: args.clone().enumerate().map(stand_in).collect(), ty }
    }

    pub fn of(builder: &Builder, prim: &Prim, args: &[Expr], ty: Type) -> Self {
        Self::new(&builder.graph(), prim, args.iter().map(|arg| arg.value()), ty)
    }

    /// The most axes of its operands and its result.
    pub fn rank(&self) -> usize {
        self.operands.iter().map(|operand| operand.ty.shape.rank()).fold(self.ty.shape.rank(), usize::max)
    }

    /// What the first rule that takes it builds.
    pub fn trace(&self, rules: &[Rule], max_rank: usize) -> Result<Option<Replacement>> {
        let builder = Builder::new();
        builder.mark_fitted();
        let mut args = Values::new();
        for stand_in in &self.operands {
            let fresh = || match stand_in.splat() {
                Some(value) => builder.full(stand_in.ty, value),
                None => builder.input(stand_in.first.to_string(), stand_in.ty),
            };
            args.push(args.get(stand_in.first).copied().unwrap_or_else(fresh));
        }
        let Self { ref prim, ty, .. } = *self;
        let operation = Operation { builder: &builder, prim, args: &args, ty, max_rank, limits: <_>::default() };
        let mut candidates = rules.iter().enumerate();
        let Some((rule, result)) = candidates.find_map(|(at, rule)| Some((at, (rule.replace)(&operation)?))) else {
            return Ok(None);
        };
        builder.status()?;
        assert_eq!(result.ty(), ty, "the rule {} keeps the type of {}", rules[rule].name, prim.name());
        let outputs = [result].into_iter().chain(args.iter().copied());
        let graph = builder.finish(outputs.enumerate().map(|(position, value)| (position.to_string(), value)))?;
        Ok(Some(Replacement { rule, graph, limits: operation.limits.into_inner(), shared: OnceCell::new() }))
    }
}

impl Replacement {
    /// Copies it in on these operands, with `apply` building each of its primitives.
    pub fn inline<'g>(
        &self,
        builder: &'g Builder,
        args: &[Expr<'g>],
        mut apply: impl FnMut(&Prim, &[Expr<'g>], Type) -> Result<Expr<'g>>,
    ) -> Result<Expr<'g>> {
        let Self { graph, limits, shared, .. } = self;
        for &limit in limits {
            builder.require(limit, || format!("the target needs {limit}"))?;
        }
        let mut images = shared.get().cloned().unwrap_or_else(|| vec![None; graph.nodes().len()]);
        for (stand_in, arg) in self.stand_ins().zip(args) {
            images[stand_in.index()] = Some(arg.value());
        }
        let image = |images: &[Option<Value>], value: Value| {
            Expr::new(builder, images[value.index()].expect("a rule builds primitives on its operands alone"))
        };
        for (value, node) in graph.iter() {
            let Some(prim) = node.prim().filter(|_| images[value.index()].is_none()) else { continue };
            let operands: Values = node.args.iter().map(|&arg| image(&images, arg)).collect();
            images[value.index()] = Some(apply(prim, &operands, node.ty)?.value());
        }
        let result = image(&images, graph.outputs()[0]);
        // What a region has built ends with it.
        if !builder.is_in_region() {
            shared.get_or_init(|| self.without_operands(images));
        }
        Ok(result)
    }

    fn stand_ins(&self) -> impl Iterator<Item = Value> {
        self.graph.outputs().values().skip(1).copied()
    }

    /// Forgets the images of the operands, and of all that is computed from them.
    fn without_operands(&self, mut images: Vec<Option<Value>>) -> Vec<Option<Value>> {
        self.stand_ins().for_each(|stand_in| images[stand_in.index()] = None);
        for (value, node) in self.graph.iter() {
            if node.args.iter().any(|arg| images[arg.index()].is_none()) {
                images[value.index()] = None;
            }
        }
        images
    }
}
