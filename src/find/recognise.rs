//! Whether one piece is a composite: guess a call, lower it by its own rule, and compare the two formulas.
//!
//! The guesses only decide what is found. What makes a find right is the comparison.

use std::sync::Arc;

use itertools::Itertools;

use super::algebra::Kind;
use super::formula::{Formulas, passes_nan};
use super::labels::{Label, View};
use super::pattern::{Operand, Pattern, Role, is_searched, small_graph};
use crate::ir::{Attr, Composite, Expr, Graph, Node, Op, Type, Unary};
use crate::shape::{Axes, Shape};
use crate::tensor::Scalar;

/// The most values that are tried for all the floats of a call together, and the same for its integers.
const MAX_GUESSES: usize = 64;

/// Says whether the target has a call on operands of these types.
pub type Accepts<'a> = &'a dyn Fn(&dyn Composite, &[Option<Type>]) -> bool;

/// How the leaves are laid out as operands.
#[derive(Clone, Copy, PartialEq)]
enum Arrangement {
    /// As the arithmetic saw them.
    Seen,
    /// With their axes in the pattern's order.
    Sorted,
    /// And with axes of size 1 in front, up to the pattern's rank.
    Padded,
}

/// A reshape, a transpose and a reshape.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Layout {
    split: Shape,
    permutation: Axes,
    merged: Shape,
}

/// A pattern, with a leaf and its layout for each operand, and the layout that turns the result into the piece's.
#[derive(Clone)]
struct Guess<'a> {
    pattern: &'a Pattern,
    leaves: Vec<usize>,
    layouts: Vec<Layout>,
    result: Layout,
}

enum Verdict {
    Equal(Box<Graph>),
    /// It has the piece's formula but for numbers.
    Alike,
    Different,
}

struct Candidate<'a> {
    piece: &'a Graph,
    formulas: Formulas<1>,
    accepts: Accepts<'a>,
}

/// A graph from the piece's inputs to its value, with one call and layout ops around it.
pub fn recognise(piece: &Graph, patterns: &[Pattern], accepts: Accepts) -> Option<Graph> {
    // A kernel takes operands of one dtype. Where the piece casts some, a smaller piece starts after that.
    piece.signature().iter().map(|(_, ty)| ty.dtype).all_equal().then_some(())?;
    let candidate = Candidate { piece, formulas: Formulas::of([piece])?, accepts };
    let Formulas { each: [formula], algebra, .. } = &candidate.formulas;
    let leaves = piece.inputs().len();
    let blind_outline = algebra.outline(&formula.polynomial, &|_| (), &|_| ());
    let alike =
        patterns.iter().filter(|pattern| pattern.blind_outline == blind_outline && pattern.operands.len() == leaves);
    let assigned = alike.cartesian_product((0..leaves).permutations(leaves)).filter(|(pattern, order)| {
        let operand = |leaf: usize| order.iter().position(|&other| other == leaf).unwrap_or_default();
        algebra.outline(&formula.polynomial, &operand, &|_| ()) == pattern.outline
    });
    let assigned = assigned.collect_vec();
    let mut tried = Vec::new();
    for arrangement in [Arrangement::Seen, Arrangement::Sorted, Arrangement::Padded] {
        let ways = assigned.iter().cartesian_product([false, true]);
        let start = tried.len();
        for guess in ways.filter_map(|((pattern, order), flat)| candidate.guess(pattern, order, arrangement, flat)) {
            let is_same = |old: &Guess| {
                std::ptr::eq(old.pattern, guess.pattern) && old.leaves == guess.leaves && old.layouts == guess.layouts
            };
            if !tried.iter().any(is_same) {
                tried.push(guess);
            }
        }
        // The integers of every pattern as they stand come before any other values.
        let mut guesses = [0..1, 1..MAX_GUESSES].into_iter().cartesian_product(&tried[start..]);
        let found = guesses.find_map(|(range, guess)| {
            let with_integers = variants(&guess.pattern.op, &candidate.integers());
            with_integers.take(range.end).skip(range.start).find_map(|op| candidate.with_floats(guess, &op))
        });
        if found.is_some() {
            return found;
        }
    }
    None
}

/// A composite with each choice of these numbers for its attributes of their kind. The first is itself.
fn variants(op: &Arc<dyn Composite>, numbers: &[Scalar]) -> impl Iterator<Item = Arc<dyn Composite>> + use<> {
    let choices = |(name, attr): (&'static str, Attr)| {
        let Attr::Number(own) = attr else { return None };
        let others = numbers
            .iter()
            .filter(|&&other| std::mem::discriminant(&other) == std::mem::discriminant(&own) && other != own);
        Some([&own].into_iter().chain(others).map(|&number| (name, Attr::Number(number))).collect_vec())
    };
    let searched = op.attributes().into_iter().filter(|(_, attr)| is_searched(attr)).filter_map(choices).collect_vec();
    let op = op.clone();
    searched
        .into_iter()
        .multi_cartesian_product()
        .take(MAX_GUESSES)
        .filter_map(move |chosen| op.configured(&chosen).ok())
}

impl Layout {
    fn apply<'g>(&self, x: Expr<'g>) -> Expr<'g> {
        x.reshape(self.split).transpose(&self.permutation).reshape(self.merged)
    }
}

impl Candidate<'_> {
    /// Axes counted from the end, and sizes that may be a number of groups.
    fn integers(&self) -> Vec<Scalar> {
        let rank = self.piece[self.piece.outputs()[0]].ty.shape.rank() as i64;
        let sizes = self.formulas.labels.sizes().filter_map(|size| size.known());
        (1..=rank).map(|axis| -axis).chain(sizes).chain([1]).unique().map(Scalar::from).collect()
    }

    /// The constants as they are written, and then those of the normal form.
    fn floats(&self) -> Vec<Scalar> {
        let Formulas { each: [formula], algebra, .. } = &self.formulas;
        let written = self.piece.iter().filter_map(|(value, _)| Some(self.piece.splat(value)?.to_f64()));
        let mut exponents = Vec::new();
        let mut coefficients = Vec::new();
        let mut note_exponent =
            |kind, exponent| exponents.extend((kind == Kind::Function(Unary::Exp)).then_some(exponent));
        algebra.visit(&formula.polynomial, &mut note_exponent, &mut |number| coefficients.push(number));
        let reciprocals = exponents.iter().map(|exponent| exponent.recip()).collect_vec();
        let all = written.chain(exponents).chain(coefficients).chain(reciprocals).chain([0.0]);
        all.filter(|number| number.is_finite()).unique_by(|number| number.to_bits()).map(Scalar::from).collect()
    }

    fn guess<'p>(
        &self,
        pattern: &'p Pattern,
        leaves: &[usize],
        arrangement: Arrangement,
        flat_weights: bool,
    ) -> Option<Guess<'p>> {
        let Formulas { each: [formula], labels, .. } = &self.formulas;
        let required =
            || pattern.operands.iter().zip(leaves).filter(|(operand, _)| operand.is_required).map(|(_, &leaf)| leaf);
        let role = |&label: &Label| Role::of(label, formula, labels, required());
        let arranged = |mut view: View, order: &[Role]| {
            if arrangement != Arrangement::Seen {
                // An axis of size 1 stays behind its neighbour.
                let places = view.iter().scan(0, |last, axis| {
                    *last = axis
                        .first()
                        .and_then(|label| order.iter().position(|&other| other == role(label)))
                        .unwrap_or(*last);
                    Some(*last)
                });
                view = places
                    .collect_vec()
                    .into_iter()
                    .zip(view)
                    .sorted_by_key(|(place, _)| *place)
                    .map(|(_, axis)| axis)
                    .collect();
            }
            view
        };
        let of_result = labels.of_result();
        let layout = |(operand, &leaf): (&Operand, &usize)| {
            let reading = formula.readings[leaf].as_ref()?;
            let own = &reading.labels;
            let is_like_result = own.iter().sorted().eq(of_result.iter().flatten());
            let mut view = arranged(if is_like_result { &of_result } else { &reading.view }.clone(), &operand.roles);
            view.iter_mut().for_each(|axis| axis.retain(|label| own.contains(label)));
            // A scale for each row is no norm's own.
            (operand.is_required || own.iter().all(|label| operand.roles.contains(&role(label)))).then_some(())?;
            if !operand.is_required || operand.rank < pattern.operands[0].rank {
                view = if flat_weights {
                    vec![view.concat()]
                } else {
                    view.into_iter().skip_while(Vec::is_empty).collect()
                };
            } else if arrangement == Arrangement::Padded {
                view.splice(0..0, vec![Vec::new(); operand.rank.saturating_sub(view.len())]);
            }
            self.layout(own, &view)
        };
        let layouts = pattern.operands.iter().zip(leaves).map(layout).collect::<Option<_>>()?;
        let result = self.layout(&arranged(of_result.clone(), &pattern.result).concat(), &of_result)?;
        Some(Guess { pattern, leaves: leaves.into(), layouts, result })
    }

    /// From elements in the order of some labels to a view of them.
    fn layout(&self, from: &[Label], to: &View) -> Option<Layout> {
        let labels = &self.formulas.labels;
        let permutation = to.iter().flatten().map(|label| from.iter().position(|other| other == label));
        Some(Layout {
            split: from.iter().map(|&label| labels.size(&[label])).collect(),
            permutation: permutation.collect::<Option<_>>()?,
            merged: to.iter().map(|axis| labels.size(axis)).collect(),
        })
    }

    fn with_floats(&self, guess: &Guess, op: &Arc<dyn Composite>) -> Option<Graph> {
        for (count, op) in variants(op, &self.floats()).enumerate() {
            match self.compare(guess, op) {
                Some(Verdict::Equal(call)) => return Some(*call),
                Some(Verdict::Different) | None if count == 0 => return None,
                _ => {}
            }
        }
        None
    }

    fn compare(&self, guess: &Guess, op: Arc<dyn Composite>) -> Option<Verdict> {
        let piece = self.piece;
        let types: Vec<Type> = piece.signature().into_iter().map(|(_, ty)| ty).collect();
        let build = |keeps: bool| {
            let graph = small_graph(&types, keeps, |builder, leaves| {
                let mut operands = vec![None; op.operands().len()];
                for ((operand, &leaf), layout) in guess.pattern.operands.iter().zip(&guess.leaves).zip(&guess.layouts) {
                    operands[operand.position] = Some(layout.apply(leaves[leaf]));
                }
                Ok(guess.result.apply(builder.call_shared(op.clone(), &operands)?[0]))
            });
            graph.filter(|graph| {
                graph.guards().next().is_none() && graph[graph.outputs()[0]].ty == piece[piece.outputs()[0]].ty
            })
        };
        let lowered = build(false)?;
        let Formulas { each: [own, theirs], algebra, .. } = Formulas::of([piece, &lowered])?;
        if !algebra.are_equal(&own.polynomial, &theirs.polynomial) {
            let [own, theirs] =
                [own, theirs].map(|formula| algebra.outline(&formula.polynomial, &|leaf| leaf, &<[Label]>::to_vec));
            return Some(if own == theirs { Verdict::Alike } else { Verdict::Different });
        }
        // What the piece does about NaN and the infinities must not be lost.
        let is_as_careful = if own.tests_for_non_finite {
            theirs.tests_for_non_finite
        } else {
            passes_nan(piece) == passes_nan(&lowered)
        };
        let graph = build(true).filter(|_| is_as_careful)?;
        let is_accepted = |node: &Node| match &node.op {
            Op::Call(call) => (self.accepts)(&*call.op, &call.spread(node.args.iter().map(|&arg| graph[arg].ty))),
            _ => true,
        };
        graph.nodes().iter().all(is_accepted).then(|| Verdict::Equal(graph.into()))
    }
}
