//! The x86-64 back end: turns a row program into one loop nest.
//!
//! This file lays out the loops, and an [`Isa`] encodes each operation. The main loop interleaves several copies of the
//! program, to hide the latency of long polynomials. A program with an operation that has no encoding is left to the interpreter.

mod asm;
mod avx2;
mod avx512;
mod isa;
mod registers;

use std::mem::offset_of;

use iced_x86::Code::*;
use iced_x86::Register::{
    self, R8, R9, R10, R10D, R10L, R10W, R11, R12, R13, R14, R15, RAX, RBP, RBX, RDI, RDX, RSI, RSP,
};
use itertools::Itertools;
use memmap2::Mmap;
use pulp::Arch;
use smallvec::SmallVec;

use self::asm::{Address, Asm, emit};
use self::isa::{Isa, Memory, Vector};
use self::registers::{Registers, SPILL_END};
use super::{Access, Cursor, Id, Inst, Kind, Readers, RowOp, RowProgram};
use crate::exec::memory::CACHE_LINE;
use crate::ir::Reduce;

// The first three are the arguments, and `asm::POOL` is the fourth. RAX is for any short use.
const CURSORS: Register = RDI;
const LANES: Register = RSI;
const LINES: Register = RDX;
const LANE: Register = R8;
/// How many lanes a partial vector has.
const PARTIAL: Register = R9;
/// These hold the first operands' pointers. The rest are read from `CURSORS` at each use.
const HELD: [Register; 7] = [R11, RBX, RBP, R12, R13, R14, R15];

/// The numbers of interleaved copies of a program to try, until one is worth its moves to and from the stack.
const COPIES: [usize; 6] = [8, 6, 4, 3, 2, 1];
/// More copies pay only for more than `LONG_PROGRAM` instructions, on lines that are much longer than they are.
const USUAL_COPIES: usize = 4;
const LONG_PROGRAM: usize = 24;
const REGISTERS_PER_COPY: usize = 4;
/// The running totals of all the reductions of a long program. Its copies share them.
const SHARED_TOTALS: usize = 2;
/// The most copies that are added in f32 before they are widened.
const WIDENED_TOGETHER: usize = 4;

type Entry = unsafe extern "sysv64" fn(cursors: *mut Cursor, lanes: usize, lines: usize, pool: *const u8);

pub struct Compiled {
    pages: Mmap,
    pool: usize,
}

impl Compiled {
    /// # Safety
    /// As for `Kernel::run`.
    pub unsafe fn run(&self, cursors: &mut [Cursor], lanes: usize, lines: usize) {
        let start = self.pages.as_ptr();
        // SAFETY: the pages start with a function of this type, in an instruction set that `pulp` has detected. It
        // touches only the cursors, its pool, and the elements that the program names: partial vectors are masked.
        unsafe {
            std::mem::transmute::<*const u8, Entry>(start)(cursors.as_mut_ptr(), lanes, lines, start.add(self.pool))
        }
    }
}

pub fn compile(program: &RowProgram, arch: Arch) -> Option<Compiled> {
    let isa: &dyn Isa = match arch {
        // Only AVX2 has encodings for I32.
        Arch::V4(_) if program.insts.iter().all(|inst| inst.kind != Kind::I32) => &avx512::Avx512,
        Arch::V3(_) | Arch::V4(_) if is_x86_feature_detected!("f16c") => &avx2::Avx2,
        _ => return None,
    };
    let most = if program.insts.len() > LONG_PROGRAM && program.width == RowProgram::WIDE {
        (isa.registers() as usize).div_ceil(REGISTERS_PER_COPY)
    } else {
        (program.width / isa.lanes() / 2).clamp(1, USUAL_COPIES)
    };
    let mut choices = COPIES.into_iter().filter(|&copies| copies <= most);
    let asm = choices.find_map(|copies| Emitter::new(program, isa).function(copies))?;
    asm.finish().map(|(pages, pool)| Compiled { pages, pool })
}

type Vectors = SmallVec<[Vector; 4]>;

struct Emitter<'a> {
    program: &'a RowProgram,
    isa: &'a dyn Isa,
    asm: Asm,
    registers: Registers<'a>,
    readers: Readers,
    /// The running totals of each reduction along the lanes.
    totals: Vec<Vectors>,
}

impl<'a> Emitter<'a> {
    fn new(program: &'a RowProgram, isa: &'a dyn Isa) -> Self {
        let totals = vec![Vectors::new(); program.insts.len()];
        Self { program, isa, asm: Asm::new(), registers: Registers::new(isa), readers: program.readers(), totals }
    }

    fn function(mut self, copies: usize) -> Option<Asm> {
        let operands = &self.program.operands;
        let held = &HELD[..operands.len().min(HELD.len())];
        let saved = held.get(1..).unwrap_or_default();
        saved.iter().for_each(|&register| emit!(self.asm, Push_r64, register));
        let callers_stack = Address::new(RSP, SPILL_END).plus(0);
        emit!(self.asm, Mov_r64_rm64, RAX, RSP);
        emit!(self.asm, Sub_rm64_imm32, RSP, SPILL_END as i32 + 8);
        emit!(self.asm, And_rm64_imm32, RSP, -(CACHE_LINE as i32));
        emit!(self.asm, Mov_rm64_r64, callers_stack, RAX);
        for (operand, &register) in held.iter().enumerate() {
            emit!(self.asm, Mov_r64_rm64, register, slot(operand));
        }
        let next_line = self.asm.label();
        self.asm.place(next_line);
        self.line(copies)?;
        for operand in 0..operands.len() {
            match HELD.get(operand) {
                Some(&register) => emit!(self.asm, Add_r64_rm64, register, cursor(operand, offset_of!(Cursor, line))),
                None => {
                    emit!(self.asm, Mov_r64_rm64, RAX, cursor(operand, offset_of!(Cursor, line)));
                    emit!(self.asm, Add_rm64_r64, slot(operand), RAX);
                }
            }
        }
        emit!(self.asm, Dec_rm64, LINES);
        self.asm.jump(Jne_rel32_64, next_line);
        emit!(self.asm, Mov_r64_rm64, RSP, callers_stack);
        saved.iter().rev().for_each(|&register| emit!(self.asm, Pop_r64, register));
        emit!(self.asm, VEX_Vzeroupper);
        emit!(self.asm, Retnq);
        Some(self.asm)
    }

    fn line(&mut self, copies: usize) -> Option<()> {
        let reductions: Vec<_> = (self.program.insts.iter().enumerate())
            .filter_map(|(id, inst)| match inst.op {
                RowOp::Accumulate(op, access) if self.program.operands[access.operand].lane == 0 => {
                    Some((id, op, access))
                }
                _ => None,
            })
            .collect();
        let is_long = self.program.insts.len() > LONG_PROGRAM;
        for &(id, op, access) in &reductions {
            let kind = Kind::of(access.dtype);
            let totals = match self.is_widening_sum(id) {
                true => 1,
                false if is_long => (SHARED_TOTALS / reductions.len()).clamp(1, copies),
                false => copies,
            };
            self.totals[id] = (0..totals).map(|_| self.allot(kind)).collect::<Option<_>>()?;
            for register in self.totals[id].clone().iter().flat_map(Vector::registers) {
                self.constant(*register, kind, kind.bits(op.identity(access.dtype)));
            }
        }
        self.vectors(copies)?;
        for (id, op, access) in reductions {
            let totals = self.totals[id].clone();
            for from in (1..totals.len()).rev() {
                self.isa.accumulate(&mut self.asm, op, totals[from / 2], totals[from], false)?;
            }
            let into = self.memory(access, 0, false).address;
            self.isa.reduce_lanes(&mut self.asm, op, totals[0], self.program.width, into)?;
        }
        Some(())
    }

    /// The loops over a line: whole vectors, then a partial one. Streaming stores must be aligned, so a program that
    /// has them starts with a partial vector too.
    fn vectors(&mut self, copies: usize) -> Option<()> {
        let [whole, partial, done] = [(); 3].map(|()| self.asm.label());
        emit!(self.asm, Xor_r64_rm64, LANE, LANE);
        let stream = self.program.insts.iter().find_map(|inst| match inst.op {
            RowOp::Store(access) if self.program.operands[access.operand].stream => Some(access),
            _ => None,
        });
        if let Some(access) = stream {
            let address = self.memory(access, 0, false).address;
            emit!(self.asm, Lea_r64_m, PARTIAL, address.plus(0));
            emit!(self.asm, Neg_rm64, PARTIAL);
            emit!(self.asm, And_rm64_imm32, PARTIAL, 4 * self.isa.lanes() as i32 - 1);
            emit!(self.asm, Shr_rm64_imm8, PARTIAL, access.dtype.size().ilog2());
            emit!(self.asm, Cmp_r64_rm64, PARTIAL, LANES);
            emit!(self.asm, Cmova_r64_rm64, PARTIAL, LANES);
            emit!(self.asm, Test_rm64_r64, PARTIAL, PARTIAL);
            self.asm.jump(Jne_rel32_64, partial);
        }
        self.asm.place(whole);
        if copies > 1 {
            self.whole_vectors(copies)?;
            // Only a long program has the time for moves.
            let insts = self.program.insts.len();
            if self.registers.moves > if insts > LONG_PROGRAM { copies * insts / 2 } else { 0 } {
                return None;
            }
        }
        self.whole_vectors(1)?;
        emit!(self.asm, Mov_r64_rm64, PARTIAL, LANES);
        emit!(self.asm, Sub_r64_rm64, PARTIAL, LANE);
        self.asm.jump(Je_rel32_64, done);
        self.asm.place(partial);
        self.isa.begin_partial(&mut self.asm);
        self.body(1, true)?;
        if stream.is_some() {
            emit!(self.asm, Add_r64_rm64, LANE, PARTIAL);
            emit!(self.asm, Cmp_r64_rm64, LANE, LANES);
            self.asm.jump(Jb_rel32_64, whole);
        }
        self.asm.place(done);
        Some(())
    }

    fn whole_vectors(&mut self, copies: usize) -> Option<()> {
        let step = copies * self.isa.lanes();
        let [again, done] = [(); 2].map(|()| self.asm.label());
        let compare_end = |asm: &mut Asm| {
            emit!(asm, Lea_r64_m, RAX, Address::new(LANE, step as isize).plus(0));
            emit!(asm, Cmp_r64_rm64, RAX, LANES);
        };
        compare_end(&mut self.asm);
        self.asm.jump(Ja_rel32_64, done);
        self.asm.place(again);
        self.body(copies, false)?;
        emit!(self.asm, Add_rm64_imm32, LANE, step as i32);
        compare_end(&mut self.asm);
        self.asm.jump(Jbe_rel32_64, again);
        self.asm.place(done);
        Some(())
    }

    fn body(&mut self, copies: usize, partial: bool) -> Option<()> {
        for (id, inst) in self.program.insts.iter().enumerate() {
            if self.is_uniform(id) {
                continue;
            }
            let mut uniform = SmallVec::<[(Id, Vector); 4]>::new();
            for &arg in inst.args.iter().unique() {
                if self.is_uniform(arg) {
                    uniform.push((arg, self.broadcast(arg)?));
                }
            }
            let read = |emitter: &mut Self, arg: Id, copy: usize| match uniform.iter().find(|(id, _)| *id == arg) {
                Some(&(_, vector)) => Some(vector),
                None => emitter.registers.read(&mut emitter.asm, (arg, copy)),
            };
            let together = if self.is_widening_sum(id) { 1 << copies.min(WIDENED_TOGETHER).ilog2() } else { 1 };
            for first in (0..copies).step_by(together) {
                let turns = (first..copies.min(first + together)).cartesian_product(&inst.args);
                let args: Vectors = turns.map(|(copy, &arg)| read(self, arg, copy)).collect::<Option<_>>()?;
                match self.is_widening_sum(id) {
                    true => self.widening_sum(id, &args, partial)?,
                    false => self.instruction(id, first, &args, partial)?,
                }
                self.registers.finish_reading();
            }
            uniform.into_iter().for_each(|(_, vector)| self.registers.release(vector));
        }
        Some(())
    }

    fn is_widening_sum(&self, id: Id) -> bool {
        let Inst { op, kind, .. } = self.program.insts[id];
        matches!(op, RowOp::Accumulate(_, access) if Kind::of(access.dtype) != kind)
    }

    /// Adds some copies of an f32 to one f64 total. Widening costs several instructions, so the copies are first added
    /// in pairs, and those in pairs: that is exact for equal numbers.
    fn widening_sum(&mut self, id: Id, copies: &[Vector], partial: bool) -> Option<()> {
        let narrow = self.allot(Kind::F32)?;
        let sum = self.add_in_pairs(copies, narrow)?;
        let wide = self.allot(Kind::F64)?;
        self.isa.compute(&mut self.asm, RowOp::Convert, wide, &[sum])?;
        self.isa.accumulate(&mut self.asm, Reduce::Sum, self.totals[id][0], wide, partial)?;
        self.release(wide);
        self.release(narrow);
        Some(())
    }

    /// The sum of a power of two of vectors: in `to`, unless there is just one.
    fn add_in_pairs(&mut self, vectors: &[Vector], to: Vector) -> Option<Vector> {
        if let [only] = *vectors {
            return Some(only);
        }
        let (low, high) = vectors.split_at(vectors.len() / 2);
        let low = self.add_in_pairs(low, to)?;
        let spare = self.allot(Kind::F32)?;
        let high = self.add_in_pairs(high, spare)?;
        self.isa.compute(&mut self.asm, RowOp::Add, to, &[low, high])?;
        self.release(spare);
        Some(to)
    }

    /// One copy of an instruction. Its result may take over the registers of an argument that dies here.
    fn instruction(&mut self, id: Id, copy: usize, args: &[Vector], partial: bool) -> Option<()> {
        let Inst { op, kind, .. } = self.program.insts[id];
        match op {
            RowOp::Prefetch(_) if partial => {}
            RowOp::Prefetch(access) => {
                let Memory { address, stride, .. } = self.memory(access, copy, false);
                let bytes = stride * self.isa.lanes() as isize;
                for offset in (0..bytes)
                    .step_by(CACHE_LINE)
                    .filter(|offset| (copy as isize * bytes + offset) % CACHE_LINE as isize == 0)
                {
                    emit!(self.asm, Prefetcht1_m8, address.plus(offset));
                }
            }
            RowOp::Store(access) => self.store(access, copy, partial, args[0])?,
            RowOp::Accumulate(op, access) if self.program.operands[access.operand].lane == 0 => {
                let total = self.totals[id][copy % self.totals[id].len()];
                self.isa.accumulate(&mut self.asm, op, total, args[0], partial)?;
            }
            RowOp::Accumulate(op, access) => {
                let total = self.load(access, copy, partial)?;
                self.isa.accumulate(&mut self.asm, op, total, args[0], false)?;
                self.store(access, copy, partial, total)?;
                self.release(total);
            }
            RowOp::Load(access) => {
                let to = self.load(access, copy, partial)?;
                self.registers.define((id, copy), to, &self.readers[id]);
            }
            _ => {
                let to = self.registers.inherit(kind).or_else(|| self.allot(kind))?;
                self.isa.compute(&mut self.asm, op, to, args)?;
                self.registers.define((id, copy), to, &self.readers[id]);
            }
        }
        Some(())
    }

    fn load(&mut self, access: Access, copy: usize, partial: bool) -> Option<Vector> {
        let to = self.allot(Kind::of(access.dtype))?;
        let memory = self.memory(access, copy, partial);
        if self.isa.load(&mut self.asm, to, memory).is_none() {
            self.copy_elements(staged(memory), memory, partial);
            self.isa.load(&mut self.asm, to, staged(memory))?;
        }
        Some(to)
    }

    fn store(&mut self, access: Access, copy: usize, partial: bool, from: Vector) -> Option<()> {
        let memory = self.memory(access, copy, partial);
        if self.isa.store(&mut self.asm, memory, from).is_none() {
            self.isa.store(&mut self.asm, staged(memory), from)?;
            self.copy_elements(memory, staged(memory), partial);
        }
        Some(())
    }

    /// Copies a vector's elements one by one, for the strides and masks that an instruction set lacks.
    fn copy_elements(&mut self, to: Memory, from: Memory, partial: bool) {
        let (read, wide, write, narrow) = match to.dtype.size() {
            1 => (Movzx_r32_rm8, R10D, Mov_rm8_r8, R10L),
            2 => (Movzx_r32_rm16, R10D, Mov_rm16_r16, R10W),
            4 => (Mov_r32_rm32, R10D, Mov_rm32_r32, R10D),
            8 => (Mov_r64_rm64, R10, Mov_rm64_r64, R10),
            size => unreachable!("no dtype has {size} bytes"),
        };
        let done = self.asm.label();
        for lane in 0..self.isa.lanes() as isize {
            if partial {
                emit!(self.asm, Cmp_rm64_imm8, PARTIAL, lane as i32);
                self.asm.jump(Je_rel32_64, done);
            }
            emit!(self.asm, read, wide, from.address.plus(lane * from.stride));
            emit!(self.asm, write, to.address.plus(lane * to.stride), narrow);
        }
        self.asm.place(done);
    }

    /// Whether one load gives a value to every lane of every copy. Such a value is loaded anew at each use, which is
    /// nearly free and keeps no register.
    fn is_uniform(&self, id: Id) -> bool {
        let Inst { op, kind, .. } = self.program.insts[id];
        match op {
            RowOp::Constant(_) => true,
            RowOp::Load(access) => self.program.operands[access.operand].lane == 0 && access.dtype == kind.dtype(),
            _ => false,
        }
    }

    fn broadcast(&mut self, id: Id) -> Option<Vector> {
        let Inst { op, kind, .. } = self.program.insts[id];
        let register = self.allot(Kind::F32)?.halves[0];
        match op {
            RowOp::Constant(bits) => self.constant(register, kind, bits),
            RowOp::Load(access) => {
                let address = self.memory(access, 0, false).address;
                self.isa.broadcast(&mut self.asm, register, kind, address.plus(0));
            }
            _ => unreachable!("only constants and loads are uniform"),
        }
        Some(Vector { kind, halves: [register; 2] })
    }

    fn constant(&mut self, register: u32, kind: Kind, bits: u64) {
        let element = self.asm.constant(&bits.to_le_bytes());
        self.isa.broadcast(&mut self.asm, register, kind, element);
    }

    /// Where one copy's elements are. The address may use RAX.
    fn memory(&mut self, access: Access, copy: usize, partial: bool) -> Memory {
        let operand = self.program.operands[access.operand];
        let held = HELD.get(access.operand).copied();
        let offset = access.offset + (copy * self.isa.lanes()) as isize * operand.lane;
        let mut address = Address::new(held.unwrap_or(RAX), offset);
        let is_dense = operand.lane == access.dtype.size() as isize;
        if is_dense || operand.lane == 0 {
            if held.is_none() {
                emit!(self.asm, Mov_r64_rm64, RAX, slot(access.operand));
            }
            if is_dense {
                (address.index, address.scale) = (LANE, operand.lane as u32);
            }
        } else {
            let stride = self.asm.constant(&(operand.lane as i64).to_le_bytes());
            emit!(self.asm, Mov_r64_rm64, RAX, LANE);
            emit!(self.asm, Imul_r64_rm64, RAX, stride);
            match held {
                Some(pointer) => emit!(self.asm, Add_r64_rm64, RAX, pointer),
                None => emit!(self.asm, Add_r64_rm64, RAX, slot(access.operand)),
            }
            address.base = RAX;
        }
        Memory { address, dtype: access.dtype, stride: operand.lane, partial, stream: operand.stream && !partial }
    }

    fn allot(&mut self, kind: Kind) -> Option<Vector> {
        self.registers.allot(&mut self.asm, kind)
    }

    fn release(&mut self, vector: Vector) {
        self.registers.release(vector);
    }
}

/// The same elements side by side, at the start of the stack frame. R10 takes them there and back.
fn staged(memory: Memory) -> Memory {
    Memory::whole(Address::new(RSP, 0), memory.dtype)
}

/// Where the caller keeps an operand's pointer.
fn slot(operand: usize) -> iced_x86::MemoryOperand {
    cursor(operand, offset_of!(Cursor, start))
}

fn cursor(operand: usize, field: usize) -> iced_x86::MemoryOperand {
    Address::new(CURSORS, (operand * size_of::<Cursor>() + field) as isize).plus(0)
}
