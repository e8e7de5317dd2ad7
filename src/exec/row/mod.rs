//! Row programs: straight-line vector code that runs over `lines x lanes` elements of strided operands.
//!
//! A program knows four kinds of number and about twenty operations. `build` and `math` spell every elementwise
//! primitive in those, once. The interpreter and the JIT then give the same bits, but for the order of a reduction.

mod build;
mod interpret;
#[cfg(target_arch = "x86_64")]
mod jit;
mod math;
mod tables;

use std::sync::{Arc, Mutex};

use pulp::Arch;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

pub use build::{Elementwise, RowBuilder};
pub use interpret::Tiles;

use crate::ir::{Compare, Reduce};
use crate::process::fork;
use crate::tensor::{DType, Scalar};

/// How a value is held while it is computed. f16, bf16 and bool (0 or 1) are `F32`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    F32,
    F64,
    /// Every integer that fits.
    I32,
    /// Any other integer. A u64 keeps its bits.
    I64,
}

impl Kind {
    pub fn of(dtype: DType) -> Self {
        match dtype {
            DType::F64 => Self::F64,
            DType::Bool | DType::F16 | DType::BF16 | DType::F32 => Self::F32,
            DType::I8 | DType::U8 | DType::I16 | DType::U16 | DType::I32 => Self::I32,
            DType::U32 | DType::I64 | DType::U64 => Self::I64,
        }
    }

    /// Whether it has 64 bits, and not 32.
    pub fn is_wide(self) -> bool {
        matches!(self, Self::F64 | Self::I64)
    }

    pub fn size(self) -> usize {
        if self.is_wide() { 8 } else { 4 }
    }

    pub fn is_integer(self) -> bool {
        matches!(self, Self::I32 | Self::I64)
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
            Self::I32 => DType::I32,
            Self::I64 => DType::I64,
        }
    }

    /// The float that has these bits.
    pub fn float(self, bits: u64) -> Option<f64> {
        match self {
            Self::F32 => Some(f32::from_bits(bits as u32).into()),
            Self::F64 => Some(f64::from_bits(bits)),
            Self::I32 | Self::I64 => None,
        }
    }

    pub fn bits(self, value: Scalar) -> u64 {
        match (self, value) {
            (Self::F32, _) => (value.to_f64() as f32).to_bits().into(),
            (Self::F64, _) => value.to_f64().to_bits(),
            (Self::I32, _) => (Self::I64.bits(value) as u32).into(),
            (Self::I64, Scalar::Int(value)) => value as u64,
            (Self::I64, Scalar::Float(value)) => value as i64 as u64,
        }
    }
}

/// The position of an instruction, which stands for its result.
pub type Id = usize;

/// A pointer. How far it advances from line to line is given with it, so that one kernel serves every size.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RowOperand {
    /// The bytes from one lane to the next.
    pub lane: isize,
    /// Stores may bypass the cache. All such operands of a program are equally far from a cache line's start.
    pub stream: bool,
}

/// An operand of one call.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Cursor {
    pub start: *mut u8,
    /// The bytes from one line to the next.
    pub line: isize,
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
    /// Of an I32. An amount outside 0 to 31 moves every bit out.
    Shl,
    /// The same, keeping the sign.
    Shr,
    /// `a 2^b`, rounded once, for a whole `b` within twice the range of exponents.
    Scale,
    /// `floor(log2(a))`, for a positive finite `a`.
    Exponent,
    /// `c` if `a` and `b` compare so, else `d`.
    Choose(Compare),
    /// To the instruction's kind. A float goes to an integer only within its range, and to I64 only from F64.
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

/// For each instruction, those that read it, in order and once each.
type Readers = Vec<SmallVec<[Id; 4]>>;

impl RowProgram {
    /// The `width` of lines that are as long as any.
    pub const WIDE: usize = 1024;

    fn readers(&self) -> Readers {
        let mut readers = vec![SmallVec::new(); self.insts.len()];
        for (id, inst) in self.insts.iter().enumerate() {
            for &arg in &inst.args {
                if readers[arg].last() != Some(&id) {
                    readers[arg].push(id);
                }
            }
        }
        readers
    }
}

/// How row programs run.
#[derive(Clone, Copy, Debug)]
pub struct Backend {
    pub arch: Arch,
    /// Whether they are compiled to machine code, where that is possible.
    pub jit: bool,
}

/// The most kernels that are kept for later plans. Each has a page of its own.
const MAX_KERNELS: usize = 4096;

/// The kernels of one executable so far. The layers of a model repeat their programs, and so do its plans.
#[derive(Clone)]
pub struct Kernels {
    pub backend: Backend,
    known: Arc<Mutex<FxHashMap<RowProgram, Arc<Kernel>>>>,
}

impl Kernels {
    pub fn new(backend: Backend) -> Self {
        Self { backend, known: Arc::default() }
    }

    pub fn get(&self, program: RowProgram) -> Arc<Kernel> {
        fork::with_lock(&self.known, |known| {
            if known.len() == MAX_KERNELS {
                known.clear();
            }
            known.entry(program).or_insert_with_key(|program| Kernel::new(program, self.backend)).clone()
        })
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

    /// Runs over one or more lines of one or more lanes. The cursors are used up.
    ///
    /// # Safety
    /// There is a cursor for each operand. Every element that the program accesses through it is initialised, and no
    /// other thread writes it. Those that the program writes are aligned, and no other thread reads them.
    pub unsafe fn run(&self, cursors: &mut [Cursor], lanes: usize, lines: usize, tiles: &mut Tiles) {
        // SAFETY: both have this function's contract.
        unsafe {
            match self {
                Self::Interpreted(interpreter) => interpreter.run(cursors, lanes, lines, tiles),
                #[cfg(target_arch = "x86_64")]
                Self::Compiled(compiled) => compiled.run(cursors, lanes, lines),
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
