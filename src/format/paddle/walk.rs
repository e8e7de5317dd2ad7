//! The walk over a program's ops, and into the blocks of `if` and `while`. The JSON decoder bounds how deep those nest.

use std::collections::BTreeMap;

use itertools::Itertools;

use super::liveness::Liveness;
use super::ops::{self, Rule};
use super::program::{Block, Id, Operation, Output};
use super::scope::Scope;
use super::site::Site;
use super::writes::{only_appends, written_outside};
use crate::error::{Error, Result, bail, ensure, error};
use crate::format::flow::{self, Looping, MAX_INNER_NODES, Slot, Slots};
use crate::ir::{Builder, Expr, Values};
use crate::tensor::Tensor;
use crate::values;

/// Whether an op makes up the program's structure or works on arrays, and so has no [`Rule`].
pub fn is_structure(op: &Operation) -> bool {
    let names = ["data", "parameter", "scratch", "fetch", "if", "while", "yield"];
    names.contains(&op.name.as_str()) || ops::array_rule(&op.name).is_some()
}

pub struct Reader<'a, 'g> {
    pub builder: &'g Builder,
    pub scope: Scope<'g>,
    pub liveness: Liveness,
    /// By each op's position.
    pub rules: Vec<Option<Rule>>,
    pub keep: &'a [String],
    pub inputs: BTreeMap<String, Expr<'g>>,
    pub weights: BTreeMap<String, Tensor>,
    /// By column.
    pub outputs: BTreeMap<i64, (String, Expr<'g>)>,
    /// How many ops of blocks have been read.
    pub inner_ops: usize,
}

impl<'g> Reader<'_, 'g> {
    pub fn read(&mut self, ops: &[Operation]) -> Result<()> {
        let builder = self.builder;
        for op in ops {
            builder.begin(op.label(), &op.name);
            let read = self.op(op);
            builder.status().and(read).map_err(|error| builder.blame(error))?;
        }
        Ok(())
    }

    fn op(&mut self, op: &Operation) -> Result<()> {
        match op.name.as_str() {
            "if" => return self.branch(op),
            "while" => return self.repeat(op),
            // It has no value, and only the op that works in it may name it.
            "scratch" => return Ok(()),
            _ => {}
        }
        let site = Site::new(op, self.builder, &self.scope, self.keep);
        let rule = self.rules[op.position];
        if let Some(rule) = rule.is_none().then(|| ops::array_rule(&op.name)).flatten() {
            let results = rule(&site)?;
            site.check_read()?;
            drop(site);
            op.outputs.iter().zip(results).for_each(|(output, result)| self.scope.set_result(output, result));
            return Ok(());
        }
        let results = match (rule, op.name.as_str()) {
            (Some(rule), _) => rule(&site)?,
            (None, "data") => {
                // Its result's type repeats them.
                site.ignore(&["shape", "dtype"]);
                values![*self.inputs.get(&site.attr::<String>("name")?).ok_or_else(misplaced)?]
            }
            (None, "parameter") => {
                let name: String = site.attr("name")?;
                values![self.builder.weight(&name, self.weights.get(&name).ok_or_else(misplaced)?.clone())]
            }
            (None, "fetch") => {
                let column: i64 = site.attr("col")?;
                let output = (site.attr("name")?, site.input(0)?);
                ensure!(self.outputs.insert(column, output).is_none(), "output {column} is given twice");
                Values::new()
            }
            (None, _) => return Err(misplaced()),
        };
        site.check_read()?;
        drop(site);
        self.scope.define(op, results);
        Ok(())
    }

    /// Reads a block with these values set.
    fn block(&mut self, block: &Block, given: &[Id], values: &[Slot<'g>]) -> Result<()> {
        self.inner_ops += 1 + block.ops.len();
        ensure!(self.inner_ops <= MAX_INNER_NODES, "reading its blocks takes over the limit of {MAX_INNER_NODES} ops");
        given.iter().zip(values).for_each(|(&id, value)| self.scope.set(id, value.clone()));
        let ends = block.ops.last().is_some_and(|last| last.name == "yield");
        let origin = self.builder.origin();
        let read = self.read(&block.ops[..block.ops.len() - usize::from(ends)]);
        self.builder.set_origin(origin);
        read
    }

    /// The values of these numbers, but for the first ones that `is_needed` rules out.
    fn slots<'i>(&self, ids: impl IntoIterator<Item = &'i Id>, is_needed: &[bool]) -> Result<Slots<'g>> {
        let slot = |(position, &id): (usize, &Id)| match is_needed.get(position) {
            Some(false) => Ok(Slot::Absent),
            _ => self.scope.slot(id).ok_or_else(|| error!("value {id} is no tensor or array that comes before it")),
        };
        ids.into_iter().enumerate().map(slot).collect()
    }

    /// Defines an op's results, and then the values that its blocks have written.
    fn define(&mut self, op: &Operation, written: &[Id], results: &[Slot<'g>]) -> Result<()> {
        let count = op.outputs.len();
        ensure!(
            results.len() == count + written.len(),
            "its blocks must yield a value for each of its {count} results"
        );
        op.outputs.iter().zip(results).for_each(|(output, result)| self.scope.set_result(output, result.clone()));
        written.iter().zip(&results[count..]).for_each(|(&id, value)| self.scope.set(id, value.clone()));
        Ok(())
    }

    fn branch(&mut self, op: &Operation) -> Result<()> {
        let ([condition], [then, otherwise]) = (&op.inputs[..], &op.blocks[..]) else {
            bail!("it needs a condition and two blocks")
        };
        let written = written_outside(&op.blocks);
        let before = self.slots(&written, &[])?;
        let is_needed = op.outputs.iter().map(|output| self.liveness.is_needed(output.id)).collect_vec();
        let results = flow::branch(self.slots([condition], &[])?[0].tensor()?, |taken| {
            let block = if taken { then } else { otherwise };
            self.block(block, &written, &before)?;
            self.slots(block.yielded().iter().chain(&written), &is_needed)
        })?;
        self.define(op, &written, &results)
    }

    /// The operands are the first condition and the first values of the block's arguments. It yields the next of each.
    fn repeat(&mut self, op: &Operation) -> Result<()> {
        let [body] = &op.blocks[..] else { bail!("it needs one block") };
        let count = body.arguments.len();
        let is_whole = [op.inputs.len(), body.yielded().len(), 1 + op.outputs.len()] == [1 + count; 3];
        ensure!(is_whole, "it must take and yield a condition and a value for each of {count} arguments");
        let written = written_outside(&op.blocks);
        let given = body.arguments.iter().map(|argument| argument.id).chain(written.iter().copied()).collect_vec();
        let firsts = given.iter().zip(&op.inputs[1..]);
        firsts.for_each(|(&argument, &first)| self.scope.share_gradient_flag(first, argument));
        let is_needed =
            |(&argument, result): (&Id, &Output)| [argument, result.id].iter().any(|&id| self.liveness.is_needed(id));
        let is_needed = [true].into_iter().chain(given.iter().zip(&op.outputs).map(is_needed)).collect_vec();

        let mut carried = self.slots(op.inputs.iter().chain(&written), &is_needed)?;
        carried[0] = flow::loop_condition(carried[0].tensor()?);
        let is_appended = |&at: &usize| {
            carried[at].sequence().is_ok() && only_appends(body, given[at - 1], (at <= count).then_some(at))
        };
        let only_appended = (1..carried.len()).filter(is_appended).collect_vec();
        let placeholders = (1..=count).filter(|&at| !self.liveness.is_read(given[at - 1])).collect_vec();
        let looping = Looping {
            conditional: true,
            carried: &carried,
            only_appended: &only_appended,
            placeholders: &placeholders,
            ..Looping::default()
        };
        let results = flow::repeat(self.builder, looping, &mut |_, values, _| {
            self.block(body, &given, &values[1..])?;
            let mut next = self.slots(body.yielded().iter().chain(&written), &is_needed)?;
            next[0] = flow::loop_condition(next[0].tensor()?);
            Ok(next)
        })?;
        self.define(op, &written, &results[1..])
    }
}

fn misplaced() -> Error {
    error!("it cannot stand here")
}
