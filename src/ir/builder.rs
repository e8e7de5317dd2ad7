//! The one way to make a graph. It types each node, merges equal ones, and folds what is constant or does nothing.
//!
//! Operators on [`Expr`] cannot return errors. The builder keeps the first one, and hands back a placeholder of the
//! rank that was due. So a rule runs to its end without asking, and whoever called it gets the error.

use std::cell::{Ref, RefCell};
use std::collections::VecDeque;
use std::hash::{Hash, Hasher};
use std::rc::Rc;
use std::sync::Arc;

use hashbrown::HashTable;
use indexmap::IndexMap;
use itertools::Itertools;
use rustc_hash::{FxBuildHasher, FxHashMap, FxHasher};
use smallvec::SmallVec;

use super::graph::LOST_GRADIENT;
use super::infer::{check_shape, infer};
use super::placeholder::stand_in_type;
use super::region::Scope;
use super::sizes::Depends;
use super::trace::Traces;
use super::{Args, Call, Composite, Expr, Graph, Node, Op, Origin, Prim, Role, Source, Type, Value};
use super::{Values, Weight};
use crate::error::{Error, Result, ensure, error};
use crate::shape::{Dim, Guard, Shape, Symbol};
use crate::tensor::{DType, Scalar, Tensor};

/// The most nodes of a graph.
const MAX_NODES: usize = 1 << 24;

/// How many values share a table of their users.
const TABLE_SPAN: usize = 1 << 11;

/// Says which composites become calls. The others are decomposed where they are called.
pub type Keep = Rc<dyn Fn(&dyn Composite) -> bool>;

/// Builds a graph, one [`Expr`] at a time.
#[derive(Default)]
pub struct Builder {
    pub(super) state: RefCell<State>,
}

#[derive(Default)]
pub(super) struct State {
    pub(super) graph: Graph,
    /// Every primitive with its hash, in one table for each run of last operands. The table in use stays in the cache.
    primitives: Vec<HashTable<(u64, Value)>>,
    /// For each node, what its value is computed from.
    pub(super) depends: Vec<Depends>,
    /// The small values that were asked for as constants.
    pub(super) known_constants: FxHashMap<Value, Tensor>,
    pub(super) known_sizes: FxHashMap<Value, Option<Shape>>,
    /// The same for values that needed a `size` node. Those of a region go when it ends.
    pub(super) computed_sizes: IndexMap<Value, Shape, FxBuildHasher>,
    /// Every named size so far, and whether a node computes it.
    pub(super) symbols: IndexMap<&'static Symbol, bool, FxBuildHasher>,
    /// The operand of each `size` node.
    pub(super) numbers: FxHashMap<&'static Symbol, Value>,
    pub(super) suggested_names: VecDeque<String>,
    /// The regions that are open, from the outermost.
    pub(super) scopes: Vec<Scope>,
    /// The index of each loop so far, with its most steps.
    pub(super) indices: FxHashMap<Value, Option<Dim>>,
    /// How often a loop of the present nest has been built again.
    pub(super) retries: usize,
    pub(super) keeps_history: bool,
    pub(super) traces: Traces,
    pub(super) is_tracing: bool,
    pub(super) origin: Origin,
    pub(super) error: Option<Error>,
    pub(super) streams: u32,
    /// `None` keeps all.
    keep: Option<Keep>,
}

impl State {
    /// Makes room for what so many nodes usually become.
    pub(super) fn reserve_for(&mut self, nodes: usize) {
        self.graph.nodes.reserve(2 * nodes);
        self.depends.reserve(2 * nodes);
    }
}

impl Builder {
    /// An empty builder.
    pub fn new() -> Self {
        Self::default()
    }

    /// One with room for the graph of a model that has so many source nodes.
    pub(crate) fn with_room(sources: usize) -> Self {
        let mut state = State::default();
        state.reserve_for(sources);
        Arc::make_mut(&mut state.graph.sources).reserve(sources);
        Self { state: state.into() }
    }

    /// Adds an input.
    pub fn input(&self, name: impl Into<String>, ty: Type) -> Expr<'_> {
        let name = name.into();
        if let Err(cause) = check_shape(ty.shape, &mut Vec::new()) {
            self.fail(error!("input {name:?}: {}", cause.cause()));
        }
        if let Some(symbol) = ty.shape.iter().filter_map(|dim| dim.symbol()).find(|symbol| self.is_computed(symbol)) {
            self.fail(error!("input {name:?} cannot have the size {symbol}, which a node computes"));
        }
        self.reserve_names(ty);
        let input = self.push(Op::Input, &[], ty);
        let taken = self.state.borrow_mut().graph.inputs.insert(name.clone(), input.value()).is_some();
        if taken {
            self.fail(error!("two inputs are named {name:?}"));
        }
        input
    }

    /// Adds a named tensor of the model. Only floats can be weights: any other becomes a constant.
    pub fn weight(&self, name: impl Into<String>, tensor: Tensor) -> Expr<'_> {
        if !tensor.dtype().is_float() {
            return self.constant(tensor);
        }
        let role = if tensor.shape().is_empty() { Role::Scalar } else { Role::Trainable };
        self.add_weight(Arc::new(Weight { name: name.into(), tensor, role }))
    }

    /// The same for a tensor that is trained even if it is 0-D.
    pub(crate) fn parameter(&self, name: &str, tensor: Tensor) -> Expr<'_> {
        match tensor.dtype().is_float() {
            true => self.add_weight(Arc::new(Weight { name: name.into(), tensor, role: Role::Trainable })),
            false => self.constant(tensor),
        }
    }

    pub(crate) fn add_weight(&self, weight: Arc<Weight>) -> Expr<'_> {
        let ty = Type::of(&weight.tensor);
        self.push(Op::Weight(weight), &[], ty)
    }

    /// A constant.
    pub fn constant(&self, tensor: Tensor) -> Expr<'_> {
        let ty = Type::of(&tensor);
        self.merge(Prim::Const(tensor), &[], ty)
    }

    /// A 0-D constant.
    pub fn scalar(&self, dtype: DType, value: impl Into<Scalar>) -> Expr<'_> {
        self.constant(Tensor::from_scalars(dtype, &[], [value.into()]))
    }

    /// One value throughout.
    pub fn full(&self, ty: Type, value: impl Into<Scalar>) -> Expr<'_> {
        self.scalar(ty.dtype, value).broadcast_in(ty.shape, &[])
    }

    /// `0, 1, .., len - 1` as i64.
    pub fn iota(&self, len: impl Into<Dim>) -> Expr<'_> {
        self.apply(Prim::Iota(len.into()), &[])
    }

    /// Each element's position along one axis of this shape, as i64.
    pub fn positions(&self, shape: Shape, axis: usize) -> Expr<'_> {
        self.iota(shape.get(axis).copied().unwrap_or(Dim::ONE)).broadcast_in(shape, &[axis])
    }

    /// A size as a 0-D i64.
    pub fn size(&self, size: impl Into<Dim>) -> Expr<'_> {
        self.apply(Prim::Dim { values: Shape::from([size.into()]), shape: Shape::scalar() }, &[])
    }

    /// Sizes as a 1-D i64.
    pub fn sizes(&self, sizes: impl Into<Shape>) -> Expr<'_> {
        let values = sizes.into();
        self.apply(Prim::Dim { values, shape: Shape::from([values.len()]) }, &[])
    }

    /// A stream of random numbers that no node made so far draws from.
    pub fn fresh_stream(&self) -> u32 {
        let mut state = self.state.borrow_mut();
        state.streams = state.streams.wrapping_add(1);
        state.streams.wrapping_sub(1)
    }

    /// Applies a primitive as it is, with no broadcasting.
    pub fn apply<'g>(&'g self, prim: Prim, args: &[Expr<'g>]) -> Expr<'g> {
        let types: SmallVec<[Type; 4]> = args.iter().map(|arg| arg.ty()).collect();
        let mut guards = Vec::new();
        match infer(&prim, &types, &mut guards) {
            Ok(ty) => {
                self.assume(guards);
                self.apply_typed(prim, args, ty)
            }
            Err(cause) => self.placeholder(cause, stand_in_type(&prim, &types)),
        }
    }

    /// Applies a primitive whose type and guards are already known.
    pub(crate) fn apply_typed<'g>(&'g self, prim: Prim, args: &[Expr<'g>], ty: Type) -> Expr<'g> {
        self.fold(&prim, args, ty).unwrap_or_else(|| self.merge(prim, args, ty))
    }

    /// Calls a composite. Absent operands are `None`, and may be left off the end.
    pub fn call<'g>(&'g self, op: impl Composite, operands: &[Option<Expr<'g>>]) -> Result<Values<'g>> {
        self.call_shared(Arc::new(op), operands)
    }

    /// Calls a composite whose type is known only at run time.
    pub fn call_shared<'g>(&'g self, op: Arc<dyn Composite>, operands: &[Option<Expr<'g>>]) -> Result<Values<'g>> {
        self.status()?;
        let args = Args::of(&*op, self, operands);
        args.check_presence(&*op)?;
        if !self.keeps(&*op) {
            if op.overrides_gradient() && operands.iter().flatten().any(|operand| operand.may_have_gradient()) {
                self.lose_gradient(&*op);
            }
            let results = op.decompose(args);
            return self.status().and(results);
        }
        let earlier_symbols = self.state.borrow().symbols.len();
        let types = op.infer(args)?;
        let sizes = self.state.borrow().symbols[earlier_symbols..].keys().copied().collect();
        ensure!(!types.is_empty(), "{} has no result", op.name());
        let given = operands.iter().rposition(Option::is_some).map_or(0, |last| last + 1);
        let absent = (0..given).filter(|&position| operands[position].is_none()).collect();
        let present: Values = operands.iter().flatten().copied().collect();
        Ok(self.push_call(Arc::new(Call { op, absent, results: types.len(), sizes }), &present, &types))
    }

    /// Records that an op's own gradient is gone, so that the graph is not differentiated without it.
    pub(crate) fn lose_gradient(&self, op: &dyn Composite) {
        let State { graph, origin, .. } = &mut *self.state.borrow_mut();
        if graph.lost_gradient().is_none() {
            let source = graph.source(*origin).map_or_else(|| op.name().to_owned(), ToString::to_string);
            graph.metadata.insert(LOST_GRADIENT.into(), source);
        }
    }

    pub(crate) fn push_call<'g>(&'g self, call: Arc<Call>, present: &[Expr<'g>], types: &[Type]) -> Values<'g> {
        self.push_results(Op::Call(call), present, types)
    }

    /// Adds a node as it is, and its further results. With no result there is no node.
    pub(crate) fn push_results<'g>(&'g self, op: Op, operands: &[Expr<'g>], types: &[Type]) -> Values<'g> {
        let Some(&ty) = types.first() else { return Values::new() };
        let first = self.push(op, operands, ty);
        let rest = (1..types.len()).map(|position| self.push(Op::Result(position), &[first], types[position]));
        std::iter::once(first).chain(rest).collect()
    }

    pub(crate) fn set_keep(&self, keep: Keep) {
        self.state.borrow_mut().keep = Some(keep);
    }

    fn keeps(&self, op: &dyn Composite) -> bool {
        self.state.borrow().keep.as_ref().is_none_or(|keep| keep(op))
    }

    /// Demands a condition on sizes: now if it can be decided, else when the graph runs.
    pub fn require(&self, guard: Guard, cause: impl FnOnce() -> String) -> Result<()> {
        let mut guards = Vec::new();
        super::infer::require(guard, &mut guards, cause)?;
        self.assume(guards);
        Ok(())
    }

    /// Whether a condition on sizes is proved, or has been demanded.
    pub(crate) fn is_sure_of(&self, guard: Guard) -> bool {
        let state = self.state.borrow();
        let mut demanded = state.scopes.iter().map(|scope| &scope.guards).chain([&state.graph.guards]);
        guard.holds() == Some(true) || demanded.any(|guards| guards.contains_key(&guard))
    }

    pub(crate) fn assume(&self, guards: impl IntoIterator<Item = Guard>) {
        for guard in guards {
            let State { graph, origin, scopes, .. } = &mut *self.state.borrow_mut();
            if !scopes.iter().any(|scope| scope.guards.contains_key(&guard)) {
                graph.guards.entry(guard).or_insert(*origin);
            }
        }
    }

    /// Says that the nodes made from now on come from this node of the user's model.
    pub fn begin(&self, name: impl Into<String>, op: impl Into<String>) {
        let state = &mut *self.state.borrow_mut();
        state.origin = Origin { source: Some(state.graph.sources.len() as u32), backward: false };
        Arc::make_mut(&mut state.graph.sources).push(Source { name: name.into(), op: op.into() });
    }

    /// Adds an entry to the model's metadata, or replaces it.
    pub fn set_metadata(&self, key: impl Into<String>, value: impl Into<String>) {
        self.state.borrow_mut().graph.metadata.insert(key.into(), value.into());
    }

    pub(crate) fn origin(&self) -> Origin {
        self.state.borrow().origin
    }

    pub(crate) fn set_origin(&self, origin: Origin) {
        self.state.borrow_mut().origin = origin;
    }

    /// Names the current source node in an error.
    pub(crate) fn blame(&self, error: Error) -> Error {
        let error = self.needing_inputs(error);
        let state = self.state.borrow();
        state.graph.blame(state.origin, error)
    }

    /// The first error so far, naming its source node.
    pub fn status(&self) -> Result<()> {
        self.state.borrow().error.clone().map_or(Ok(()), Err)
    }

    pub(crate) fn fail(&self, error: Error) {
        let error = self.blame(error);
        self.state.borrow_mut().error.get_or_insert(error);
    }

    /// Says what was being done, if there is an error.
    pub(super) fn explain_failure(&self, doing: &str) {
        let error = &mut self.state.borrow_mut().error;
        *error = error.take().map(|error| error.context(doing));
    }

    pub(super) fn check_open(&self, value: Expr) {
        if self.state.borrow().depends[value.value().index()].is_closed {
            self.fail(closed_error());
        }
    }

    /// Records an error, and gives a value to carry on with.
    pub(crate) fn placeholder(&self, error: Error, ty: Type) -> Expr<'_> {
        self.fail(error);
        self.push(Op::Input, &[], ty)
    }

    /// Takes the graph that computes these named outputs. The builder's expressions must not be used afterwards.
    pub(crate) fn finish<'g, S: Into<String>>(
        &'g self,
        outputs: impl IntoIterator<Item = (S, Expr<'g>)>,
    ) -> Result<Graph> {
        let outputs = outputs.into_iter().inspect(|&(_, output)| self.check_open(output));
        let outputs = outputs.map(|(name, output)| (name.into(), output.value())).collect();
        self.status()?;
        let State { mut graph, depends, .. } = self.state.take();
        // A region has its own copies, and the symbols in them must not seem to be defined out here.
        depends.iter().positions(|depends| depends.is_closed).for_each(|closed| graph.nodes[closed].op = Op::Input);
        Ok(Graph { outputs, ..graph }.pruned())
    }

    /// The nodes so far. Adding one while this is held panics.
    pub(crate) fn graph(&self) -> Ref<'_, Graph> {
        Ref::map(self.state.borrow(), |state| &state.graph)
    }

    fn merge<'g>(&'g self, prim: Prim, args: &[Expr<'g>], ty: Type) -> Expr<'g> {
        let operands = || args.iter().map(|arg| arg.value());
        let commutes = prim.commutes();
        let mut hasher = FxHasher::default();
        prim.hash(&mut hasher);
        match *args {
            [a, b] if commutes => (a.value().min(b.value()), a.value().max(b.value())).hash(&mut hasher),
            _ => operands().for_each(|operand| operand.hash(&mut hasher)),
        }
        let hash = hasher.finish();
        let table = operands().max().map_or(0, |last| last.index() / TABLE_SPAN);
        let state = self.state.borrow();
        // Each step of a loop draws anew, so a draw inside is never one from outside.
        let start = state.scopes.last().filter(|_| matches!(prim, Prim::Random { .. })).map_or(0, |scope| scope.start);
        let same = |&(stored, value): &(u64, Value)| {
            let node = &state.graph[value];
            let found = || node.args.iter().copied();
            stored == hash
                && node.prim() == Some(&prim)
                && (found().eq(operands()) || commutes && found().rev().eq(operands()))
                && value.index() >= start
                && !state.depends[value.index()].is_closed
        };
        if let Some(&(_, value)) = state.primitives.get(table).and_then(|table| table.find(hash, same)) {
            return Expr::new(self, value);
        }
        drop(state);
        let made = self.push(Op::Prim(prim), args, ty);
        let tables = &mut self.state.borrow_mut().primitives;
        // Only the first table may stay small.
        let room = if table == 0 { 0 } else { TABLE_SPAN };
        tables.resize_with(tables.len().max(table + 1), || HashTable::with_capacity(room));
        tables[table].insert_unique(hash, (hash, made.value()), |&(hash, _)| hash);
        made
    }

    pub(super) fn push<'g>(&'g self, op: Op, args: &[Expr<'g>], ty: Type) -> Expr<'g> {
        assert!(args.iter().all(|arg| std::ptr::eq(arg.builder(), self)), "an operand belongs to another builder");
        let state = &mut *self.state.borrow_mut();
        let value = Value(state.graph.nodes.len() as u32);
        if value.index() == MAX_NODES {
            state.error.get_or_insert(error!("the graph is over the limit of {MAX_NODES} nodes"));
        }
        let depends = Depends::of(&op, args.iter().map(|arg| state.depends[arg.value().index()]));
        if depends.is_closed {
            state.error.get_or_insert_with(|| state.graph.blame(state.origin, closed_error()));
        }
        if let Op::Prim(Prim::Random { stream, .. }) = op {
            state.streams = state.streams.max(stream.saturating_add(1));
        }
        state.depends.push(depends);
        state.graph.nodes.push(Node {
            op,
            args: args.iter().map(|arg| arg.value()).collect(),
            ty,
            origin: state.origin,
        });
        Expr::new(self, value)
    }
}

fn closed_error() -> Error {
    error!("a value of a branch or a loop's body is used outside it").help("return it from there")
}
