//! The order in which the interpreter takes a program's instructions, and the tile that each result goes to.

use smallvec::SmallVec;

use super::chain::Chain;
use super::compute::reads_chunks;
use crate::exec::row::{Access, Id, RowOp, RowProgram};
use crate::tensor::DType;

pub enum Turn {
    Single(Value),
    /// With the values that it keeps.
    Chain(Chain, Vec<Value>),
}

pub struct Value {
    pub id: Id,
    /// Its tile, which is never that of an argument.
    pub home: usize,
    /// Whether one chunk is enough: for what only its own chain reads, or else if it is the same throughout.
    pub may_repeat: bool,
    /// Where a chain may write it at once, since it will be stored there.
    pub destination: Option<Access>,
    /// If it is a reduction, the bits that its totals start from.
    pub identity: u64,
}

/// The turns, and the number of tiles. A constant that can repeat has no turn.
pub fn turns(program: &RowProgram) -> (Vec<Turn>, usize) {
    let insts = &program.insts;
    let readers = program.readers();
    let groups = groups(program);
    let mut turn_of = vec![0; insts.len()];
    groups.iter().enumerate().for_each(|(turn, ids)| ids.iter().for_each(|&id| turn_of[id] = turn));
    let last_turn = |id: Id| readers[id].iter().map(|&reader| turn_of[reader]).max().unwrap_or(turn_of[id]);
    let destination = |id: Id| {
        readers[id].iter().find_map(|&reader| match insts[reader].op {
            RowOp::Store(access) if access.dtype == DType::F32 && !program.operands[access.operand].stream => {
                Some(access)
            }
            _ => None,
        })
    };
    // For each tile, the last turn that needs it.
    let mut tiles: Vec<usize> = Vec::new();
    let mut value = |id: Id, may_repeat: bool| {
        let home = tiles.iter().position(|&busy| busy < turn_of[id]).unwrap_or(tiles.len());
        tiles.resize(tiles.len().max(home + 1), 0);
        tiles[home] = last_turn(id);
        let kind = insts[id].kind;
        let identity =
            if let RowOp::Accumulate(op, _) = insts[id].op { kind.bits(op.identity(kind.dtype())) } else { 0 };
        Value { id, home, may_repeat, destination: destination(id), identity }
    };
    let mut turns = Vec::new();
    for ids in &groups {
        let id = ids[0];
        if Chain::takes(program, id) {
            let leaves = |id: Id| last_turn(id) > turn_of[id];
            let chain = Chain::new(program, &readers, ids, leaves);
            let kept = chain.kept().map(|id| value(id, !leaves(id))).collect();
            turns.push(Turn::Chain(chain, kept));
        } else {
            let may_repeat = readers[id].iter().all(|&reader| reads_chunks(insts[reader].op));
            if !(may_repeat && matches!(insts[id].op, RowOp::Constant(_))) {
                turns.push(Turn::Single(value(id, may_repeat)));
            }
        }
    }
    (turns, tiles.len())
}

/// The instructions of each turn. What does not read the chain at hand goes before it and stores go after it, so it stays long.
fn groups(program: &RowProgram) -> Vec<SmallVec<[Id; 1]>> {
    let mut groups = Vec::new();
    let mut chain = SmallVec::new();
    let mut writes = Vec::new();
    for (id, inst) in program.insts.iter().enumerate() {
        if Chain::takes(program, id) {
            chain.push(id);
        } else if matches!(inst.op, RowOp::Store(_) | RowOp::Accumulate(..)) {
            writes.push([id].into());
        } else {
            if inst.args.iter().any(|arg| chain.contains(arg)) {
                groups.push(std::mem::take(&mut chain));
                groups.append(&mut writes);
            }
            groups.push([id].into());
        }
    }
    groups.extend((!chain.is_empty()).then_some(chain));
    groups.append(&mut writes);
    groups
}
