//! What is derived from a composite's own rule, on its samples, to tell where it may be.

use std::rc::Rc;
use std::sync::Arc;

use itertools::Itertools;

use super::algebra::Kind;
use super::formula::{Formula, Formulas};
use super::labels::{Label, Labels};
use super::marks::{Distances, Mark, Marks};
use super::piece::{Spellings, computes};
use crate::error::Result;
use crate::format::text::sample;
use crate::ir::{Attr, Builder, Composite, Expr, Graph, Op, Type, Unary};

/// Every choice of a sample's optional operands is a pattern, if it has no more than so many.
const MAX_OPTIONAL: usize = 2;

/// One way to call a composite: with some of its optional operands, and one choice of its flags.
pub struct Pattern {
    pub op: Arc<dyn Composite>,
    /// Those that are present, in order.
    pub operands: Vec<Operand>,
    /// The roles of the result's axes, in order.
    pub result: Vec<Role>,
    /// The outline of its formula, and the same with the operands not told apart.
    pub outline: u64,
    pub blind_outline: u64,
    /// The telling ops of its rule, and those of them that no spelling can do without.
    pub marks: Marks,
    pub needed: Marks,
    /// From its result.
    pub distances: Distances,
    /// Of its rule, without layout ops.
    pub operations: usize,
}

pub struct Operand {
    pub position: usize,
    pub is_required: bool,
    pub rank: usize,
    /// Of its axes, in order.
    pub roles: Vec<Role>,
}

/// What an index does in a formula. In attention these are the batch, the query, the key and the two kinds of feature.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Role {
    /// A bit for each required operand that has it.
    operands: u32,
    is_of_result: bool,
    is_reduced: bool,
}

impl Role {
    /// `required` has the input of the formula for each required operand.
    pub fn of(label: Label, formula: &Formula, labels: &Labels, required: impl Iterator<Item = usize>) -> Self {
        let has =
            |input: usize| formula.readings[input].iter().any(|reading| reading.view.iter().flatten().contains(&label));
        Self {
            operands: required.fold(0, |bits, input| bits << 1 | u32::from(has(input))),
            is_of_result: labels.is_of_result(label),
            is_reduced: formula.reduced.contains(&label),
        }
    }
}

/// The distinct patterns of a composite. It has none if its rule is more than arithmetic, reductions and layout ops.
pub fn patterns(op: &Arc<dyn Composite>) -> Vec<Pattern> {
    let mut patterns: Vec<Pattern> = Vec::new();
    for graph in op.samples().iter().filter_map(|text| Some(sample(&**op, text).ok()?.graph)) {
        let Some(node) = graph.nodes().iter().find(|node| matches!(node.op, Op::Call(_))) else { continue };
        let Op::Call(call) = &node.op else { continue };
        let types = call.spread(node.args.iter().map(|&arg| graph[arg].ty));
        let optional = (0..types.len())
            .filter(|&position| types[position].is_some() && !is_required(&**op, position))
            .collect_vec();
        if optional.len() > MAX_OPTIONAL || types.iter().flatten().any(|ty| !ty.dtype.is_float()) {
            continue;
        }
        let is_default = call.op.attributes() == op.attributes();
        for (left_out, variant) in
            optional.into_iter().powerset().cartesian_product([Some(op), (!is_default).then_some(&call.op)])
        {
            let present = types.iter().enumerate().map(|(position, ty)| ty.filter(|_| !left_out.contains(&position)));
            let pattern = variant.and_then(|variant| Pattern::new(variant, &present.collect_vec()));
            patterns.extend(pattern.filter(|new| !patterns.iter().any(|old| old.covers(new))));
        }
    }
    patterns
}

fn is_required(op: &dyn Composite, position: usize) -> bool {
    op.operands().get(position).is_some_and(|name| !name.contains('?'))
}

/// A graph with inputs of these types, and the output that a function builds from them. Composites stay whole if `keeps`.
pub fn small_graph(
    inputs: &[Type],
    keeps: bool,
    build: impl for<'g> FnOnce(&'g Builder, &[Expr<'g>]) -> Result<Expr<'g>>,
) -> Option<Graph> {
    let builder = Builder::new();
    builder.set_keep(Rc::new(move |_| keeps));
    let inputs = inputs.iter().enumerate().map(|(position, &ty)| builder.input(position.to_string(), ty)).collect_vec();
    builder.finish([("y", build(&builder, &inputs).ok()?)]).ok()
}

impl Pattern {
    fn new(op: &Arc<dyn Composite>, types: &[Option<Type>]) -> Option<Self> {
        let graph = small_graph(&types.iter().flatten().copied().collect_vec(), false, |builder, inputs| {
            let mut inputs = inputs.iter().copied();
            let operands = types.iter().map(|ty| ty.and_then(|_| inputs.next())).collect_vec();
            Ok(builder.call_shared(op.clone(), &operands)?[0])
        })?;
        let Formulas { each: [formula], algebra, labels } = Formulas::of([&graph])?;
        // A pool of one tap, or `stop_gradient`, would be found in any arithmetic that cancels.
        if algebra.is_operand(&formula.polynomial) {
            return None;
        }
        let positions = types.iter().positions(Option::is_some).collect_vec();
        let roles = |of: &[Label]| {
            let required = || positions.iter().positions(|&position| is_required(&**op, position));
            of.iter().map(|&label| Role::of(label, &formula, &labels, required())).unique().collect_vec()
        };
        let operand = |(input, &position): (usize, &usize)| {
            let roles = roles(&formula.readings[input].as_ref()?.labels);
            Some(Operand {
                position,
                is_required: is_required(&**op, position),
                rank: types[position]?.shape.rank(),
                roles,
            })
        };
        let mut in_normal_form = Marks::default();
        let mut note = |kind, exponent: f64| {
            in_normal_form.add(match kind {
                Kind::Function(op) => Mark::of_function(op),
                Kind::Reduce(op) => Some(Mark::of_reduction(op)),
                Kind::Step => Some(Mark::Choice),
                Kind::Base if exponent.fract() != 0.0 => Mark::of_function(Unary::Sqrt),
                Kind::Operand(_) | Kind::Size(_) | Kind::Base => None,
            })
        };
        algebra.visit(&formula.polynomial, &mut note, &mut |_| {});
        let mut marks = Marks::default();
        let mut facts = Vec::new();
        for node in graph.nodes() {
            let own = Spellings { graph: &graph, others: &Default::default(), facts: &facts }.next_facts();
            marks.add(Mark::of(node, |arg| graph.splat(arg)).filter(|_| !own.is_number));
            facts.push(own);
        }
        Some(Self {
            op: op.clone(),
            operands: positions.iter().enumerate().map(operand).collect::<Option<_>>()?,
            result: roles(&labels.of_result().concat()),
            outline: algebra.outline(&formula.polynomial, &|input| input, &|_| ()),
            blind_outline: algebra.outline(&formula.polynomial, &|_| (), &|_| ()),
            marks,
            needed: marks.needed(in_normal_form),
            distances: facts[graph.outputs()[0].index()].distances,
            operations: graph.operations().filter(|node| computes(node)).count(),
        })
    }

    /// Whether searching its numbers would find all that another does.
    fn covers(&self, other: &Self) -> bool {
        let flags = |pattern: &Self| {
            pattern.op.attributes().into_iter().map(|(_, attr)| Some(attr).filter(|attr| !is_searched(attr)))
        };
        let same_operand = |(a, b): (&Operand, &Operand)| a.position == b.position && a.roles == b.roles;
        self.outline == other.outline
            && flags(self).eq(flags(other))
            && self.operands.iter().zip(&other.operands).all(same_operand)
    }
}

/// Whether an attribute is a number to search for. One that is 0 stands for a feature that is off.
pub fn is_searched(attr: &Attr) -> bool {
    matches!(attr, Attr::Number(number) if number.to_f64() != 0.0)
}
