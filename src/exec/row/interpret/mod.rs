//! The portable back end: runs a program over a tile of elements that stays in the first cache, and then over the next.
//!
//! A tile is a piece of one long line, or several short lines end to end. Dense operands are read and written where they lie.

mod chain;
mod compute;
mod lines;
mod patch;
mod turns;

use pulp::{Arch, Simd, WithSimd};

use self::compute::{Arguments, CHUNK, REPEATED, Source, Splat, Tile};
use self::lines::Lines;
use self::patch::Patch;
use self::turns::{Turn, Value};
use super::{Access, Cursor, Id, Inst, Kind, RowOp, RowProgram};
use crate::tensor::DType;

const TILE: usize = 1024;

/// A thread's working memory.
#[derive(Default)]
pub struct Tiles {
    tiles: Vec<Tile>,
    chunks: Vec<Splat>,
    /// Where each value is for the tile at hand.
    sources: Vec<Source>,
}

pub struct Interpreter {
    program: RowProgram,
    /// It takes the whole chunks of each line, if it can. The turns do the rest.
    lines: Option<Box<Lines>>,
    turns: Vec<Turn>,
    constants: Vec<(Id, Splat)>,
    tiles: usize,
    arch: Arch,
}

impl Interpreter {
    pub fn new(program: &RowProgram, arch: Arch) -> Self {
        let (turns, tiles) = turns::turns(program);
        let constant = |(id, inst): (Id, &Inst)| {
            if let RowOp::Constant(bits) = inst.op { Some((id, Splat::of(bits, inst.kind))) } else { None }
        };
        let constants = program.insts.iter().enumerate().filter_map(constant).collect();
        Self { program: program.clone(), lines: Lines::new(program).map(Box::new), turns, constants, tiles, arch }
    }

    /// # Safety
    /// As for `Kernel::run`.
    pub unsafe fn run(&self, cursors: &[Cursor], lanes: usize, lines: usize, memory: &mut Tiles) {
        memory.tiles.resize_with(self.tiles.max(memory.tiles.len()), Tile::new);
        memory.sources.resize(self.program.insts.len().max(memory.sources.len()), Source::NOWHERE);
        self.constants.iter().for_each(|(id, splat)| memory.sources[*id] = splat.source());
        self.arch.dispatch(Invocation { interpreter: self, cursors, lanes, lines, memory });
    }
}

/// One call of `Interpreter::run`, whose contract it carries.
struct Invocation<'a> {
    interpreter: &'a Interpreter,
    cursors: &'a [Cursor],
    lanes: usize,
    lines: usize,
    memory: &'a mut Tiles,
}

impl WithSimd for Invocation<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let Interpreter { program, turns, .. } = self.interpreter;
        let Tiles { tiles, chunks, sources } = self.memory;
        let mut first = 0;
        if let Some(lines) = self.interpreter.lines.as_ref().filter(|_| self.lanes >= CHUNK) {
            // SAFETY: that of `run`, which has set the constants.
            unsafe { lines.run(simd, self.cursors, [self.lanes / CHUNK, self.lines], sources, chunks) };
            first = self.lanes - self.lanes % CHUNK;
        }
        let rest = self.lanes - first;
        if rest == 0 {
            return;
        }
        let tiles = tiles.as_mut_ptr();
        // Long lines go one by one, so that what is the same along a line is never written out.
        let lines_per_tile = if rest < TILE / 4 { TILE / rest } else { 1 };
        for line in (0..self.lines).step_by(lines_per_tile) {
            let lines = lines_per_tile.min(self.lines - line);
            let mut lane = first;
            while lane < self.lanes {
                let left = TILE.min(self.lanes - lane);
                let lanes = if lines_per_tile == 1 && left > TILE / 2 { left - left % CHUNK } else { left };
                let patch = |access: Access| {
                    let operand = program.operands[access.operand];
                    let cursor = self.cursors[access.operand];
                    let offset = access.offset + lane as isize * operand.lane + line as isize * cursor.line;
                    let start = cursor.start.wrapping_offset(offset);
                    Patch { start, lane: operand.lane, line: cursor.line, lanes, lines }.joined()
                };
                // SAFETY: there is a tile for every home, and no other live value is in it. So each source has the tile's
                // elements, in whole chunks. Each patch is a part of what the caller of `run` vouched for.
                unsafe {
                    for turn in turns {
                        match turn {
                            Turn::Single(value) => {
                                let args = Arguments::new(program, &program.insts[value.id], sources, lanes * lines);
                                sources[value.id] = run_single(value, &args, &mut *tiles.add(value.home), patch);
                            }
                            Turn::Chain(chain, kept) => {
                                for &Value { id, home, may_repeat, destination, .. } in kept {
                                    let tile = (*tiles.add(home)).start();
                                    let direct =
                                        destination.and_then(|access| patch(access).as_source(size_of::<f32>()));
                                    let own = if may_repeat { Source::repeated(tile) } else { Source::dense(tile) };
                                    sources[id] = direct.unwrap_or(own);
                                }
                                chain.run(simd, sources, (lanes * lines).div_ceil(CHUNK));
                            }
                        }
                    }
                }
                lane += lanes;
            }
        }
    }
}

/// Runs one instruction, and gives the source of its result.
///
/// # Safety
/// The patches can be accessed as the instruction says.
#[inline(always)]
unsafe fn run_single(value: &Value, args: &Arguments, out: &mut Tile, patch: impl Fn(Access) -> Patch) -> Source {
    let Inst { op, kind, .. } = *args.inst;
    // SAFETY: the caller's.
    unsafe {
        match op {
            RowOp::Load(access) => {
                let patch = patch(access);
                if patch.lines == 1 && patch.lane == 0 && value.may_repeat {
                    Patch { lanes: REPEATED.min(patch.lanes.next_multiple_of(CHUNK)), ..patch }.load(access.dtype, out);
                    return Source::repeated(out.start());
                }
                match patch.as_source(kind.size()).filter(|_| access.dtype == kind.dtype()) {
                    Some(source) => return source,
                    None => patch.load(access.dtype, out),
                }
            }
            RowOp::Store(access) if args.is_at(patch(access).start) => {}
            RowOp::Store(access) if args.program.operands[access.operand].stream => patch(access).stream(args),
            RowOp::Store(access) => patch(access).store(access.dtype, args),
            RowOp::Accumulate(op, access) => match kind {
                Kind::F32 if access.dtype == DType::F64 => patch(access).add_widened(args.get(0)),
                Kind::F32 => patch(access).accumulate(op, f32::from_bits(value.identity as u32), args.get(0)),
                Kind::F64 => patch(access).accumulate(op, f64::from_bits(value.identity), args.get(0)),
                Kind::I32 => patch(access).accumulate_integers(op, value.identity as i32, args.get(0)),
                Kind::I64 => patch(access).accumulate_integers(op, value.identity as i64, args.get(0)),
            },
            RowOp::Prefetch(access) => patch(access).prefetch(),
            _ => args.compute(out),
        }
    }
    Source::dense(out.start())
}
