//! AVX-512 loads and stores of elements that are not side by side.

use iced_x86::Code::*;
use iced_x86::MemoryOperand;
use iced_x86::Register::{self, K3, R9D};

use super::{Mask, PARTIAL_MASKS, SPARE};
use crate::exec::row::Kind;
use crate::exec::row::jit::asm::{Address, Asm, emit, ymm, zmm};
use crate::exec::row::jit::isa::{Memory, Vector, by_width};
use crate::tensor::DType;

/// The whole vectors of memory that hold a vector of f32 with a small stride. Shuffles between them and it are far
/// quicker than a gather or a scatter.
#[derive(Clone, Copy)]
struct Cover {
    memory: Memory,
    /// In elements: the stride, and the start of this vector of memory.
    step: isize,
    start: isize,
}

impl Cover {
    fn of(memory: Memory) -> Option<impl Iterator<Item = Self>> {
        let step = memory.stride / 4;
        let cover = move |part| Self { memory, step, start: 15 * step.min(0) + 16 * part };
        (memory.dtype == DType::F32 && matches!(step, -1 | 2..=4)).then(|| (0..step.abs()).map(cover))
    }

    /// The lane that a word of memory belongs to, or else 16.
    fn owner(self, word: usize) -> u32 {
        let position = self.start + word as isize;
        if position % self.step == 0 { (position / self.step) as u32 } else { 16 }
    }

    /// Sets K3 to the words that are accessed, and gives their address.
    fn select(self, asm: &mut Asm) -> MemoryOperand {
        if self.memory.partial {
            let owners = asm.words::<16>(|word| self.owner(word));
            emit!(asm, EVEX_Vpbroadcastd_zmm_k1z_r32, zmm(SPARE[0]), R9D);
            emit!(asm, EVEX_Vpcmpgtd_kr_k1_zmm_zmmm512b32, K3, zmm(SPARE[0]), owners);
        } else {
            let owned: u16 = (0..16).map(|word| u16::from(self.owner(word) < 16) << word).sum();
            let owned = asm.constant(&owned.to_le_bytes());
            emit!(asm, VEX_Kmovw_kr_km16, K3, owned);
        }
        self.memory.address.plus(4 * self.start)
    }
}

pub fn load(asm: &mut Asm, to: Vector, from: Memory) -> Option<()> {
    if let Some(covers) = Cover::of(from) {
        let [order, words] = SPARE.map(zmm);
        let to = zmm(to.halves[0]);
        emit!(asm, EVEX_Vpxord_zmm_k1z_zmm_zmmm512b32, to, to, to);
        for cover in covers {
            let source = |lane| (0..16).find(|&word| cover.owner(word) == lane as u32).map_or(lane, |word| 16 + word);
            let elements = cover.select(asm);
            let sources = asm.words::<16>(|lane| source(lane) as u32);
            emit!(asm, EVEX_Vmovups_zmm_k1z_zmmm512, words, elements; Mask::merge(K3).zeroing());
            emit!(asm, EVEX_Vmovups_zmm_k1z_zmmm512, order, sources);
            emit!(asm, EVEX_Vpermt2ps_zmm_k1z_zmm_zmmm512b32, to, order, words);
        }
        return Some(());
    }
    let code = by_width(to.kind, EVEX_Vgatherdps_zmm_k1_vm32z, EVEX_Vgatherdpd_zmm_k1_vm32y);
    each_indexed(asm, to, from, |asm, register, elements| {
        emit!(asm, EVEX_Vpxord_zmm_k1z_zmm_zmmm512b32, register, register, register);
        emit!(asm, code, register, elements; Mask::merge(K3));
    })
}

pub fn store(asm: &mut Asm, to: Memory, from: Vector) -> Option<()> {
    if let Some(covers) = Cover::of(to) {
        let words = zmm(SPARE[0]);
        for cover in covers {
            let elements = cover.select(asm);
            let owners = asm.words::<16>(|word| cover.owner(word));
            emit!(asm, EVEX_Vmovups_zmm_k1z_zmmm512, words, owners);
            emit!(asm, EVEX_Vpermps_zmm_k1z_zmm_zmmm512b32, words, words, zmm(from.halves[0]));
            emit!(asm, EVEX_Vmovups_zmmm512_k1z_zmm, elements, words; Mask::merge(K3));
        }
        return Some(());
    }
    let code = by_width(from.kind, EVEX_Vscatterdps_vm32z_k1_zmm, EVEX_Vscatterdpd_vm32y_k1_zmm);
    each_indexed(asm, from, to, |asm, register, elements| emit!(asm, code, elements, register; Mask::merge(K3)))
}

/// Sets up a gather or a scatter for each register of a vector, with its lanes in K3.
fn each_indexed(
    asm: &mut Asm,
    vector: Vector,
    memory: Memory,
    access: impl Fn(&mut Asm, Register, MemoryOperand),
) -> Option<()> {
    if memory.dtype.size() != vector.kind.size() || i32::try_from(16 * memory.stride).is_err() {
        return None;
    }
    let offsets = asm.words::<16>(|lane| (lane as isize * memory.stride) as u32);
    emit!(asm, EVEX_Vmovups_zmm_k1z_zmmm512, zmm(SPARE[0]), offsets);
    let index = if vector.kind == Kind::F32 { zmm(SPARE[0]) } else { ymm(SPARE[0]) };
    for (half, &register) in vector.registers().iter().enumerate() {
        match memory.partial {
            true => emit!(asm, VEX_Kmovw_kr_km16, K3, PARTIAL_MASKS[half]),
            false => emit!(asm, VEX_Kxnorw_kr_kr_kr, K3, Register::K0, Register::K0),
        }
        access(asm, zmm(register), Address { index, ..memory.address }.plus(8 * half as isize * memory.stride));
    }
    Some(())
}
