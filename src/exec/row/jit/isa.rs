//! What the JIT needs from an instruction set, and what the encodings of all of them share.

use iced_x86::{Code, MemoryOperand, Register};

use super::asm::{Address, Asm, emit};
use crate::exec::row::{Kind, RowOp};
use crate::ir::{Compare, Reduce};
use crate::tensor::DType;

/// A value in registers, by number. A 64-bit kind takes two, so that every value has the same lanes.
#[derive(Clone, Copy, PartialEq)]
pub struct Vector {
    pub kind: Kind,
    pub halves: [u32; 2],
}

impl Vector {
    pub fn registers(&self) -> &[u32] {
        &self.halves[..if self.kind.is_wide() { 2 } else { 1 }]
    }
}

/// A vector's worth of elements in memory.
#[derive(Clone, Copy)]
pub struct Memory {
    pub address: Address,
    pub dtype: DType,
    /// The bytes from one lane to the next.
    pub stride: isize,
    /// Only the first `PARTIAL` lanes exist.
    pub partial: bool,
    pub stream: bool,
}

impl Memory {
    /// A whole dense vector.
    pub fn whole(address: Address, dtype: DType) -> Self {
        Self { address, dtype, stride: dtype.size() as isize, partial: false, stream: false }
    }
}

/// An instruction set. A result may be in the registers of an argument of its width. `None` means "no encoding",
/// and a load or a store that says so has emitted nothing.
pub trait Isa {
    fn lanes(&self) -> usize;
    /// How many registers are there for values. It keeps the others for itself.
    fn registers(&self) -> u32;
    /// Gets ready for accesses to the first `PARTIAL` lanes.
    fn begin_partial(&self, asm: &mut Asm);
    /// Fills a register with one element of the kind's own dtype.
    fn broadcast(&self, asm: &mut Asm, register: u32, kind: Kind, element: MemoryOperand);
    fn load(&self, asm: &mut Asm, to: Vector, from: Memory) -> Option<()>;
    fn store(&self, asm: &mut Asm, to: Memory, from: Vector) -> Option<()>;
    fn compute(&self, asm: &mut Asm, op: RowOp, to: Vector, args: &[Vector]) -> Option<()>;
    /// Combines `value` into `total`, lane by lane.
    fn accumulate(&self, asm: &mut Asm, op: Reduce, total: Vector, value: Vector, partial: bool) -> Option<()>;
    /// Combines the first `width` lanes into one element in memory. `total` is used up.
    fn reduce_lanes(&self, asm: &mut Asm, op: Reduce, total: Vector, width: usize, into: Address) -> Option<()>;
}

/// The immediate of a comparison instruction, for floats and integers alike.
pub fn predicate(compare: Compare) -> u32 {
    match compare {
        Compare::Eq => 0,
        Compare::Lt => 1,
        Compare::Le => 2,
        Compare::Ne => 4,
    }
}

/// The operation that a reduction repeats, NaN aside.
pub fn combining(op: Reduce) -> RowOp {
    match op {
        Reduce::Sum => RowOp::Add,
        Reduce::Prod => RowOp::Mul,
        Reduce::Max => RowOp::Greater,
        Reduce::Min => RowOp::Lesser,
    }
}

pub fn by_width(kind: Kind, narrow: Code, wide: Code) -> Code {
    if kind.is_wide() { wide } else { narrow }
}

/// `to = a b + c`, from the instruction that overwrites a factor, the one that overwrites the addend, and a copy.
pub fn fused_multiply_add(asm: &mut Asm, [scale, add, copy]: [Code; 3], to: Register, [a, b, c]: [Register; 3]) {
    if to == a || to == b {
        return emit!(asm, scale, to, if to == a { b } else { a }, c);
    }
    if to != c {
        emit!(asm, copy, to, c);
    }
    emit!(asm, add, to, a, b);
}
