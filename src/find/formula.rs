//! The formula of one element of a small graph's output, in normal form.
//!
//! It holds where the inputs are finite: a test for NaN or an infinity counts as false, and is noted.

use itertools::Itertools;
use rustc_hash::{FxHashMap, FxHashSet};

use super::algebra::{Algebra, Kind, Polynomial};
use super::labels::{Label, Labels, Stop, View};
use crate::ir::{Binary, Compare, Dot, Graph, Node, Op, Prim, Reduce, Unary, Value};
use crate::shape::{Axes, Shape, inverse_permutation};
use crate::tensor::DType;

/// The most conditions whose cases are taken apart.
const MAX_CONDITIONS: usize = 4;

/// The most times that labels are cut, and the most nodes that are visited, for one formula.
const MAX_CUTS: usize = 16;
const MAX_VISITS: usize = 4096;

pub struct Formula {
    pub polynomial: Polynomial,
    /// How each input is read, if it is.
    pub readings: Vec<Option<Reading>>,
    /// The labels that are reduced over anywhere.
    pub reduced: FxHashSet<Label>,
    pub tests_for_non_finite: bool,
}

#[derive(Clone)]
pub struct Reading {
    /// Of its own axes, in order.
    pub labels: Vec<Label>,
    /// Of the operand that the arithmetic saw, after the layout ops.
    pub view: View,
}

/// Formulas with their atoms and labels.
pub struct Formulas<const N: usize> {
    pub each: [Formula; N],
    pub algebra: Algebra,
    pub labels: Labels,
}

impl<const N: usize> Formulas<N> {
    /// Of graphs with the same inputs, and first outputs of one shape.
    pub fn of(graphs: [&Graph; N]) -> Option<Self> {
        let mut labels = Labels::new(graphs[0][graphs[0].outputs()[0]].ty.shape);
        let tolerance = graphs[0].nodes().iter().map(|node| tolerance(node.ty.dtype)).fold(0.0, f64::max);
        for _ in 0..MAX_CUTS {
            let mut algebra = Algebra::new(tolerance);
            match graphs.iter().map(|graph| formula(graph, &mut labels, &mut algebra)).collect::<Result<Vec<_>, _>>() {
                Ok(each) => return Some(Self { each: each.try_into().ok()?, algebra, labels }),
                Err(Stop::Relabel) => {}
                Err(Stop::Unsupported | Stop::Undecided(_)) => return None,
            }
        }
        None
    }
}

/// How near two constants must be: about 1e-6, or a few roundings of a half type.
fn tolerance(dtype: DType) -> f64 {
    match dtype {
        DType::F16 => 1e-3,
        DType::BF16 => 8e-3,
        _ => 1.5e-6,
    }
}

fn formula(graph: &Graph, labels: &mut Labels, algebra: &mut Algebra) -> Result<Formula, Stop> {
    let readings = vec![None; graph.inputs().len()];
    let found = Formula {
        polynomial: Polynomial::default(),
        readings,
        reduced: FxHashSet::default(),
        tests_for_non_finite: false,
    };
    let mut reader =
        Reader { graph, labels, algebra, found, assumed: Vec::new(), known: FxHashMap::default(), visits: 0 };
    let polynomial = reader.by_cases()?;
    Ok(Formula { polynomial, ..reader.found })
}

struct Reader<'a> {
    graph: &'a Graph,
    labels: &'a mut Labels,
    algebra: &'a mut Algebra,
    found: Formula,
    /// The steps whose value the present case fixes.
    assumed: Vec<(usize, bool)>,
    known: FxHashMap<(Value, View, bool), Polynomial>,
    visits: usize,
}

/// Where an element is asked for.
#[derive(Clone)]
struct Place {
    view: View,
    /// The view of the nearest operand of arithmetic above.
    seen: View,
    /// The labels that broadcasts have dropped since the last reduction. The next one runs over them again.
    dropped: Vec<Label>,
    is_under_reduction: bool,
}

type Outcome = Result<Polynomial, Stop>;

impl Reader<'_> {
    /// `f = f₀ + c (f₁ - f₀)` for each condition `c`, so that one which does not matter vanishes.
    fn by_cases(&mut self) -> Outcome {
        self.known.clear();
        let view = self.labels.of_result();
        let place = Place { seen: view.clone(), view, dropped: Vec::new(), is_under_reduction: false };
        let step = match self.element(self.graph.outputs()[0], &place) {
            Err(Stop::Undecided(step)) if self.assumed.len() < MAX_CONDITIONS => step,
            outcome => return outcome,
        };
        let [otherwise, then] = [false, true].map(|holds| {
            self.assumed.push((step, holds));
            let case = self.by_cases();
            self.assumed.pop();
            case
        });
        self.choice(Polynomial::of_atom(step, 1.0), then?, otherwise?)
    }

    fn choice(&self, condition: Polynomial, then: Polynomial, otherwise: Polynomial) -> Outcome {
        let change = self.algebra.multiply(&condition, &self.algebra.subtract(then, otherwise.clone()))?;
        Ok(self.algebra.add(otherwise, change))
    }

    fn element(&mut self, value: Value, place: &Place) -> Outcome {
        let key = (value, place.view.clone(), place.is_under_reduction);
        if let Some(known) = self.known.get(&key) {
            return Ok(known.clone());
        }
        self.visits += 1;
        let node = &self.graph[value];
        let element = match (&node.op, self.graph.splat(value)) {
            (_, Some(number)) if number.to_f64().is_finite() => Polynomial::constant(number.to_f64()),
            (Op::Input, _) => self.operand(value, place),
            (Op::Prim(prim), None) if self.visits < MAX_VISITS => self.primitive(prim, node, place)?,
            _ => return Err(Stop::Unsupported),
        };
        self.known.insert(key, element.clone());
        Ok(element)
    }

    fn operand(&mut self, input: Value, place: &Place) -> Polynomial {
        let position = self.graph.inputs().values().position(|&other| other == input).expect("it is an input");
        let labels = place.view.concat();
        self.found.readings[position]
            .get_or_insert_with(|| Reading { labels: labels.clone(), view: place.seen.clone() });
        Polynomial::of_atom(self.algebra.atom(Kind::Operand(position), labels, Polynomial::default()), 1.0)
    }

    fn primitive(&mut self, prim: &Prim, node: &Node, place: &Place) -> Outcome {
        let source = node.args.first().map(|&arg| self.graph[arg].ty);
        let through = |view: View| Place { view, ..place.clone() };
        match (prim, source) {
            (Prim::Dim { values, .. }, _) if values.len() == 1 => Ok(self.algebra.size(values[0])),
            (Prim::Cast(to), Some(from)) if to.is_float() && from.dtype != DType::Bool => {
                self.element(node.args[0], place)
            }
            (Prim::Transpose(permutation), _) => {
                let view = inverse_permutation(permutation).iter().map(|&axis| place.view[axis].clone()).collect();
                self.element(node.args[0], &through(view))
            }
            (Prim::Reshape(_), Some(from)) => {
                let view = self.labels.regroup(&place.view.concat(), from.shape)?;
                self.element(node.args[0], &through(view))
            }
            (Prim::Broadcast { shape, axes }, Some(from)) => {
                let labels = |(&axis, &size)| match size {
                    size if size == 1 => Ok(Vec::new()),
                    size if size == shape[axis] => Ok(Vec::clone(&place.view[axis])),
                    _ => Err(Stop::Unsupported),
                };
                let mut inner = through(axes.iter().zip(from.shape.dims()).map(labels).try_collect()?);
                let kept = inner.view.concat();
                inner.dropped.extend(place.view.iter().flatten().filter(|label| !kept.contains(label)));
                self.element(node.args[0], &inner)
            }
            (Prim::Reduce { op, axes }, Some(from)) => self.reduction(*op, node.args[0], from.shape, axes, place),
            (Prim::Mean { axes }, Some(from)) => {
                let sum = self.reduction(Reduce::Sum, node.args[0], from.shape, axes, place)?;
                let count = self.algebra.size(from.shape.pick(axes).numel());
                self.quotient(sum, count)
            }
            (Prim::Dot(dot), _) => self.dot(dot, node, place),
            _ if prim.is_elementwise() => {
                self.elementwise(prim, node, &Place { seen: place.view.clone(), ..place.clone() })
            }
            _ => Err(Stop::Unsupported),
        }
    }

    fn elementwise(&mut self, prim: &Prim, node: &Node, place: &Place) -> Outcome {
        let is_infinite = |&arg: &Value| self.graph.splat(arg).is_some_and(|number| number.to_f64().is_infinite());
        if let Prim::Compare(op @ (Compare::Eq | Compare::Ne)) = *prim {
            let is_same = node.args[0] == node.args[1];
            self.found.tests_for_non_finite = true;
            let holds = Polynomial::constant(f64::from(is_same == (op == Compare::Eq)));
            return if is_same || node.args.iter().any(is_infinite) { Ok(holds) } else { Err(Stop::Unsupported) };
        }
        let a = self.element(node.args[0], place)?;
        if let (Prim::Select, Some(condition)) = (prim, a.as_constant()) {
            return self.element(node.args[if condition == 0.0 { 2 } else { 1 }], place);
        }
        let rest: Vec<_> = node.args[1..].iter().map(|&arg| self.element(arg, place)).try_collect()?;
        let one = Polynomial::constant(1.0);
        let mut rest = rest.into_iter();
        match (prim, rest.next(), rest.next()) {
            (Prim::Unary(Unary::Not), ..) if node.ty.dtype == DType::Bool => Ok(self.algebra.subtract(one, a)),
            (Prim::Compare(Compare::Lt), Some(b), _) => self.exceeds(b, a, place),
            (Prim::Compare(_), Some(b), _) => {
                self.exceeds(a, b, place).map(|exceeds| self.algebra.subtract(one, exceeds))
            }
            _ if !node.ty.dtype.is_float() => Err(Stop::Unsupported),
            (Prim::Cast(_), ..) => Ok(a),
            (Prim::Unary(op), ..) => self.unary(*op, a, place),
            (Prim::Binary(op), Some(b), _) => self.binary(*op, a, b, place),
            (Prim::Select, Some(then), Some(otherwise)) => self.choice(a, then, otherwise),
            _ => Err(Stop::Unsupported),
        }
    }

    fn unary(&mut self, op: Unary, x: Polynomial, place: &Place) -> Outcome {
        let one = Polynomial::constant(1.0);
        match op {
            Unary::Neg => Ok(x.scaled(-1.0)),
            Unary::Abs => {
                let is_positive = self.exceeds(x.clone(), Polynomial::default(), place)?;
                self.choice(is_positive, x.clone(), x.scaled(-1.0))
            }
            Unary::Sqrt => self.algebra.power(x, 0.5),
            Unary::Rsqrt => self.algebra.power(x, -0.5),
            Unary::Exp => self.algebra.exp(x),
            Unary::Expm1 => self.algebra.exp(x).map(|exp| self.algebra.subtract(exp, one)),
            Unary::Log => self.algebra.log(x),
            Unary::Log1p => self.algebra.log(self.algebra.add(x, one)),
            Unary::Sign
            | Unary::Floor
            | Unary::Round
            | Unary::Sin
            | Unary::Cos
            | Unary::Tanh
            | Unary::Erf
            | Unary::Not => Ok(self.algebra.opaque(Kind::Function(op), x)),
        }
    }

    fn binary(&mut self, op: Binary, a: Polynomial, b: Polynomial, place: &Place) -> Outcome {
        match op {
            Binary::Add => Ok(self.algebra.add(a, b)),
            Binary::Sub => Ok(self.algebra.subtract(a, b)),
            Binary::Mul => self.algebra.multiply(&a, &b),
            Binary::Div => self.quotient(a, b),
            Binary::Pow => self.algebra.power(a, b.as_constant().ok_or(Stop::Unsupported)?),
            Binary::Max | Binary::Min => {
                let (x, bound) = if a.as_constant().is_some() { (b, a) } else { (a, b) };
                let exceeds = self.exceeds(x.clone(), bound.clone(), place)?;
                if op == Binary::Max { self.choice(exceeds, x, bound) } else { self.choice(exceeds, bound, x) }
            }
            Binary::Rem | Binary::Atan2 => Err(Stop::Unsupported),
        }
    }

    fn quotient(&mut self, a: Polynomial, b: Polynomial) -> Outcome {
        let inverse = self.algebra.power(b, -1.0)?;
        self.algebra.multiply(&a, &inverse)
    }

    /// `a > b`. Under a reduction it differs from term to term, so there it is no case.
    fn exceeds(&mut self, a: Polynomial, b: Polynomial, place: &Place) -> Outcome {
        let difference = self.algebra.subtract(a, b);
        if let Some(difference) = difference.as_constant() {
            return Ok(Polynomial::constant(f64::from(difference > 0.0)));
        }
        let step = self.algebra.atom(Kind::Step, Vec::new(), difference);
        if place.is_under_reduction {
            return Ok(Polynomial::of_atom(step, 1.0));
        }
        let assumed = self.assumed.iter().find(|(atom, _)| *atom == step).ok_or(Stop::Undecided(step))?;
        Ok(Polynomial::constant(f64::from(assumed.1)))
    }

    fn reduction(&mut self, op: Reduce, x: Value, shape: Shape, axes: &Axes, place: &Place) -> Outcome {
        let sizes = shape.pick(axes);
        let dropped = place.dropped.iter().copied().sorted().collect_vec();
        let over = match self.labels.size(&dropped) == sizes.numel() {
            true => self.labels.regroup(&dropped, sizes)?,
            false => self.new_axes(sizes, place),
        };
        let mut view = place.view.clone();
        axes.iter().zip(&over).for_each(|(&axis, labels)| view.insert(axis, labels.clone()));
        let over = over.concat();
        let terms = self.summand(x, view, &over)?;
        match op {
            Reduce::Sum => self.algebra.sum(terms, &over, self.labels),
            Reduce::Max | Reduce::Min if terms.as_constant().is_some() => Ok(terms),
            _ => Ok(Polynomial::of_atom(
                self.algebra.atom(Kind::Reduce(op), over.into_iter().sorted().collect(), terms),
                1.0,
            )),
        }
    }

    fn dot(&mut self, dot: &Dot, node: &Node, place: &Place) -> Outcome {
        let shapes = [0, 1].map(|side| self.graph[node.args[side]].ty.shape);
        let contracted = self.new_axes(shapes[0].pick(&dot.contract[0]), place);
        let over = contracted.concat();
        let (batch, free) = place.view.split_at(dot.batch[0].len());
        let mut free = free.iter();
        let mut product = Polynomial::constant(1.0);
        for (side, shape) in shapes.into_iter().enumerate() {
            let mut view = vec![Vec::new(); shape.rank()];
            let paired = dot.batch[side].iter().zip(batch).chain(dot.contract[side].iter().zip(&contracted));
            paired
                .chain(dot.free(side, shape.rank()).iter().zip(&mut free))
                .for_each(|(&axis, labels)| view[axis] = labels.clone());
            if view.iter().zip(shape.dims()).any(|(labels, &size)| self.labels.size(labels) != size) {
                return Err(Stop::Unsupported);
            }
            let factor = self.summand(node.args[side], view, &over)?;
            product = self.algebra.multiply(&product, &factor)?;
        }
        self.algebra.sum(product, &over, self.labels)
    }

    fn new_axes(&mut self, sizes: Shape, place: &Place) -> View {
        let mut used = place.view.concat();
        let mut label = |&size| {
            let labels = self.labels.unused(size, &used);
            used.extend(&labels);
            labels
        };
        sizes.iter().map(&mut label).collect()
    }

    fn summand(&mut self, x: Value, view: View, over: &[Label]) -> Outcome {
        self.found.reduced.extend(over);
        self.element(x, &Place { seen: view.clone(), view, dropped: Vec::new(), is_under_reduction: true })
    }
}

/// Whether a graph's first output is NaN where all its inputs are. Its formula cannot tell, since `NaN > 0` is just false.
pub fn passes_nan(graph: &Graph) -> bool {
    #[derive(Clone, Copy, PartialEq)]
    enum Known {
        Nan,
        Truth(bool),
        Nothing,
    }
    let mut known: Vec<Known> = Vec::new();
    for node in graph.nodes() {
        let args = node.args.iter().map(|arg| known[arg.index()]).collect_vec();
        known.push(match (node.prim(), &args[..]) {
            (None, _) => Known::Nan,
            (Some(Prim::Compare(op)), _) if args.contains(&Known::Nan) => Known::Truth(*op == Compare::Ne),
            (Some(Prim::Unary(Unary::Not)), &[Known::Truth(holds)]) => Known::Truth(!holds),
            (Some(Prim::Select), &[Known::Truth(holds), then, otherwise]) => {
                if holds {
                    then
                } else {
                    otherwise
                }
            }
            (Some(Prim::Cast(_)), &[Known::Truth(_)]) => Known::Nothing,
            (_, &[only]) => only,
            _ if args.contains(&Known::Nan) => Known::Nan,
            _ => Known::Nothing,
        });
    }
    known[graph.outputs()[0].index()] == Known::Nan
}
