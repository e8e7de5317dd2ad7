//! Building the body of a `loop`, and finding which of its carried sizes change.

use indexmap::{IndexMap, IndexSet};
use itertools::{Itertools, izip};

use super::{Builder, Expr, Type, Values};
use crate::error::{Result, ensure};
use crate::shape::{Dim, Guard, MAX_SIZE, Shape, Symbol};
use crate::tensor::DType;

/// How often the loops of one nest may be built again to find which of their sizes change.
const MAX_RETRIES: usize = 1024;

/// What a loop runs over.
#[derive(Clone, Copy, Default)]
pub struct Repeat<'a, 'g> {
    /// The most steps. By default, the first size of the sliced tensors.
    pub steps: Option<Dim>,
    /// Whether it stops once the first carried value, a 0-D bool, is false.
    pub conditional: bool,
    /// Whether the index counts down to 0.
    pub reverse: bool,
    /// What the first step is given, and each step gives to the next.
    pub carried: &'a [Expr<'g>],
    /// The tensors of which each step gets one position of the first axis.
    pub sliced: &'a [Expr<'g>],
}

/// What one step of a loop is given.
#[derive(Clone, Copy)]
pub struct Step<'a, 'g> {
    /// A 0-D i64.
    pub index: Expr<'g>,
    /// The carried values.
    pub carried: &'a [Expr<'g>],
    /// Each sliced tensor at this index.
    pub slices: &'a [Expr<'g>],
}

/// For each axis of each carried value, a name if its size may change. Sizes of one name stay equal.
pub(crate) type Changing = Vec<Vec<Option<String>>>;

impl Expr<'_> {
    /// Whether it is the index of a loop's step.
    pub(crate) fn is_loop_index(self) -> bool {
        self.builder().state.borrow().indices.contains_key(&self.value())
    }
}

impl Builder {
    /// A loop. The body gives the next carried values and then any others, which are stacked along a new first axis.
    /// The results are the last carried values and then those stacks.
    ///
    /// The body may read any earlier value, and what it makes must not be used after it. If a carried size changes, the
    /// body is called again with a symbol for that size.
    pub fn repeat<'g>(
        &'g self,
        repeat: Repeat<'_, 'g>,
        mut body: impl FnMut(Step<'_, 'g>) -> Result<Values<'g>>,
    ) -> Result<Values<'g>> {
        let mut changing: Changing = repeat.carried.iter().map(|value| vec![None; value.rank()]).collect();
        if !self.is_in_region() {
            self.state.borrow_mut().retries = 0;
        }
        loop {
            let taken_names = self.state.borrow().symbols.len();
            let mut refined = None;
            let built = self.repeat_with(repeat, &changing, |step| {
                let outputs = body(step)?;
                check_next(step.carried, &outputs)?;
                if !self.keeps_history_here() {
                    refined = refine(&changing, step.carried, &outputs);
                }
                ensure!(refined.is_none(), "finding which carried sizes change takes over {MAX_RETRIES} tries");
                Ok(outputs)
            });
            let state = &mut *self.state.borrow_mut();
            let Some(refined) = refined.filter(|_| state.retries < MAX_RETRIES) else { return built };
            state.retries += 1;
            state.symbols.truncate(taken_names);
            changing = refined;
        }
    }

    /// A loop of which it is known which carried sizes change.
    pub(crate) fn repeat_with<'g>(
        &'g self,
        repeat: Repeat<'_, 'g>,
        changing: &Changing,
        body: impl FnOnce(Step<'_, 'g>) -> Result<Values<'g>>,
    ) -> Result<Values<'g>> {
        let steps = self.checked_steps(repeat)?;
        let has_history = self.keeps_history() && !self.is_in_region();
        let mut symbols = IndexMap::new();
        let mut size = |(&first, name): (&Dim, &Option<String>)| match name {
            Some(name) if !has_history => {
                Dim::from(*symbols.entry(name.clone()).or_insert_with(|| self.fresh_symbol(name, Symbol::Size)))
            }
            _ => first,
        };
        let shape = |(first, names): (&Expr, &Vec<_>)| first.shape().iter().zip(names).map(&mut size).collect();
        let shapes: Vec<Shape> = repeat.carried.iter().zip(changing).map(shape).collect();
        let varying = symbols.into_values().collect_vec();

        let first = conform(repeat.carried, &shapes, &varying);
        let to_steps = |x: &Expr<'g>| x.assume_shape(x.shape().with(0, steps.unwrap_or(Dim::ZERO)));
        let sliced: Values = repeat.sliced.iter().map(to_steps).collect();
        let index = Type::new(DType::I64, Shape::scalar());
        let carried = first.iter().zip(&shapes).map(|(first, &shape)| Type::new(first.dtype(), shape));
        let slices = sliced.iter().map(|x| Type::new(x.dtype(), x.shape().without(&[0])));
        let types = [index].into_iter().chain(carried).chain(slices).collect_vec();

        let origin = self.origin();
        let draft = self.open_region(&types, |inputs| {
            self.state.borrow_mut().indices.insert(inputs[0].value(), steps);
            let (carried, slices) = inputs[1..].split_at(first.len());
            let outputs = body(Step { index: inputs[0], carried, slices })?;
            check_next(carried, &outputs)?;
            let (next, stacked) = outputs.split_at(carried.len());
            self.set_origin(origin);
            let mut conformed = conform(next, &shapes, &varying);
            let doing = if has_history {
                "a loop whose carried sizes change has no gradient"
            } else {
                "a carried size changes, but its type does not give it a name of its own"
            };
            self.explain_failure(doing);
            conformed.extend_from_slice(stacked);
            Ok(conformed)
        })?;
        self.join_loop(Repeat { steps, carried: &first, sliced: &sliced, ..repeat }, draft, &varying, has_history)
    }

    fn checked_steps(&self, repeat: Repeat) -> Result<Option<Dim>> {
        self.status()?;
        ensure!(repeat.sliced.iter().all(|x| x.rank() > 0), "a 0-D tensor cannot be sliced");
        let steps = repeat.steps.or(repeat.sliced.first().map(|x| x.dim(0)));
        ensure!(
            steps.is_some() || repeat.conditional,
            "a loop needs a number of steps, a tensor to slice or a condition"
        );
        if let Some(steps) = steps {
            self.require(Guard::AtMost(Dim::ZERO, steps), || format!("it cannot take {steps} steps"))?;
        }
        if !repeat.conditional {
            return Ok(steps);
        }
        ensure!(!repeat.reverse, "a loop with a condition cannot run in reverse");
        let is_condition = |first: &Expr| first.ty() == Type::new(DType::Bool, Shape::scalar());
        ensure!(repeat.carried.first().is_some_and(is_condition), "a loop's condition must be bool[]");
        // Exporters write "no limit" as the largest integer.
        Ok(steps.filter(|steps| !matches!(steps, Dim::Known(limit) if *limit > MAX_SIZE)))
    }

    /// Makes each outermost loop that is built from now on also stack the values that it carries into each step, after its
    /// other results. Nothing leaves a region meanwhile, and no carried size may change.
    pub(crate) fn set_keeps_history(&self, keeps: bool) {
        self.state.borrow_mut().keeps_history = keeps;
    }

    pub(super) fn keeps_history(&self) -> bool {
        self.state.borrow().keeps_history
    }

    /// Whether the innermost open region is the body of a loop with a history.
    fn keeps_history_here(&self) -> bool {
        self.keeps_history() && self.state.borrow().scopes.len() == 1
    }
}

fn check_next(carried: &[Expr], outputs: &[Expr]) -> Result<()> {
    let count = carried.len();
    ensure!(outputs.len() >= count, "its body gives {} values, but {count} are carried", outputs.len());
    for (position, (given, next)) in carried.iter().zip(outputs).enumerate() {
        given.builder().status()?;
        ensure!(
            given.dtype() == next.dtype() && given.rank() == next.rank(),
            "carried value {position} must keep its dtype and rank, but a step makes {} of {}",
            next.ty(),
            given.ty()
        );
    }
    Ok(())
}

/// The values with these shapes, in which each varying symbol stands for the size that it first meets.
fn conform<'g>(values: &[Expr<'g>], shapes: &[Shape], varying: &[&'static Symbol]) -> Values<'g> {
    let mut met = IndexMap::new();
    let mut size = |(&due, &found): (&Dim, &Dim)| match due.symbol().filter(|symbol| varying.contains(symbol)) {
        Some(symbol) => *met.entry(symbol).or_insert(found),
        None => due,
    };
    let mut due = |value: &Expr, shape: &Shape| shape.iter().zip(value.shape().dims()).map(&mut size).collect();
    values.iter().zip(shapes).map(|(value, shape)| value.assume_shape(due(value, shape))).collect()
}

/// Tells apart the sizes that a step has changed in different ways. `None` if `changing` already does.
fn refine(changing: &Changing, carried: &[Expr], next: &[Expr]) -> Option<Changing> {
    let mut changes = IndexSet::new();
    let mut name = |(name, &before, &after): (&Option<String>, &Dim, &Dim)| {
        (name.is_some() || before != after).then(|| match changes.insert_full((before, after)).0 {
            0 => "carried".to_owned(),
            class => format!("carried{class}"),
        })
    };
    let names = |(names, given, next): (&Vec<_>, &Expr, &Expr)| {
        izip!(names, given.shape().dims(), next.shape().dims()).map(&mut name).collect()
    };
    let refined: Changing = izip!(changing, carried, next).map(names).collect();
    (refined != *changing).then_some(refined)
}
