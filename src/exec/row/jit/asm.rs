//! A small assembler over `iced_x86`: labels, a pool of constants, and executable pages.

use iced_x86::{Code, Encoder, IcedError, Instruction, MemoryOperand, Register};
use memmap2::{Mmap, MmapMut};

/// The register that points to the constants.
pub const POOL: Register = Register::RCX;

pub fn zmm(number: u32) -> Register {
    Register::ZMM0 + number
}

pub fn ymm(number: u32) -> Register {
    Register::YMM0 + number
}

pub fn xmm(number: u32) -> Register {
    Register::XMM0 + number
}

#[derive(Clone, Copy)]
pub struct Label(usize);

/// Code so far. A fault is kept until the end, so that emitting needs no checks.
pub struct Asm {
    encoder: Encoder,
    len: usize,
    labels: Vec<usize>,
    /// The end of each jump, and where it goes.
    jumps: Vec<(usize, Label)>,
    pool: Vec<u8>,
    failed: bool,
}

/// Encodes an instruction from its `Code` and operands, with an optional write mask in braces.
macro_rules! emit {
    ($asm:expr, $code:expr $(, $operand:expr)* $(; $mask:expr)?) => {{
        let instruction = emit!(@with $code $(, $operand)*);
        $(let instruction = instruction.map(|instruction| $mask.apply(instruction));)?
        $asm.push(instruction)
    }};
    (@with $code:expr) => { Ok(iced_x86::Instruction::with($code)) };
    (@with $code:expr, $a:expr) => { iced_x86::Instruction::with1($code, $a) };
    (@with $code:expr, $a:expr, $b:expr) => { iced_x86::Instruction::with2($code, $a, $b) };
    (@with $code:expr, $a:expr, $b:expr, $c:expr) => { iced_x86::Instruction::with3($code, $a, $b, $c) };
    (@with $code:expr, $a:expr, $b:expr, $c:expr, $d:expr) => { iced_x86::Instruction::with4($code, $a, $b, $c, $d) };
}
pub(super) use emit;

/// `[base + index * scale + offset]`.
#[derive(Clone, Copy)]
pub struct Address {
    pub base: Register,
    pub index: Register,
    pub scale: u32,
    pub offset: isize,
}

impl Address {
    pub fn new(base: Register, offset: isize) -> Self {
        Self { base, index: Register::None, scale: 1, offset }
    }

    /// The operand this many bytes further on. The encoder refuses an offset beyond 32 bits.
    pub fn plus(self, bytes: isize) -> MemoryOperand {
        let offset = (self.offset + bytes) as i64;
        let size = u32::from(offset != 0);
        MemoryOperand::new(self.base, self.index, self.scale, offset, size, false, Register::None)
    }
}

impl Asm {
    pub fn new() -> Self {
        let encoder = Encoder::new(64);
        Self { encoder, len: 0, labels: Vec::new(), jumps: Vec::new(), pool: Vec::new(), failed: false }
    }

    pub fn push(&mut self, instruction: Result<Instruction, IcedError>) {
        match instruction.and_then(|instruction| self.encoder.encode(&instruction, self.len as u64)) {
            Ok(len) => self.len += len,
            Err(_) => self.failed = true,
        }
    }

    pub fn label(&mut self) -> Label {
        self.labels.push(0);
        Label(self.labels.len() - 1)
    }

    pub fn place(&mut self, label: Label) {
        self.labels[label.0] = self.len;
    }

    /// A jump whose `Code` has a 32-bit distance.
    pub fn jump(&mut self, code: Code, to: Label) {
        self.push(Instruction::with_branch(code, 0));
        self.jumps.push((self.len, to));
    }

    /// Where the pool holds these bytes.
    pub fn constant(&mut self, bytes: &[u8]) -> MemoryOperand {
        let known = self.pool.chunks_exact(bytes.len()).position(|held| held == bytes);
        let offset = known.map(|position| position * bytes.len()).unwrap_or_else(|| {
            self.pool.resize(self.pool.len().next_multiple_of(bytes.len()), 0);
            self.pool.extend(bytes);
            self.pool.len() - bytes.len()
        });
        Address::new(POOL, offset as isize).plus(0)
    }

    /// A constant vector of 32-bit words.
    pub fn words<const COUNT: usize>(&mut self, word: impl Fn(usize) -> u32) -> MemoryOperand {
        self.constant(bytemuck::cast_slice(&std::array::from_fn::<u32, COUNT, _>(word)))
    }

    /// Pages with the code, and the offset of the pool in them. They are never writable and executable at once.
    pub fn finish(mut self) -> Option<(Mmap, usize)> {
        if self.failed {
            return None;
        }
        let mut code = self.encoder.take_buffer();
        for (end, label) in self.jumps {
            let distance = self.labels[label.0] as i32 - end as i32;
            code[end - 4..end].copy_from_slice(&distance.to_le_bytes());
        }
        // A cache line of its own, so that the processor never takes constants for code.
        let pool = code.len().next_multiple_of(64) + 64;
        code.resize(pool, 0);
        code.extend(self.pool);
        let mut pages = MmapMut::map_anon(code.len()).ok()?;
        pages.copy_from_slice(&code);
        Some((pages.make_exec().ok()?, pool))
    }
}
