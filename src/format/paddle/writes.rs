//! Ops that write in place.
//!
//! An array is changed by reference, and a block may change a value from around it. The result of such an op gets the
//! number of what it writes into, so that reading it defines that number anew.

use indexmap::IndexSet;
use rustc_hash::{FxHashMap, FxHashSet};

use super::program::{Block, Id, Operation, with_nested};

/// The operand that an op writes its first result into. Outside blocks, later ops read a tensor by its new number.
fn target(op: &Operation, is_in_block: bool) -> Option<Id> {
    let position = match op.name.as_str() {
        "array_write" | "array_pop" => 0,
        "assign_out" if is_in_block => 1,
        // Its name marks it for its statistics.
        "batch_norm" => return None,
        _ if op.is_in_place && is_in_block => 0,
        _ => return None,
    };
    op.inputs.get(position).copied().filter(|&id| id != 0)
}

pub fn renumber(ops: &mut [Operation]) {
    renumber_in(ops, false, &mut FxHashMap::default());
}

fn renumber_in(ops: &mut [Operation], is_in_block: bool, homes: &mut FxHashMap<Id, Id>) {
    for op in ops {
        op.inputs.iter_mut().for_each(|id| *id = homes.get(id).copied().unwrap_or(*id));
        op.blocks.iter_mut().for_each(|block| renumber_in(&mut block.ops, true, homes));
        op.overwritten = target(op, is_in_block);
        if let (Some(home), Some(result)) = (op.overwritten, op.outputs.first_mut()) {
            homes.insert(std::mem::replace(&mut result.id, home), home);
        }
    }
}

/// The values from around some blocks that they write into.
pub fn written_outside(blocks: &[Block]) -> Vec<Id> {
    let ops = || blocks.iter().flat_map(|block| with_nested(&block.ops));
    let arguments = blocks.iter().chain(ops().flat_map(|op| &op.blocks)).flat_map(|block| &block.arguments);
    let results = ops().flat_map(|op| op.outputs.iter().skip(op.overwritten.iter().count()));
    let own: FxHashSet<Id> = arguments.chain(results).map(|value| value.id).collect();
    let written: IndexSet<Id> = ops().filter_map(|op| op.overwritten).filter(|id| !own.contains(id)).collect();
    written.into_iter().collect()
}

/// Whether a loop's body only appends to an array, and passes it on at this position of its results or at none.
pub fn only_appends(body: &Block, array: Id, passed_on_at: Option<usize>) -> bool {
    let Some((last, ops)) = body.ops.split_last() else { return false };
    let reads = |op: &Operation, id: Id| with_nested(std::slice::from_ref(op)).any(|op| op.inputs.contains(&id));
    let mut users = ops.iter().filter(|op| reads(op, array));
    while let Some(length) = users.next() {
        let appends = |(count, write): (Id, &Operation)| {
            let is_read_once = body.ops.iter().filter(|op| reads(op, count)).count() == 1;
            let is_at_end = matches!(write.inputs[..], [_, item, at] if at == count && item != count);
            length.name == "array_length" && write.name == "array_write" && is_at_end && is_read_once
        };
        if !length.outputs.first().map(|count| count.id).zip(users.next()).is_some_and(appends) {
            return false;
        }
    }
    (0..last.inputs.len()).filter(|&position| last.inputs[position] == array).eq(passed_on_at)
}
