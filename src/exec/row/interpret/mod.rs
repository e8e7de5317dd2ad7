//! The portable back end: runs each instruction over a tile of elements that stays in the first cache.
//!
//! A tile is a piece of one long line, or several short lines end to end. The loops are plain Rust, which the compiler
//! vectorises once for each instruction set that `pulp` can choose.

mod patch;

use bytemuck::Pod;
use half::{bf16, f16};
use pulp::{Arch, Simd, WithSimd};

use self::patch::Patch;
use super::{Access, Cursor, Elementwise, Id, Inst, Kind, RowOp, RowProgram};
use crate::exec::number::{Float, Number};
use crate::ir::{Binary, Compare, eval};
use crate::tensor::{DType, Element, Scalar};

const TILE: usize = 512;

#[derive(Clone)]
#[repr(align(64))]
struct Tile([u64; TILE]);

/// A thread's working memory.
#[derive(Default)]
pub struct Tiles(Vec<Tile>);

pub struct Interpreter {
    program: RowProgram,
    /// The tile of each instruction. It is never that of an argument.
    homes: Vec<usize>,
    tiles: usize,
    arch: Arch,
}

impl Interpreter {
    pub fn new(program: &RowProgram, arch: Arch) -> Self {
        let last_uses = program.last_uses();
        let is_constant = |id: Id| matches!(program.insts[id].op, RowOp::Constant(_));
        let mut homes = Vec::new();
        let mut free = Vec::new();
        let mut tiles = 0;
        for (id, inst) in program.insts.iter().enumerate() {
            // Constants are filled once for all the tiles of a run, so they share with nothing.
            let reused = if is_constant(id) { None } else { free.pop() };
            homes.push(reused.unwrap_or(tiles));
            tiles += usize::from(reused.is_none());
            for &value in inst.args.iter().chain([&id]) {
                if last_uses[value] == id && !is_constant(value) && !free.contains(&homes[value]) {
                    free.push(homes[value]);
                }
            }
        }
        Self { program: program.clone(), homes, tiles, arch }
    }

    /// # Safety
    /// As for `Kernel::run`.
    pub unsafe fn run(&self, cursors: &[Cursor], lanes: usize, lines: usize, tiles: &mut Tiles) {
        if tiles.0.len() < self.tiles {
            tiles.0.resize(self.tiles, Tile([0; TILE]));
        }
        self.arch.dispatch(Invocation { interpreter: self, cursors, lanes, lines, tiles: &mut tiles.0 });
    }
}

/// One call of `Interpreter::run`, whose contract it carries.
struct Invocation<'a> {
    interpreter: &'a Interpreter,
    cursors: &'a [Cursor],
    lanes: usize,
    lines: usize,
    tiles: &'a mut [Tile],
}

impl WithSimd for Invocation<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, _: S) {
        let Interpreter { program, homes, .. } = self.interpreter;
        let lines_per_tile = (TILE / self.lanes).max(1);
        for line in (0..self.lines).step_by(lines_per_tile) {
            for lane in (0..self.lanes).step_by(TILE) {
                let lanes = TILE.min(self.lanes - lane);
                let lines = lines_per_tile.min(self.lines - line);
                for (inst, &home) in program.insts.iter().zip(homes) {
                    let (before, rest) = self.tiles.split_at_mut(home);
                    let (out, after) = rest.split_first_mut().expect("every home has a tile");
                    let args = Arguments { program, inst, homes, before, after, len: lanes * lines };
                    let patch = |access: Access| {
                        let operand = program.operands[access.operand];
                        let cursor = self.cursors[access.operand];
                        let offset = access.offset + lane as isize * operand.lane + line as isize * cursor.line;
                        let start = cursor.start.wrapping_offset(offset);
                        Patch { start, lane: operand.lane, line: cursor.line, lanes, lines }
                    };
                    // SAFETY: each patch is a part of what the caller of `run` vouched for.
                    unsafe {
                        match inst.op {
                            RowOp::Constant(_) if line + lane > 0 => {}
                            RowOp::Load(access) => patch(access).load(access.dtype, out),
                            RowOp::Store(access) => patch(access).store(access.dtype, &args),
                            RowOp::Accumulate(op, access) => match inst.kind {
                                Kind::F32 if access.dtype == DType::F64 => {
                                    args.map(out, |x: f32| f64::from(x));
                                    patch(access).accumulate::<f64>(op, &out.as_mut()[..args.len]);
                                }
                                Kind::F32 => patch(access).accumulate::<f32>(op, args.get(0)),
                                Kind::F64 => patch(access).accumulate::<f64>(op, args.get(0)),
                                Kind::I32 => patch(access).accumulate_integers::<i32>(op, args.get(0)),
                                Kind::I64 => patch(access).accumulate_integers::<i64>(op, args.get(0)),
                            },
                            RowOp::Prefetch(access) => patch(access).prefetch(),
                            _ => compute(&args, out),
                        }
                    }
                }
            }
        }
    }
}

/// An instruction, and the tiles around its own.
struct Arguments<'a> {
    program: &'a RowProgram,
    inst: &'a Inst,
    homes: &'a [usize],
    before: &'a [Tile],
    after: &'a [Tile],
    len: usize,
}

impl Arguments<'_> {
    #[inline(always)]
    fn get<T: Pod>(&self, position: usize) -> &[T] {
        let home = self.homes[self.inst.args[position]];
        let tile = self.before.get(home).unwrap_or_else(|| &self.after[home - self.before.len() - 1]);
        &bytemuck::cast_slice(&tile.0)[..self.len]
    }

    fn kind(&self, position: usize) -> Kind {
        self.program.insts[self.inst.args[position]].kind
    }

    #[inline(always)]
    fn map<A: Pod, T: Pod>(&self, out: &mut Tile, f: impl Fn(A) -> T) {
        for (out, &a) in out.as_mut().iter_mut().zip(self.get(0)) {
            *out = f(a);
        }
    }

    #[inline(always)]
    fn zip<T: Pod>(&self, out: &mut Tile, f: impl Fn(T, T) -> T) {
        for ((out, &a), &b) in out.as_mut().iter_mut().zip(self.get(0)).zip(self.get(1)) {
            *out = f(a, b);
        }
    }
}

impl Tile {
    #[inline(always)]
    fn as_mut<T: Pod>(&mut self) -> &mut [T] {
        bytemuck::cast_slice_mut(&mut self.0)
    }
}

#[inline(always)]
fn compute(args: &Arguments, out: &mut Tile) {
    let Inst { op, kind, .. } = *args.inst;
    match (op, kind) {
        (RowOp::Constant(bits), Kind::F32 | Kind::I32) => out.as_mut()[..args.len].fill(bits as u32),
        (RowOp::Constant(bits), _) => out.0[..args.len].fill(bits),
        // A whole number of words covers the elements of any kind.
        (RowOp::And | RowOp::Or | RowOp::Xor, _) => {
            let words = Arguments { len: if kind.is_wide() { args.len } else { args.len.div_ceil(2) }, ..*args };
            match op {
                RowOp::And => words.zip(out, |a: u64, b| a & b),
                RowOp::Or => words.zip(out, |a: u64, b| a | b),
                _ => words.zip(out, |a: u64, b| a ^ b),
            }
        }
        (RowOp::Shl, _) => args.zip(out, u32::unbounded_shl),
        (RowOp::Shr, _) => args.zip(out, |a: i32, b| a.unbounded_shr(b as u32)),
        (RowOp::Choose(compare), _) => {
            let mut holds = [false; TILE];
            match args.kind(0) {
                Kind::F32 => test::<f32>(compare, args, &mut holds),
                Kind::F64 => test::<f64>(compare, args, &mut holds),
                Kind::I32 => test::<i32>(compare, args, &mut holds),
                Kind::I64 => test::<i64>(compare, args, &mut holds),
            }
            if kind.is_wide() { blend::<u64>(&holds, args, out) } else { blend::<u32>(&holds, args, out) }
        }
        (RowOp::Convert, _) => match (args.kind(0), kind) {
            (Kind::F32, Kind::I32) => args.map(out, |x: f32| x as i32),
            (Kind::F32, _) => args.map(out, |x: f32| f64::from(x)),
            (Kind::F64, Kind::F32) => args.map(out, |x: f64| x as f32),
            (Kind::F64, Kind::I32) => args.map(out, |x: f64| x as i32),
            (Kind::F64, _) => args.map(out, |x: f64| x as i64),
            (Kind::I32, Kind::F32) => args.map(out, |x: i32| x as f32),
            (Kind::I32, Kind::F64) => args.map(out, |x: i32| f64::from(x)),
            (Kind::I32, _) => args.map(out, |x: i32| i64::from(x)),
            (Kind::I64, Kind::F32) => args.map(out, |x: i64| x as f32),
            (Kind::I64, Kind::I32) => args.map(out, |x: i64| x as i32),
            (Kind::I64, _) => args.map(out, |x: i64| x as f64),
        },
        (RowOp::Narrow(DType::F16), _) => args.map(out, |x| f16::from_f32(x).to_f32()),
        (RowOp::Narrow(DType::BF16), _) => args.map(out, |x| bf16::from_f32(x).to_f32()),
        (RowOp::Narrow(dtype), _) => unreachable!("{dtype} is no half type"),
        // Positions are often divided, and this is ten times quicker than the evaluator.
        (RowOp::Plain(Elementwise::Binary(op @ (Binary::Div | Binary::Rem)), DType::I64), _) => match op {
            Binary::Div => args.zip(out, |a: i64, b| if b == 0 { 0 } else { a.wrapping_div(b) }),
            _ => args.zip(out, |a: i64, b| if b == 0 { a } else { a.wrapping_rem(b) }),
        },
        (RowOp::Plain(op, dtype), _) => plain(op, dtype, args, out),
        (_, Kind::F32) => float::<f32>(args, out),
        (_, Kind::F64) => float::<f64>(args, out),
        (_, Kind::I32) => arithmetic::<i32>(args, out),
        (_, Kind::I64) => arithmetic::<i64>(args, out),
    }
}

#[inline(always)]
fn arithmetic<T: Number>(args: &Arguments, out: &mut Tile) {
    match args.inst.op {
        RowOp::Add => args.zip(out, T::plus),
        RowOp::Sub => args.zip(out, T::minus),
        RowOp::Mul => args.zip(out, T::times),
        RowOp::Greater => args.zip(out, |a: T, b| if a > b { a } else { b }),
        RowOp::Lesser => args.zip(out, |a: T, b| if a < b { a } else { b }),
        op => unreachable!("the builder makes no {op:?} of this kind"),
    }
}

#[inline(always)]
fn float<T: Float>(args: &Arguments, out: &mut Tile) {
    match args.inst.op {
        RowOp::Div => args.zip(out, T::over),
        RowOp::Sqrt => args.map(out, T::root),
        RowOp::Floor => args.map(out, T::round_down),
        RowOp::Round => args.map(out, T::round_to_even),
        RowOp::Scale => args.zip(out, T::scale),
        RowOp::Exponent => args.map(out, T::exponent),
        RowOp::Fma => {
            for (((out, &a), &b), &c) in out.as_mut().iter_mut().zip(args.get(0)).zip(args.get(1)).zip(args.get(2)) {
                *out = T::fma(a, b, c);
            }
        }
        _ => arithmetic::<T>(args, out),
    }
}

#[inline(always)]
fn test<T: Number>(compare: Compare, args: &Arguments, holds: &mut [bool]) {
    #[inline(always)]
    fn each<T: Number>(args: &Arguments, holds: &mut [bool], f: impl Fn(&T, &T) -> bool) {
        for ((holds, a), b) in holds.iter_mut().zip(args.get(0)).zip(args.get(1)) {
            *holds = f(a, b);
        }
    }
    match compare {
        Compare::Eq => each(args, holds, T::eq),
        Compare::Ne => each(args, holds, T::ne),
        Compare::Lt => each(args, holds, T::lt),
        Compare::Le => each(args, holds, T::le),
    }
}

#[inline(always)]
fn blend<T: Pod>(holds: &[bool], args: &Arguments, out: &mut Tile) {
    for (((out, &holds), &then), &otherwise) in
        out.as_mut::<T>().iter_mut().zip(holds).zip(args.get(2)).zip(args.get(3))
    {
        *out = std::hint::select_unpredictable(holds, then, otherwise);
    }
}

#[inline(never)]
fn plain(op: Elementwise, dtype: DType, args: &Arguments, out: &mut Tile) {
    for index in 0..args.len {
        let arg = |position| match Kind::of(dtype) {
            Kind::F32 if dtype == DType::Bool => Scalar::Int(args.get::<f32>(position)[index] as i128),
            Kind::F32 => args.get::<f32>(position)[index].into(),
            Kind::F64 => args.get::<f64>(position)[index].into(),
            Kind::I32 => args.get::<i32>(position)[index].into(),
            Kind::I64 if dtype == DType::U64 => args.get::<u64>(position)[index].into(),
            Kind::I64 => args.get::<i64>(position)[index].into(),
        };
        let result = match op {
            Elementwise::Unary(op) => eval::unary(op, arg(0), dtype).cast(dtype),
            Elementwise::Binary(op) => eval::binary(op, arg(0), arg(1)).cast(dtype),
            Elementwise::Bitwise(op) => eval::bitwise(op, arg(0).into(), arg(1).into()).cast(dtype),
            Elementwise::Cast(to) => arg(0).cast(to),
            Elementwise::Compare(_) | Elementwise::Select => unreachable!("these always have a vector form"),
        };
        match args.inst.kind {
            Kind::F32 => out.as_mut()[index] = f32::from_scalar(result),
            Kind::I32 => out.as_mut()[index] = i32::from_scalar(result),
            kind => out.0[index] = kind.bits(result),
        }
    }
}
