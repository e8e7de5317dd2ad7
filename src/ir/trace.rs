//! A composite's types, found by running its rule on operands that have only types.

use std::rc::Rc;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::computed::{NewSizes, TRACED};
use super::{Args, Attr, Builder, Composite, Op, Type, Values};
use crate::error::Result;
use crate::shape::{Dim, Guard, Symbol};

type Operands = SmallVec<[Option<Type>; 3]>;
type Attributes = Vec<(&'static str, Attr)>;

/// For each composite and operand types, the trace of its last call. Layers repeat.
#[derive(Default)]
pub struct Traces(FxHashMap<(String, Operands), Rc<Trace>>);

struct Trace {
    attributes: Attributes,
    types: Vec<Type>,
    guards: Vec<Guard>,
    computes_sizes: bool,
}

fn is_traced(symbol: &Symbol) -> bool {
    symbol.name().starts_with(TRACED)
}

impl Builder {
    /// The types of a call's results. The rule's guards are kept, and its nodes are not.
    pub(super) fn trace(&self, op: &(impl Composite + ?Sized), args: Args) -> Result<Vec<Type>> {
        self.trace_rule(op.name(), op.attributes(), args, &|args| op.decompose(args))
    }

    // Not generic, so that one copy serves every composite.
    fn trace_rule(
        &self,
        name: &str,
        attributes: Attributes,
        args: Args,
        rule: &dyn for<'g> Fn(Args<'_, 'g>) -> Result<Values<'g>>,
    ) -> Result<Vec<Type>> {
        let key: (_, Operands) = (name.to_owned(), args.all().iter().map(|arg| arg.map(|arg| arg.ty())).collect());
        let last = self.state.borrow().traces.0.get(&key).filter(|last| last.attributes == attributes).cloned();
        if let Some(last) = last {
            return Ok(self.types_from(&last));
        }
        let scratch = Self::new();
        scratch.set_keep(Rc::new(|_| false));
        scratch.state.borrow_mut().is_tracing = true;
        let operands: Vec<_> = key.1.iter().map(|ty| ty.map(|ty| scratch.push(Op::Input, &[], ty))).collect();
        let results = rule(args.replaced(&scratch, &operands));
        let types = scratch.status().and(results)?.iter().map(|result| result.ty()).collect();
        let computes_sizes = !scratch.state.borrow().symbols.is_empty();
        let is_of_operands = |guard: &Guard| !(computes_sizes && guard.symbols().any(is_traced));
        let guards = scratch.graph().guards.keys().copied().filter(is_of_operands).collect();
        let trace = Rc::new(Trace { attributes, types, guards, computes_sizes });
        self.state.borrow_mut().traces.0.insert(key, trace.clone());
        Ok(self.types_from(&trace))
    }

    /// Each size that the rule computes is a new symbol at each call.
    fn types_from(&self, trace: &Trace) -> Vec<Type> {
        self.assume(trace.guards.iter().copied());
        if !trace.computes_sizes {
            return trace.types.clone();
        }
        let mut new_sizes = NewSizes::new(self);
        let mut size = |dim: Dim| match dim.symbols().into_iter().find(|symbol| is_traced(symbol)) {
            Some(symbol) => new_sizes.named(symbol.name().trim_start_matches(TRACED), dim),
            None => dim,
        };
        trace.types.iter().map(|ty| Type::new(ty.dtype, ty.shape.map(&mut size))).collect()
    }
}
