//! The instructions that no chain takes, in plain Rust that the compiler vectorises once for each instruction set of `pulp`.
//!
//! Loops go by chunks of a fixed length, so they have no remainders. A value that is the same throughout is one chunk that is
//! read again and again, so one loop serves every mixture of tensors and scalars.

use std::hint::select_unpredictable;
use std::ops::{BitAnd, BitOr, BitXor};

use bytemuck::{Pod, cast_slice_mut};
use half::{bf16, f16};

use super::TILE;
use crate::exec::number::{Float, Number};
use crate::exec::row::{Elementwise, Inst, Kind, RowOp, RowProgram};
use crate::ir::{Binary, Compare, eval};
use crate::tensor::{DType, Element, Scalar};

pub const CHUNK: usize = 64;
/// A source that repeats has so many elements, which is the most that a chain takes at once.
pub const REPEATED: usize = 2 * CHUNK;
/// The loops here are unrolled by so many elements.
const UNROLLED: usize = 32;

/// Its extra bytes only keep the tiles from all starting in the same set of the cache.
#[repr(align(64))]
pub struct Tile([u64; TILE + CHUNK / 2]);

impl Tile {
    pub fn new() -> Self {
        Self([0; _])
    }

    #[inline(always)]
    pub fn as_mut<T: Pod>(&mut self) -> &mut [T] {
        cast_slice_mut(&mut self.0)
    }

    #[inline(always)]
    pub fn start(&mut self) -> *mut u8 {
        self.0.as_mut_ptr().cast()
    }
}

/// Room for a source that repeats. It holds one chunk of elements of 64 bits, which no chain reads.
#[repr(align(64))]
pub struct Splat([u64; CHUNK]);

impl Splat {
    pub fn of(bits: u64, kind: Kind) -> Self {
        Self([if kind.is_wide() { bits } else { bits << 32 | bits }; _])
    }

    pub fn writable(&mut self) -> Source {
        Source::repeated(self.0.as_mut_ptr().cast())
    }

    pub fn source(&self) -> Source {
        Source::repeated(self.0.as_ptr().cast_mut().cast())
    }
}

/// Where the elements of a value are.
#[derive(Clone, Copy)]
pub struct Source {
    start: *mut u8,
    /// The bits of an offset that count: none, if the first chunk repeats.
    mask: usize,
}

impl Source {
    pub const NOWHERE: Self = Self::repeated(std::ptr::null_mut());

    #[inline(always)]
    pub const fn dense(start: *mut u8) -> Self {
        Self { start, mask: usize::MAX }
    }

    #[inline(always)]
    pub const fn repeated(start: *mut u8) -> Self {
        Self { start, mask: 0 }
    }

    /// Where the elements are that begin so many bytes into the tile, up to the end of their chunk.
    #[inline(always)]
    pub fn at(self, offset: usize) -> *mut u8 {
        self.start.wrapping_add(offset & self.mask)
    }
}

/// Whether an operation can read a source that repeats.
pub fn reads_chunks(op: RowOp) -> bool {
    !matches!(op, RowOp::Store(_) | RowOp::Accumulate(..) | RowOp::Narrow(_) | RowOp::Plain(..))
}

/// An instruction, with the sources of its arguments for one tile.
pub struct Arguments<'a> {
    pub program: &'a RowProgram,
    pub inst: &'a Inst,
    sources: &'a [Source],
    len: usize,
}

/// Sets each element of `$out` to `$value`, in which each name stands for that element of the argument at its position.
macro_rules! each {
    ($args:expr, $out:expr, |$($name:ident: $T:ty = $position:tt),*| $value:expr) => {{
        $(let $name = $args.source::<$T>($position);)*
        for (part, out) in $args.outputs($out).iter_mut().enumerate() {
            // SAFETY: that of `Arguments::new`, since the outputs end within the last chunk.
            $(let $name = unsafe { &*$name.at(part * size_of::<[$T; UNROLLED]>()).cast::<[$T; UNROLLED]>() };)*
            let mut results = *out;
            for lane in 0..UNROLLED {
                $(let $name = $name[lane];)*
                results[lane] = $value;
            }
            *out = results;
        }
    }};
}

impl<'a> Arguments<'a> {
    /// # Safety
    /// The source of each argument is aligned, and stays as it is. It has `len` elements of the argument's kind, rounded up
    /// to whole chunks, or one chunk if it repeats.
    #[inline(always)]
    pub unsafe fn new(program: &'a RowProgram, inst: &'a Inst, sources: &'a [Source], len: usize) -> Self {
        Self { program, inst, sources, len }
    }

    /// The elements of an argument, which has their width and does not repeat.
    #[inline(always)]
    pub fn get<T: Pod>(&self, position: usize) -> &'a [T] {
        let source = self.source::<T>(position);
        assert!(source.mask != 0, "only what reads chunks is given a source that repeats");
        // SAFETY: that of `new`.
        unsafe { std::slice::from_raw_parts(source.start.cast(), self.len) }
    }

    #[inline(always)]
    fn source<T: Pod>(&self, position: usize) -> Source {
        debug_assert_eq!(size_of::<T>(), self.kind(position).size());
        self.sources[self.inst.args[position]]
    }

    /// Whether the first argument is at this address.
    #[inline(always)]
    pub fn is_at(&self, address: *mut u8) -> bool {
        self.sources[self.inst.args[0]].start == address
    }

    #[inline(always)]
    fn outputs<'t, T: Pod>(&self, out: &'t mut Tile) -> &'t mut [[T; UNROLLED]] {
        &mut out.as_mut().as_chunks_mut().0[..self.len.div_ceil(UNROLLED)]
    }

    #[inline(always)]
    fn kind(&self, position: usize) -> Kind {
        self.program.insts[self.inst.args[position]].kind
    }

    #[inline(always)]
    fn map<A: Pod, T: Pod>(&self, out: &mut Tile, f: impl Fn(A) -> T) {
        each!(self, out, |a: A = 0| f(a));
    }

    #[inline(always)]
    fn zip<T: Pod>(&self, out: &mut Tile, f: impl Fn(T, T) -> T) {
        each!(self, out, |a: T = 0, b: T = 1| f(a, b));
    }

    #[inline(always)]
    pub fn compute(&self, out: &mut Tile) {
        let Inst { op, kind, .. } = *self.inst;
        match (op, kind) {
            (RowOp::Constant(bits), Kind::F32 | Kind::I32) => out.as_mut()[..self.len].fill(bits as u32),
            (RowOp::Constant(bits), _) => out.as_mut()[..self.len].fill(bits),
            (RowOp::And | RowOp::Or | RowOp::Xor, Kind::I32) => self.bitwise::<u32>(out),
            (RowOp::And | RowOp::Or | RowOp::Xor, _) => self.bitwise::<u64>(out),
            (RowOp::Shl, _) => self.zip(out, u32::unbounded_shl),
            (RowOp::Shr, _) => self.zip(out, |a: i32, b| a.unbounded_shr(b as u32)),
            (RowOp::Choose(compare), _) => match self.kind(0) {
                Kind::F32 => self.choose::<f32>(compare, out),
                Kind::F64 => self.choose::<f64>(compare, out),
                Kind::I32 => self.choose::<i32>(compare, out),
                Kind::I64 => self.choose::<i64>(compare, out),
            },
            (RowOp::Convert, _) => match (self.kind(0), kind) {
                (Kind::F32, Kind::I32) => self.map(out, |x: f32| x as i32),
                (Kind::F32, _) => self.map(out, |x: f32| f64::from(x)),
                (Kind::F64, Kind::F32) => self.map(out, |x: f64| x as f32),
                (Kind::F64, Kind::I32) => self.map(out, |x: f64| x as i32),
                (Kind::F64, _) => self.map(out, |x: f64| x as i64),
                (Kind::I32, Kind::F32) => self.map(out, |x: i32| x as f32),
                (Kind::I32, Kind::F64) => self.map(out, |x: i32| f64::from(x)),
                (Kind::I32, _) => self.map(out, |x: i32| i64::from(x)),
                (Kind::I64, Kind::F32) => self.map(out, |x: i64| x as f32),
                (Kind::I64, Kind::I32) => self.map(out, |x: i64| x as i32),
                (Kind::I64, _) => self.map(out, |x: i64| x as f64),
            },
            (RowOp::Narrow(dtype), _) => self.narrow(dtype, out),
            (RowOp::Plain(op, dtype), _) => self.plain(op, dtype, out),
            (_, Kind::F32) => unreachable!("a chain takes {op:?} of f32"),
            (_, Kind::F64) => self.float::<f64>(out),
            (_, Kind::I32) => self.arithmetic::<i32>(out),
            (_, Kind::I64) => self.arithmetic::<i64>(out),
        }
    }

    #[inline(always)]
    fn bitwise<T: Pod + BitAnd<Output = T> + BitOr<Output = T> + BitXor<Output = T>>(&self, out: &mut Tile) {
        match self.inst.op {
            RowOp::And => self.zip(out, T::bitand),
            RowOp::Or => self.zip(out, T::bitor),
            _ => self.zip(out, T::bitxor),
        }
    }

    #[inline(always)]
    fn arithmetic<T: Number>(&self, out: &mut Tile) {
        match self.inst.op {
            RowOp::Add => self.zip(out, T::plus),
            RowOp::Sub => self.zip(out, T::minus),
            RowOp::Mul => self.zip(out, T::times),
            RowOp::Greater => self.zip(out, |a: T, b| if a > b { a } else { b }),
            RowOp::Lesser => self.zip(out, |a: T, b| if a < b { a } else { b }),
            op => unreachable!("the builder makes no {op:?} of this kind"),
        }
    }

    #[inline(always)]
    fn float<T: Float>(&self, out: &mut Tile) {
        match self.inst.op {
            RowOp::Div => self.zip(out, T::over),
            RowOp::Sqrt => self.map(out, T::root),
            RowOp::Floor => self.map(out, T::round_down),
            RowOp::Round => self.map(out, T::round_to_even),
            RowOp::Scale => self.zip(out, T::scale),
            RowOp::Exponent => self.map(out, T::exponent),
            RowOp::Fma => each!(self, out, |a: T = 0, b: T = 1, c: T = 2| a.fma(b, c)),
            _ => self.arithmetic::<T>(out),
        }
    }

    #[inline(always)]
    fn choose<T: Number>(&self, compare: Compare, out: &mut Tile) {
        if self.inst.kind.is_wide() { self.blend::<T, u64>(compare, out) } else { self.blend::<T, u32>(compare, out) }
    }

    #[inline(always)]
    fn blend<T: Number, Bits: Pod>(&self, compare: Compare, out: &mut Tile) {
        match compare {
            Compare::Eq => self.blend_where::<T, Bits>([2, 3], out, |a, b| a == b),
            Compare::Ne => self.blend_where::<T, Bits>([3, 2], out, |a, b| a == b),
            Compare::Lt => self.blend_where::<T, Bits>([2, 3], out, |a, b| a < b),
            Compare::Le => self.blend_where::<T, Bits>([2, 3], out, |a, b| a <= b),
        }
    }

    #[inline(always)]
    fn blend_where<T: Pod, Bits: Pod>(
        &self,
        [first, second]: [usize; 2],
        out: &mut Tile,
        holds: impl Fn(T, T) -> bool,
    ) {
        each!(self, out, |a: T = 0, b: T = 1, then: Bits = first, otherwise: Bits = second| {
            select_unpredictable(holds(a, b), then, otherwise)
        });
    }

    #[inline(never)]
    fn narrow(&self, dtype: DType, out: &mut Tile) {
        let pairs = out.as_mut::<f32>().iter_mut().zip(self.get::<f32>(0));
        match dtype {
            DType::F16 => pairs.for_each(|(out, &x)| *out = f16::from_f32(x).to_f32()),
            DType::BF16 => pairs.for_each(|(out, &x)| *out = bf16::from_f32(x).to_f32()),
            _ => unreachable!("{dtype} is no half type"),
        }
    }

    #[inline(never)]
    fn plain(&self, op: Elementwise, dtype: DType, out: &mut Tile) {
        // Positions are often divided, and this is ten times quicker than the evaluator.
        if let (Elementwise::Binary(op @ (Binary::Div | Binary::Rem)), DType::I64) = (op, dtype) {
            for (out, &a, &b) in itertools::izip!(out.as_mut::<i64>(), self.get::<i64>(0), self.get::<i64>(1)) {
                *out = match op {
                    Binary::Div if b == 0 => 0,
                    Binary::Div => a.wrapping_div(b),
                    _ if b == 0 => a,
                    _ => a.wrapping_rem(b),
                };
            }
            return;
        }
        for index in 0..self.len {
            let arg = |position| match Kind::of(dtype) {
                Kind::F32 if dtype == DType::Bool => Scalar::Int(self.get::<f32>(position)[index] as i128),
                Kind::F32 => self.get::<f32>(position)[index].into(),
                Kind::F64 => self.get::<f64>(position)[index].into(),
                Kind::I32 => self.get::<i32>(position)[index].into(),
                Kind::I64 if dtype == DType::U64 => self.get::<u64>(position)[index].into(),
                Kind::I64 => self.get::<i64>(position)[index].into(),
            };
            let result = match op {
                Elementwise::Unary(op) => eval::unary(op, arg(0), dtype).cast(dtype),
                Elementwise::Binary(op) => eval::binary(op, arg(0), arg(1)).cast(dtype),
                Elementwise::Bitwise(op) => eval::bitwise(op, arg(0).into(), arg(1).into()).cast(dtype),
                Elementwise::Cast(to) => arg(0).cast(to),
                Elementwise::Compare(_) | Elementwise::Select => unreachable!("these always have a vector form"),
            };
            match self.inst.kind {
                Kind::F32 => out.as_mut()[index] = f32::from_scalar(result),
                Kind::I32 => out.as_mut()[index] = i32::from_scalar(result),
                kind => out.0[index] = kind.bits(result),
            }
        }
    }
}
