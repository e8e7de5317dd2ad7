//! A composite's types, found by running its rule on operands that have only types.

use std::rc::Rc;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::{Args, Attr, Builder, Composite, Op, Type, Values};
use crate::error::Result;

type Operands = SmallVec<[Option<Type>; 3]>;
type Attributes = Vec<(&'static str, Attr)>;

/// For each composite and operand types, the attributes of its last call and that call's types. Layers repeat.
#[derive(Default)]
pub struct Traces(FxHashMap<(String, Operands), (Attributes, Vec<Type>)>);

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
        if let Some((_, types)) = self.state.borrow().traces.0.get(&key).filter(|(last, _)| *last == attributes) {
            return Ok(types.clone());
        }
        let scratch = Self::new();
        scratch.set_keep(Rc::new(|_| false));
        let operands: Vec<_> = key.1.iter().map(|ty| ty.map(|ty| scratch.push(Op::Input, &[], ty))).collect();
        let results = rule(args.replaced(&scratch, &operands));
        let types: Vec<_> = scratch.status().and(results)?.iter().map(|result| result.ty()).collect();
        self.assume(scratch.graph().guards.keys().copied());
        self.state.borrow_mut().traces.0.insert(key, (attributes, types.clone()));
        Ok(types)
    }
}
