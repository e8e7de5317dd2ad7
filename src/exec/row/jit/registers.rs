//! Allots the vector registers of a loop's body. When they run out, the value that is needed last goes to the stack.

use iced_x86::Register::RSP;
use smallvec::SmallVec;

use super::asm::{Address, Asm};
use super::isa::{Isa, Memory, Vector};
use crate::exec::row::{Id, Kind};
use crate::tensor::DType;

/// The part of the stack that holds such values. A frame within one page needs no probes.
pub const SPILL_START: isize = 128;
pub const SPILL_END: isize = 3968;

/// An instruction and one of its copies. They are emitted in this order.
pub type Turn = (Id, usize);

pub struct Registers<'a> {
    isa: &'a dyn Isa,
    /// As bits.
    free: u32,
    free_slots: Vec<isize>,
    live: Vec<Live>,
    /// How many stores and loads the stack has cost.
    pub moves: usize,
}

/// The result of a turn, which is in registers, or on the stack, or both.
struct Live {
    turn: Turn,
    kind: Kind,
    vector: Option<Vector>,
    slots: SmallVec<[isize; 2]>,
    /// The instructions that will still read it, the next one last.
    readers: SmallVec<[Id; 4]>,
    /// Whether the turn at hand reads it.
    is_pinned: bool,
}

impl<'a> Registers<'a> {
    pub fn new(isa: &'a dyn Isa) -> Self {
        let free_slots = (SPILL_START..SPILL_END).step_by(isa.lanes() * size_of::<f32>()).rev().collect();
        Self { isa, free: (1 << isa.registers()) - 1, free_slots, live: Vec::new(), moves: 0 }
    }

    /// Registers that are the caller's until it releases them, or defines a value in them.
    pub fn allot(&mut self, asm: &mut Asm, kind: Kind) -> Option<Vector> {
        let mut vector = Vector { kind, halves: [0; 2] };
        for half in 0..vector.registers().len() {
            if self.free == 0 {
                self.evict(asm)?;
            }
            vector.halves[half] = self.free.trailing_zeros();
            self.free &= self.free - 1;
        }
        Some(vector)
    }

    pub fn release(&mut self, vector: Vector) {
        vector.registers().iter().for_each(|register| self.free |= 1 << register);
    }

    /// `readers` are in order.
    pub fn define(&mut self, turn: Turn, vector: Vector, readers: &[Id]) {
        let readers = readers.iter().rev().copied().collect();
        let slots = SmallVec::new();
        self.live.push(Live { turn, kind: vector.kind, vector: Some(vector), slots, readers, is_pinned: false });
    }

    /// The registers of a value, where it stays until `finish_reading`.
    pub fn read(&mut self, asm: &mut Asm, turn: Turn) -> Option<Vector> {
        let position = self.live.iter().position(|live| live.turn == turn).expect("a value lives until it is read");
        self.live[position].is_pinned = true;
        if self.live[position].vector.is_none() {
            let vector = self.allot(asm, self.live[position].kind)?;
            for (&register, &slot) in vector.registers().iter().zip(&self.live[position].slots) {
                self.isa.load(asm, single(register), on_stack(slot))?;
                self.moves += 1;
            }
            self.live[position].vector = Some(vector);
        }
        self.live[position].vector
    }

    /// Takes over the registers of a value that is being read for the last time, if one has this kind's width.
    pub fn inherit(&mut self, kind: Kind) -> Option<Vector> {
        let suits =
            |live: &&mut Live| live.is_pinned && live.readers.len() == 1 && live.kind.is_wide() == kind.is_wide();
        self.live.iter_mut().find(suits)?.vector.take().map(|vector| Vector { kind, ..vector })
    }

    pub fn finish_reading(&mut self) {
        for live in self.live.iter_mut().filter(|live| live.is_pinned) {
            live.is_pinned = false;
            live.readers.pop();
        }
        while let Some(position) = self.live.iter().position(|live| live.readers.is_empty()) {
            let dead = self.live.swap_remove(position);
            dead.vector.into_iter().for_each(|vector| self.release(vector));
            self.free_slots.extend(dead.slots);
        }
    }

    fn evict(&mut self, asm: &mut Asm) -> Option<()> {
        let candidates = self.live.iter_mut().filter(|live| live.vector.is_some() && !live.is_pinned);
        let victim = candidates.max_by_key(|live| (live.readers.last().copied(), live.turn.1))?;
        let vector = victim.vector.take()?;
        for &register in &vector.registers()[victim.slots.len()..] {
            let slot = self.free_slots.pop()?;
            self.isa.store(asm, on_stack(slot), single(register))?;
            victim.slots.push(slot);
            self.moves += 1;
        }
        self.release(vector);
        Some(())
    }
}

/// Any register moves as f32.
fn single(register: u32) -> Vector {
    Vector { kind: Kind::F32, halves: [register; 2] }
}

fn on_stack(slot: isize) -> Memory {
    Memory::whole(Address::new(RSP, slot), DType::F32)
}
