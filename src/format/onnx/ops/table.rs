//! The table that each family of ops declares its mappings in.

use indexmap::IndexMap;
use rustc_hash::FxBuildHasher;

use super::attributes::Spelt;
use super::node::Node;
use super::standard::{KeptCall, Written};
use crate::error::Result;
use crate::format::onnx::versions::USUAL_OPSET;
use crate::ir::{Args, Composite, Type, Values};

pub type Rule = for<'g> fn(&Node<'_, '_, 'g>) -> Result<Values<'g>>;

type Writer = Box<dyn for<'g> Fn(&dyn Composite, KeptCall<'_, 'g>) -> Written<'g> + Send + Sync>;

/// How one op is read, and how composites are written as it.
pub struct Mapping {
    read: Rule,
    writers: Vec<Writer>,
    /// The least opset to write it in.
    since: i64,
    /// The opset that removed it.
    until: i64,
}

#[derive(Default)]
pub struct Table(IndexMap<&'static str, Mapping, FxBuildHasher>);

impl Table {
    pub fn of(families: &[fn(&mut Self)]) -> Self {
        let mut table = Self::default();
        families.iter().for_each(|declare| declare(&mut table));
        table
    }

    /// An op that this rule reads.
    pub fn op(&mut self, name: &'static str, read: Rule) -> &mut Mapping {
        debug_assert!(!self.0.contains_key(name), "{name} is declared twice");
        self.0.entry(name).or_insert(Mapping { read, writers: Vec::new(), since: USUAL_OPSET, until: i64::MAX })
    }

    /// An op with the operands and the results of a composite, both ways.
    pub fn alike<Op: Spelt>(&mut self, name: &'static str) -> &mut Mapping {
        self.op(name, |n| n.call(Op::read(n)?)).writes_alike::<Op>()
    }

    pub fn names(&self) -> impl Iterator<Item = &'static str> {
        self.0.keys().copied()
    }

    pub fn rule(&self, name: &str, version: i64) -> Option<Rule> {
        self.0.get(name).filter(|mapping| version < mapping.until).map(|mapping| mapping.read)
    }

    pub fn write<'g>(&self, op: &dyn Composite, args: Args<'_, 'g>, types: &[Type]) -> Written<'g> {
        self.0.iter().find_map(|(&name, mapping)| {
            let call = KeptCall { args, types, name, since: mapping.since };
            mapping.writers.iter().find_map(|write| write(op, call))
        })
    }
}

impl Mapping {
    /// Writes a composite as this op. The writer gives `None` for a call that the op cannot express.
    pub fn writes<Op: Composite>(&mut self, write: for<'g> fn(&Op, KeptCall<'_, 'g>) -> Written<'g>) -> &mut Self {
        self.writers.push(Box::new(move |op, call| write(op.downcast()?, call)));
        self
    }

    /// Writes a composite that has this op's operands and results.
    pub fn writes_alike<Op: Spelt>(&mut self) -> &mut Self {
        self.writes(|op: &Op, call| call.finish(call.standard_of(op)))
    }

    pub fn since(&mut self, opset: i64) -> &mut Self {
        self.since = opset;
        self
    }

    pub fn until(&mut self, opset: i64) -> &mut Self {
        self.until = opset;
        self
    }
}
