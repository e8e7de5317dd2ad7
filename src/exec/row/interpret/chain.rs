//! Runs consecutive instructions on f32 chunk by chunk, with the latest result in registers.
//!
//! A pass over a tile for each would load two vectors and store one for every operation. Here most load one and store none.

use bytemuck::{cast_slice, cast_slice_mut};
use pulp::{Simd, WithSimd};

use super::compute::{CHUNK, Source};
use crate::exec::number::Float;
use crate::exec::row::{Id, Inst, Kind, RowOp, RowProgram};
use crate::ir::Compare;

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
    /// `c` if `a` and `b` compare so, else `d`.
    Choose(Compare, Id, Id, Id),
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
    pub fn new(program: &RowProgram, ids: &[Id], leaves: impl Fn(Id) -> bool) -> Self {
        let mut chain = Self { links: Vec::new(), coefficients: Vec::new() };
        let mut is_read = vec![false; program.insts.len()];
        let readers = program.readers();
        let constant = |id: Id| match program.insts[id].op {
            RowOp::Constant(bits) => Some(f32::from_bits(bits as u32)),
            _ => None,
        };
        for &id in ids {
            let Inst { op, ref args, .. } = program.insts[id];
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
                (_, last) => {
                    let link = Link::new(op, args, last.and_then(|last| last.kept), &mut is_read);
                    chain.links.push(Link { kept: Some(id), ..link });
                }
            }
        }
        for link in &mut chain.links {
            link.kept = link.kept.filter(|&id| is_read[id] || leaves(id));
        }
        chain
    }

    /// The values that it writes to their sources.
    pub fn kept(&self) -> impl Iterator<Item = Id> {
        self.links.iter().filter_map(|link| link.kept)
    }

    /// # Safety
    /// The source of each value that it reads or keeps has so many chunks of f32, or one that repeats. Those that it keeps
    /// are writable, and overlap no other.
    #[inline(never)]
    pub unsafe fn run<S: Simd>(&self, simd: S, sources: &[Source], chunks: usize) {
        simd.vectorize(Run { chain: self, sources, chunks });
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
            (RowOp::Choose(compare), _) => Action::Choose(compare, read(1), read(2), read(3)),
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
        if const { size_of::<S::f32s>() == 64 } {
            self.in_blocks::<S, 4>(simd);
        } else {
            self.in_blocks::<S, 8>(simd);
        }
    }
}

/// A loop of up to eight turns, written out. An array stays in registers only if no index is a variable, and the compiler
/// unrolls too late for that when it optimises across crates.
macro_rules! unrolled {
    ($index:ident < $count:ident, $body:block) => { unrolled!($index < $count, $body, 0 1 2 3 4 5 6 7) };
    ($index:ident < $count:ident, $body:block, $($turn:literal)*) => {
        $(if const { $turn < $count } {
            let $index = $turn;
            $body
        })*
    };
}

impl Run<'_> {
    /// A block is `VECTORS` vectors, and a chunk is a whole number of blocks.
    #[inline(always)]
    fn in_blocks<S: Simd, const VECTORS: usize>(self, simd: S) {
        let bytes = VECTORS * size_of::<S::f32s>();
        let zero = simd.splat_f32s(0.0);
        let mut a = [zero, zero, zero, zero, zero, zero, zero, zero];
        for offset in (0..self.chunks * CHUNK * size_of::<f32>()).step_by(bytes) {
            /// Replaces each vector `$a`. Each other name stands for the same vector of a value.
            macro_rules! each {
                (|$a:pat_param $(, $id:ident)*| $value:expr) => {{
                    $(let $id = self.sources[$id].at(offset).cast::<S::f32s>();)*
                    unrolled!(vector < VECTORS, {
                        // SAFETY: the block is within the chunks.
                        $(let $id = unsafe { $id.add(vector).read_unaligned() };)*
                        let $a = a[vector];
                        a[vector] = $value;
                    });
                }};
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
                    Action::Greater(b) => each!(|a, b| simd.select_f32s(simd.less_than_f32s(b, a), a, b)),
                    Action::Lesser(b) => each!(|a, b| simd.select_f32s(simd.less_than_f32s(a, b), a, b)),
                    Action::AtLeast(b) => each!(|a, b| simd.select_f32s(simd.less_than_f32s(a, b), b, a)),
                    Action::AtMost(b) => each!(|a, b| simd.select_f32s(simd.less_than_f32s(b, a), b, a)),
                    Action::And(b) => each!(|a, b| simd.and_f32s(a, b)),
                    Action::Or(b) => each!(|a, b| simd.or_f32s(a, b)),
                    Action::Xor(b) => each!(|a, b| simd.xor_f32s(a, b)),
                    Action::Scale(b) => each!(|a, b| lanewise::<S>(a, b, Float::scale)),
                    Action::Exponent => each!(|a| lanewise::<S>(a, a, |a, _| a.exponent())),
                    Action::Choose(compare, b, c, d) => match compare {
                        Compare::Eq => each!(|a, b, c, d| simd.select_f32s(simd.equal_f32s(a, b), c, d)),
                        Compare::Ne => each!(|a, b, c, d| simd.select_f32s(simd.equal_f32s(a, b), d, c)),
                        Compare::Lt => each!(|a, b, c, d| simd.select_f32s(simd.less_than_f32s(a, b), c, d)),
                        Compare::Le => each!(|a, b, c, d| simd.select_f32s(simd.less_than_or_equal_f32s(a, b), c, d)),
                    },
                }
                if let Some(id) = link.kept {
                    let to = self.sources[id].at(offset).cast::<S::f32s>();
                    // SAFETY: the block is within the chunks, and this source is writable.
                    unrolled!(vector < VECTORS, { unsafe { to.add(vector).write_unaligned(a[vector]) } });
                }
            }
        }
    }
}

#[inline(always)]
fn lanewise<S: Simd>(a: S::f32s, b: S::f32s, f: impl Fn(f32, f32) -> f32) -> S::f32s {
    let mut result = [a];
    for (a, &b) in cast_slice_mut::<_, f32>(&mut result).iter_mut().zip(cast_slice(&[b])) {
        *a = f(*a, b);
    }
    result[0]
}
