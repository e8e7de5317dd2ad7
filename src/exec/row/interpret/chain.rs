//! Runs consecutive instructions on f32 chunk by chunk, with the latest result in registers.
//!
//! A pass over a tile for each would load two vectors and store one for every operation. Here most load one and store none.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use pulp::{Simd, WithSimd};

use super::compute::{CHUNK, Source};
use crate::exec::memory::{self, CACHE_LINE};
use crate::exec::number::{Float, Number};
use crate::exec::row::{Id, Inst, Kind, Readers, RowOp, RowProgram};
use crate::ir::{Compare, Reduce};
use crate::tensor::DType;

/// What happens to the value in registers, `a`. The others are read from their sources.
#[derive(Clone, Copy, PartialEq)]
enum Action {
    Add(Id),
    Sub(Id),
    SubFrom(Id),
    Mul(Id),
    Square,
    Div(Id),
    DivInto(Id),
    /// `a b + c`.
    MulAdd(Id, Id),
    /// `b c + a`.
    AddProduct(Id, Id),
    /// Horner's rule in this value, over a range of the coefficients.
    Polynomial(Id, u32, u32),
    Sqrt,
    Floor,
    Round,
    Greater(Id),
    Lesser(Id),
    /// As those, with `a` in the second place.
    AtLeast(Id),
    AtMost(Id),
    And(Id),
    Or(Id),
    Xor(Id),
    Scale(Id),
    Exponent,
    /// `c` if `a` and `b` compare so, else `d`. As one action, their loads would be hoisted and spilt.
    IfEqual(Id, Id, Id),
    IfLess(Id, Id, Id),
    IfAtMost(Id, Id, Id),

    // The rest leave `a` as it is. Each has the source of its own instruction.
    Store(Id),
    Stream(Id),
    AddTo(Id),
    /// Combines all of `a` into the first vector of its source.
    Total(Reduce, Id),
    /// The same for a sum, with as many f64 there as a vector has lanes.
    WideTotal(Id),
}

/// Fetching and keeping go with an action, since a test costs less than a jump.
#[derive(Clone, Copy)]
struct Link {
    /// What `a` is first set to.
    fetched: Option<Id>,
    action: Action,
    /// The value to whose source `a` is then written.
    kept: Option<Id>,
}

pub struct Chain {
    links: Vec<Link>,
    /// From the highest power down.
    coefficients: Vec<f32>,
    /// Their instructions, with the bytes for each element.
    prefetches: Vec<(Id, usize)>,
}

impl Chain {
    pub fn takes(program: &RowProgram, id: Id) -> bool {
        use RowOp::*;
        let inst = &program.insts[id];
        let is_suited = match inst.op {
            Add | Sub | Mul | Div | Fma | Sqrt | Floor | Round | Greater | Lesser | And | Or | Xor => true,
            Scale | Exponent | Choose(_) => true,
            Constant(_) | Load(_) | Store(_) | Accumulate(..) | Prefetch(_) => false,
            Shl | Shr | Convert | Narrow(_) | Plain(..) => false,
        };
        is_suited && inst.args.iter().all(|&arg| program.insts[arg].kind == Kind::F32)
    }

    /// The chain of these instructions, which keeps those that `leave` it and those that it reads again.
    pub fn new(program: &RowProgram, readers: &Readers, ids: &[Id], leaves: impl Fn(Id) -> bool) -> Self {
        let mut chain = Self { links: Vec::new(), coefficients: Vec::new(), prefetches: Vec::new() };
        let mut is_read = vec![false; program.insts.len()];
        let constant = |id: Id| match program.insts[id].op {
            RowOp::Constant(bits) => Kind::F32.float(bits).map(|value| value as f32),
            _ => None,
        };
        let mut held = None;
        for &id in ids {
            let Inst { op, ref args, .. } = program.insts[id];
            if let RowOp::Prefetch(access) = op {
                chain.prefetches.push((id, program.operands[access.operand].lane as usize));
                continue;
            }
            if let Some(action) = Action::on_memory(program, id) {
                let fetched = Some(args[0]).filter(|&arg| Some(arg) != held);
                is_read[args[0]] |= fetched.is_some();
                chain.links.push(Link { fetched, action, kept: None });
                held = Some(args[0]);
                continue;
            }
            let horner_step = (op == RowOp::Fma).then(|| constant(args[2])).flatten();
            match (horner_step, chain.links.last_mut()) {
                (Some(addend), Some(Link { action: Action::Polynomial(x, _, end), kept, .. }))
                    if *kept == Some(args[0]) && *x == args[1] && readers[args[0]].len() == 1 =>
                {
                    chain.coefficients.push(addend);
                    *end += 1;
                    *kept = Some(id);
                }
                (Some(addend), _) if let Some(highest) = constant(args[0]) => {
                    let start = chain.coefficients.len() as u32;
                    chain.coefficients.extend([highest, addend]);
                    let action = Action::Polynomial(args[1], start, start + 2);
                    chain.links.push(Link { fetched: None, action, kept: Some(id) });
                    is_read[args[1]] = true;
                }
                _ => chain.links.push(Link { kept: Some(id), ..Link::new(op, args, held, &mut is_read) }),
            }
            held = Some(id);
        }
        for link in &mut chain.links {
            link.kept = link.kept.filter(|&id| is_read[id] || leaves(id));
        }
        chain
    }

    /// Whether it can do this instruction on memory, given whole chunks of one line.
    pub fn takes_on_lines(program: &RowProgram, id: Id) -> bool {
        matches!(program.insts[id].op, RowOp::Prefetch(_)) || Action::on_memory(program, id).is_some()
    }

    /// The vectors that it keeps in registers. They are no more elements than a source that repeats has.
    pub const fn most_vectors<S: Simd>() -> usize {
        if cfg!(target_arch = "aarch64") && S::F32_LANES > 1 { 16 } else { 8 }
    }

    /// The values that it writes to their sources.
    pub fn kept(&self) -> impl Iterator<Item = Id> {
        self.links.iter().filter_map(|link| link.kept)
    }

    /// # Safety
    /// The source of each value that it reads or keeps has so many chunks of f32, or one that repeats. Those that it keeps
    /// are writable, and overlap no other. So are those of its stores and its totals. There is a source for each instruction.
    #[inline(never)]
    pub unsafe fn run<S: Simd>(&self, simd: S, sources: &[Source], chunks: usize) {
        simd.vectorize(Run { chain: self, sources, chunks });
    }
}

impl Action {
    fn on_memory(program: &RowProgram, id: Id) -> Option<Self> {
        let Inst { op, kind, .. } = program.insts[id];
        let (RowOp::Store(access) | RowOp::Accumulate(_, access), Kind::F32) = (op, kind) else {
            return None;
        };
        let operand = program.operands[access.operand];
        Some(match (op, access.dtype, operand.lane) {
            (RowOp::Store(_), DType::F32, 4) if operand.stream => Self::Stream(id),
            (RowOp::Store(_), DType::F32, 4) => Self::Store(id),
            (RowOp::Accumulate(Reduce::Sum, _), DType::F32, 4) => Self::AddTo(id),
            (RowOp::Accumulate(op, _), DType::F32, 0) => Self::Total(op, id),
            (RowOp::Accumulate(Reduce::Sum, _), DType::F64, 0) => Self::WideTotal(id),
            _ => return None,
        })
    }
}

impl Link {
    /// The link that follows one which leaves `held` in registers. It marks the values that it reads from their sources.
    fn new(op: RowOp, args: &[Id], held: Option<Id>, is_read: &mut [bool]) -> Self {
        let places = if matches!(op, RowOp::Scale | RowOp::Choose(_)) { 1 } else { args.len() };
        let found = args[..places].iter().position(|&arg| Some(arg) == held);
        let mut read = |position: usize| {
            is_read[args[position]] = true;
            args[position]
        };
        let fetched = found.is_none().then(|| read(0));
        let place = found.unwrap_or(0);
        let other = usize::from(place == 0);
        let action = match (op, place) {
            (RowOp::Add, _) => Action::Add(read(other)),
            (RowOp::Sub, 0) => Action::Sub(read(1)),
            (RowOp::Sub, _) => Action::SubFrom(read(0)),
            (RowOp::Mul, _) if args[0] == args[1] => Action::Square,
            (RowOp::Mul, _) => Action::Mul(read(other)),
            (RowOp::Div, 0) => Action::Div(read(1)),
            (RowOp::Div, _) => Action::DivInto(read(0)),
            (RowOp::Fma, 2) => Action::AddProduct(read(0), read(1)),
            (RowOp::Fma, _) => Action::MulAdd(read(other), read(2)),
            (RowOp::Sqrt, _) => Action::Sqrt,
            (RowOp::Floor, _) => Action::Floor,
            (RowOp::Round, _) => Action::Round,
            (RowOp::Greater, 0) => Action::Greater(read(1)),
            (RowOp::Greater, _) => Action::AtLeast(read(0)),
            (RowOp::Lesser, 0) => Action::Lesser(read(1)),
            (RowOp::Lesser, _) => Action::AtMost(read(0)),
            (RowOp::And, _) => Action::And(read(other)),
            (RowOp::Or, _) => Action::Or(read(other)),
            (RowOp::Xor, _) => Action::Xor(read(other)),
            (RowOp::Scale, _) => Action::Scale(read(1)),
            (RowOp::Exponent, _) => Action::Exponent,
            (RowOp::Choose(Compare::Eq), _) => Action::IfEqual(read(1), read(2), read(3)),
            (RowOp::Choose(Compare::Ne), _) => Action::IfEqual(read(1), read(3), read(2)),
            (RowOp::Choose(Compare::Lt), _) => Action::IfLess(read(1), read(2), read(3)),
            (RowOp::Choose(Compare::Le), _) => Action::IfAtMost(read(1), read(2), read(3)),
            (op, _) => unreachable!("a chain takes no {op:?}"),
        };
        Self { fetched, action, kept: None }
    }
}

/// One call of `Chain::run`, whose contract it carries.
struct Run<'a> {
    chain: &'a Chain,
    sources: &'a [Source],
    chunks: usize,
}

impl WithSimd for Run<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let end = self.chunks * CHUNK * size_of::<f32>();
        if const { 8 * S::F32_LANES > CHUNK } {
            let whole = end - end % (8 * size_of::<S::f32s>());
            self.in_blocks::<S, 8>(simd, 0..whole);
            self.in_blocks::<S, 4>(simd, whole..end);
        } else if const { Chain::most_vectors::<S>() == 16 } {
            self.in_blocks::<S, 16>(simd, 0..end);
        } else {
            self.in_blocks::<S, 8>(simd, 0..end);
        }
    }
}

/// A loop of up to 16 turns, written out. An array stays in registers only if no index is a variable, and the compiler
/// unrolls too late for that when it optimises across crates.
macro_rules! unrolled {
    ($index:ident < $count:expr, $body:block) => {
        unrolled!($index < $count, $body, 0 1 2 3 4 5 6 7);
        #[cfg(target_arch = "aarch64")]
        unrolled!($index < $count, $body, 8 9 10 11 12 13 14 15);
    };
    ($index:ident < $count:expr, $body:block, $($turn:literal)*) => {
        $(if const { $turn < $count } {
            let $index = $turn;
            $body
        })*
    };
}

impl Run<'_> {
    /// These bytes of each source are whole blocks of `VECTORS` vectors.
    #[inline(always)]
    fn in_blocks<S: Simd, const VECTORS: usize>(&self, simd: S, range: Range<usize>) {
        let bytes = VECTORS * size_of::<S::f32s>();
        let zero = simd.splat_f32s(0.0);
        let mut a = [zero; VECTORS];
        // SAFETY: there is a source for each instruction.
        let source = |id: Id| unsafe { *self.sources.get_unchecked(id) };
        for offset in range.step_by(bytes) {
            /// Replaces each vector `$a`. Each other name stands for the same vector of a value.
            macro_rules! each {
                (|$a:pat_param $(, $id:ident)*| $value:expr) => {{
                    $(let $id = source($id).at(offset).cast::<S::f32s>();)*
                    unrolled!(vector < VECTORS, {
                        // SAFETY: the block is within the chunks.
                        $(let $id = unsafe { $id.add(vector).read_unaligned() };)*
                        let $a = a[vector];
                        a[vector] = $value;
                    });
                }};
            }
            /// Runs a statement for each vector `$a`, with `$to` at the same vector of a source.
            macro_rules! write_each {
                ($id:expr, |$a:ident, $to:ident| $statement:expr) => {{
                    let start = source($id).at(offset).cast::<S::f32s>();
                    unrolled!(vector < VECTORS, {
                        let ($a, $to) = (a[vector], start.wrapping_add(vector));
                        // SAFETY: the block is within the chunks, and this source is writable.
                        unsafe { $statement };
                    });
                }};
            }
            /// The vectors combined in pairs, then those in pairs, and so on. The last but one is of them all.
            macro_rules! combined {
                (|$a:ident, $b:ident| $value:expr) => {{
                    let mut parts = a;
                    unrolled!(step < VECTORS - 1, {
                        let ($a, $b) = (parts[2 * step % VECTORS], parts[(2 * step + 1) % VECTORS]);
                        parts[step] = $value;
                    });
                    parts
                }};
            }
            /// Combines them into the first vector of a source.
            macro_rules! total {
                ($id:ident, |$a:ident, $b:ident| $value:expr) => {{
                    let to = source($id).at(0).cast::<S::f32s>();
                    // SAFETY: this source is writable.
                    let ($a, $b) = (unsafe { to.read_unaligned() }, combined!(|$a, $b| $value)[VECTORS - 2]);
                    // SAFETY: as above.
                    unsafe { to.write_unaligned($value) };
                }};
            }
            for &(id, size) in &self.chain.prefetches {
                let start = source(id).at(0).wrapping_add(offset / size_of::<f32>() * size);
                let step = CACHE_LINE / size_of::<f32>() * size;
                (0..bytes.div_ceil(CACHE_LINE)).for_each(|line| memory::prefetch(start.wrapping_add(line * step)));
            }
            for link in &self.chain.links {
                if let Some(b) = link.fetched {
                    each!(|_, b| b);
                }
                match link.action {
                    Action::Add(b) => each!(|a, b| simd.add_f32s(a, b)),
                    Action::Sub(b) => each!(|a, b| simd.sub_f32s(a, b)),
                    Action::SubFrom(b) => each!(|a, b| simd.sub_f32s(b, a)),
                    Action::Mul(b) => each!(|a, b| simd.mul_f32s(a, b)),
                    Action::Square => each!(|a| simd.mul_f32s(a, a)),
                    Action::Div(b) => each!(|a, b| simd.div_f32s(a, b)),
                    Action::DivInto(b) => each!(|a, b| simd.div_f32s(b, a)),
                    Action::MulAdd(b, c) => each!(|a, b, c| simd.mul_add_f32s(a, b, c)),
                    Action::AddProduct(b, c) => each!(|a, b, c| simd.mul_add_f32s(b, c, a)),
                    Action::Polynomial(x, start, end) => {
                        let coefficients = &self.chain.coefficients[start as usize..end as usize];
                        each!(|_| simd.splat_f32s(coefficients[0]));
                        for &coefficient in &coefficients[1..] {
                            each!(|a, x| simd.mul_add_f32s(a, x, simd.splat_f32s(coefficient)));
                        }
                    }
                    Action::Sqrt => each!(|a| simd.sqrt_f32s(a)),
                    Action::Floor => each!(|a| lanewise::<S>(a, a, |a, _| a.round_down())),
                    Action::Round => each!(|a| lanewise::<S>(a, a, |a, _| a.round_to_even())),
                    Action::Greater(b) => each!(|a, b| lanewise::<S>(a, b, greater)),
                    Action::Lesser(b) => each!(|a, b| lanewise::<S>(a, b, lesser)),
                    Action::AtLeast(b) => each!(|a, b| lanewise::<S>(b, a, greater)),
                    Action::AtMost(b) => each!(|a, b| lanewise::<S>(b, a, lesser)),
                    Action::And(b) => each!(|a, b| simd.and_f32s(a, b)),
                    Action::Or(b) => each!(|a, b| simd.or_f32s(a, b)),
                    Action::Xor(b) => each!(|a, b| simd.xor_f32s(a, b)),
                    Action::Scale(b) => each!(|a, b| lanewise::<S>(a, b, Float::scale)),
                    Action::Exponent => each!(|a| lanewise::<S>(a, a, |a, _| a.exponent())),
                    Action::IfEqual(b, c, d) => each!(|a, b, c, d| simd.select_f32s(simd.equal_f32s(a, b), c, d)),
                    Action::IfLess(b, c, d) => each!(|a, b, c, d| simd.select_f32s(simd.less_than_f32s(a, b), c, d)),
                    Action::IfAtMost(b, c, d) => {
                        each!(|a, b, c, d| simd.select_f32s(simd.less_than_or_equal_f32s(a, b), c, d))
                    }
                    Action::Stream(id) if source(id).at(offset).addr().is_multiple_of(memory::STREAMED) => {
                        write_each!(id, |a, to| memory::stream_aligned(to, a));
                    }
                    Action::Store(id) | Action::Stream(id) => write_each!(id, |a, to| to.write_unaligned(a)),
                    Action::AddTo(id) => {
                        write_each!(id, |a, to| to.write_unaligned(simd.add_f32s(to.read_unaligned(), a)))
                    }
                    Action::Total(Reduce::Sum, id) => total!(id, |a, b| simd.add_f32s(a, b)),
                    Action::Total(Reduce::Prod, id) => total!(id, |a, b| simd.mul_f32s(a, b)),
                    Action::Total(Reduce::Max, id) => total!(id, |a, b| lanewise::<S>(a, b, Number::larger)),
                    Action::Total(Reduce::Min, id) => total!(id, |a, b| lanewise::<S>(a, b, Number::smaller)),
                    Action::WideTotal(id) => {
                        // Sums of four in pairs are exact for equal numbers.
                        let parts = combined!(|a, b| simd.add_f32s(a, b));
                        let totals = source(id).at(0).cast::<f64>();
                        for sums in &parts[VECTORS / 2..][..VECTORS / 4] {
                            for (lane, &sum) in cast_slice::<_, f32>(&[*sums]).iter().enumerate() {
                                // SAFETY: this source is writable.
                                unsafe { *totals.add(lane) += f64::from(sum) };
                            }
                        }
                    }
                }
                if let Some(id) = link.kept {
                    write_each!(id, |a, to| to.write_unaligned(a));
                }
            }
        }
    }
}

#[inline(always)]
fn greater(a: f32, b: f32) -> f32 {
    if a > b { a } else { b }
}

#[inline(always)]
fn lesser(a: f32, b: f32) -> f32 {
    if a < b { a } else { b }
}

#[inline(always)]
fn lanewise<S: Simd>(a: S::f32s, b: S::f32s, f: impl Fn(f32, f32) -> f32) -> S::f32s {
    let mut result = [a];
    for (a, &b) in cast_slice_mut::<_, f32>(&mut result).iter_mut().zip(cast_slice(&[b])) {
        *a = f(*a, b);
    }
    result[0]
}
