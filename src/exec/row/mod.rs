//! Row programs: straight-line vector code that runs over `lines x lanes` elements of strided operands.
//!
//! A program knows three kinds of number and about twenty operations. `build` and `math` spell every elementwise
//! primitive in those, once. The interpreter and the JIT then give the same bits, but for the order of a reduction.

mod build;
mod interpret;
#[cfg(target_arch = "x86_64")]
mod jit;
mod math;
mod tables;

use std::sync::Arc;

use pulp::Arch;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

pub use build::{Elementwise, RowBuilder};
pub use interpret::Tiles;

use crate::ir::{Compare, Reduce};
use crate::tensor::{DType, Scalar};

/// How a value is held while it is computed. f16, bf16 and bool (0 or 1) are `F32`, and every integer is `Int`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    F32,
    F64,
    /// An i64. A u64 keeps its bits.
    Int,
}

impl Kind {
    pub fn of(dtype: DType) -> Self {
        match dtype {
            DType::F64 => Self::F64,
            DType::Bool | DType::F16 | DType::BF16 | DType::F32 => Self::F32,
            DType::I8 | DType::I16 | DType::I32 | DType::I64 => Self::Int,
            DType::U8 | DType::U16 | DType::U32 | DType::U64 => Self::Int,
        }
    }

    /// The kind whose own dtype this is. Code that reads elements by their kind panics on any other.
    pub fn stored_as(dtype: DType) -> Self {
        assert_eq!(Self::of(dtype).dtype(), dtype, "the elements were cast to their kind's own dtype");
        Self::of(dtype)
    }

    /// The element type that is held as it is stored.
    pub fn dtype(self) -> DType {
        match self {
            Self::F32 => DType::F32,
            Self::F64 => DType::F64,
            Self::Int => DType::I64,
        }
    }

    /// The float that has these bits.
    pub fn float(self, bits: u64) -> Option<f64> {
        match self {
            Self::F32 => Some(f32::from_bits(bits as u32).into()),
            Self::F64 => Some(f64::from_bits(bits)),
            Self::Int => None,
        }
    }

    pub fn bits(self, value: Scalar) -> u64 {
        match (self, value) {
            (Self::F32, _) => (value.to_f64() as f32).to_bits().into(),
            (Self::F64, _) => value.to_f64().to_bits(),
            (Self::Int, Scalar::Int(value)) => value as u64,
            (Self::Int, Scalar::Float(value)) => value as i64 as u64,
        }
    }
}

/// The position of an instruction, which stands for its result.
pub type Id = usize;

/// A pointer, and the bytes that it advances from one lane and from one line to the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RowOperand {
    pub lane: isize,
    pub line: isize,
    /// Stores may bypass the cache. All such operands of a program are equally far from a cache line's start.
    pub stream: bool,
}

/// Elements at a fixed number of bytes from an operand.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Access {
    pub operand: usize,
    pub offset: isize,
    pub dtype: DType,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum RowOp {
    Constant(u64),
    Load(Access),
    Store(Access),
    /// Combines the argument into memory, which many lanes or lines may share. Its dtype is the kind's own, but
    /// that a sum of `F32` whose lanes share an element may go to f64. Equal numbers then add up without rounding.
    Accumulate(Reduce, Access),
    /// A hint. The memory need not exist.
    Prefetch(Access),

    Add,
    Sub,
    Mul,
    Div,
    /// `a b + c`, rounded once.
    Fma,
    Sqrt,
    Floor,
    Round,
    /// `a` if `a > b`, else `b`: so `b` if either is NaN.
    Greater,
    /// `a` if `a < b`, else `b`.
    Lesser,
    And,
    Or,
    Xor,
    /// `a 2^b`, rounded once, for a whole `b` within twice the range of exponents.
    Scale,
    /// `floor(log2(a))`, for a positive finite `a`.
    Exponent,
    /// `c` if `a` and `b` compare so, else `d`.
    Choose(Compare),
    /// To the instruction's kind. Only F64 goes to Int, and only within its range.
    Convert,
    /// Rounds an F32 to f16 or bf16.
    Narrow(DType),
    /// A primitive on this dtype that has no vector form. The plain evaluator computes each element.
    Plain(Elementwise, DType),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Inst {
    pub op: RowOp,
    pub kind: Kind,
    pub args: SmallVec<[Id; 4]>,
}

/// Instructions in order. No memory that one of them writes is loaded by another.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct RowProgram {
    pub operands: Vec<RowOperand>,
    pub insts: Vec<Inst>,
    /// A power of two: lines are no longer than this, or else they are too long for their length to matter.
    pub width: usize,
}

impl RowProgram {
    /// The `width` of lines that are as long as any.
    pub const WIDE: usize = 1024;

    /// For each instruction, the last one that reads it.
    fn last_uses(&self) -> Vec<Id> {
        let mut last: Vec<Id> = (0..self.insts.len()).collect();
        for (id, inst) in self.insts.iter().enumerate() {
            inst.args.iter().for_each(|&arg| last[arg] = id);
        }
        last
    }
}

/// How row programs run.
#[derive(Clone, Copy, Debug)]
pub struct Backend {
    pub arch: Arch,
    /// Whether they are compiled to machine code, where that is possible.
    pub jit: bool,
}

/// The kernels of one plan. The layers of a model repeat, and so do their programs.
pub struct KernelCache {
    backend: Backend,
    kernels: FxHashMap<RowProgram, Arc<Kernel>>,
}

impl KernelCache {
    pub fn new(backend: Backend) -> Self {
        Self { backend, kernels: FxHashMap::default() }
    }

    pub fn get(&mut self, program: RowProgram) -> Arc<Kernel> {
        self.kernels.entry(program).or_insert_with_key(|program| Kernel::new(program, self.backend)).clone()
    }
}

/// A program that is ready to run.
pub enum Kernel {
    Interpreted(interpret::Interpreter),
    #[cfg(target_arch = "x86_64")]
    Compiled(jit::Compiled),
}

impl Kernel {
    /// Compiles the program where the back end can, and leaves the rest to the interpreter.
    pub fn new(program: &RowProgram, backend: Backend) -> Arc<Self> {
        if backend.jit {
            #[cfg(target_arch = "x86_64")]
            if let Some(compiled) = jit::compile(program, backend.arch) {
                return Arc::new(Self::Compiled(compiled));
            }
        }
        Arc::new(Self::Interpreted(interpret::Interpreter::new(program, backend.arch)))
    }

    /// Runs over one or more lines of one or more lanes. The pointers are used up.
    ///
    /// # Safety
    /// There is a pointer for each operand. Every element that the program accesses through it is initialised, and no
    /// other thread writes it. Those that the program writes are aligned, and no other thread reads them.
    pub unsafe fn run(&self, pointers: &mut [*mut u8], lanes: usize, lines: usize, tiles: &mut Tiles) {
        // SAFETY: both have this function's contract.
        unsafe {
            match self {
                Self::Interpreted(interpreter) => interpreter.run(pointers, lanes, lines, tiles),
                #[cfg(target_arch = "x86_64")]
                Self::Compiled(compiled) => compiled.run(pointers, lanes, lines),
            }
        }
    }
}

/// Makes this thread's streaming stores visible as ordinary ones are.
pub fn finish_streams() {
    // SAFETY: every x86-64 processor has SSE.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::x86_64::_mm_sfence();
    }
}
