//! The AVX-512 encodings of a row program's operations, 16 lanes at a time.

mod strided;

use iced_x86::Code::{self, *};
use iced_x86::Register::{self, EAX, K1, K2, K3, K4, R9D};
use iced_x86::{Instruction, MemoryOperand};

use super::asm::{Address, Asm, emit, xmm, ymm, zmm};
use super::isa::{Isa, Memory, Vector, by_width, combining, fused_multiply_add, predicate};
use crate::exec::row::{Kind, RowOp};
use crate::ir::{Compare, Reduce};
use crate::tensor::DType;

pub struct Avx512;

/// Two registers for the insides of one operation.
const SPARE: [u32; 2] = [30, 31];
/// The lanes of a partial vector: all of them, and those of the upper half.
const PARTIAL_MASKS: [Register; 2] = [K1, K2];
/// The same for the outcome of a comparison.
const TESTS: [Register; 2] = [K3, K4];

/// Which lanes an instruction writes, and whether it clears the others.
#[derive(Clone, Copy)]
struct Mask(Register, bool);

impl Mask {
    fn merge(register: Register) -> Self {
        Self(register, false)
    }

    fn of_half(partial: bool, half: usize) -> Self {
        Self::merge(if partial { PARTIAL_MASKS[half] } else { Register::None })
    }

    fn zeroing(self) -> Self {
        Self(self.0, self.0 != Register::None)
    }

    fn apply(self, mut instruction: Instruction) -> Instruction {
        instruction.set_op_mask(self.0);
        instruction.set_zeroing_masking(self.1);
        instruction
    }
}

impl Isa for Avx512 {
    fn lanes(&self) -> usize {
        16
    }

    fn registers(&self) -> u32 {
        SPARE[0]
    }

    fn begin_partial(&self, asm: &mut Asm) {
        emit!(asm, Mov_r32_imm32, EAX, -1);
        emit!(asm, VEX_Bzhi_r32_rm32_r32, EAX, EAX, R9D);
        emit!(asm, VEX_Kmovw_kr_r32, K1, EAX);
        emit!(asm, VEX_Kshiftrw_kr_kr_imm8, K2, K1, 8);
    }

    fn broadcast(&self, asm: &mut Asm, register: u32, kind: Kind, element: MemoryOperand) {
        let code = by_width(kind, EVEX_Vbroadcastss_zmm_k1z_xmmm32, EVEX_Vbroadcastsd_zmm_k1z_xmmm64);
        emit!(asm, code, zmm(register), element);
    }

    fn load(&self, asm: &mut Asm, to: Vector, from: Memory) -> Option<()> {
        let Memory { address, dtype, stride, partial, .. } = from;
        if stride != 0 && stride != dtype.size() as isize {
            return strided::load(asm, to, from);
        }
        let widen = match dtype {
            DType::F32 => EVEX_Vmovups_zmm_k1z_zmmm512,
            DType::F64 | DType::I64 | DType::U64 => EVEX_Vmovupd_zmm_k1z_zmmm512,
            DType::F16 => EVEX_Vcvtph2ps_zmm_k1z_ymmm256_sae,
            DType::BF16 => EVEX_Vpmovzxwd_zmm_k1z_ymmm256,
            DType::Bool => EVEX_Vpmovzxbd_zmm_k1z_xmmm128,
            DType::I8 | DType::U8 | DType::I16 | DType::U16 | DType::I32 => return None,
            DType::U32 => EVEX_Vpmovzxdq_zmm_k1z_ymmm256,
        };
        for (half, &register) in to.registers().iter().enumerate() {
            let to = zmm(register);
            if stride == 0 {
                let spread = [
                    EVEX_Vpbroadcastb_zmm_k1z_xmmm8,
                    EVEX_Vpbroadcastw_zmm_k1z_xmmm16,
                    EVEX_Vpbroadcastd_zmm_k1z_xmmm32,
                    EVEX_Vpbroadcastq_zmm_k1z_xmmm64,
                ];
                emit!(asm, spread[dtype.size().ilog2() as usize], to, address.plus(0));
                let narrow = match dtype.size() * 16 / Kind::of(dtype).size() {
                    16 => to,
                    8 => ymm(register),
                    _ => xmm(register),
                };
                emit!(asm, widen, to, narrow);
            } else {
                emit!(asm, widen, to, address.plus(8 * half as isize * stride); Mask::of_half(partial, half).zeroing());
            }
            match dtype {
                DType::BF16 => emit!(asm, EVEX_Vpslld_zmm_k1z_zmmm512b32_imm8, to, to, 16),
                DType::Bool => emit!(asm, EVEX_Vcvtdq2ps_zmm_k1z_zmmm512b32_er, to, to),
                _ => {}
            }
        }
        Some(())
    }

    fn store(&self, asm: &mut Asm, to: Memory, from: Vector) -> Option<()> {
        let Memory { address, dtype, stride, partial, stream } = to;
        if stride != dtype.size() as isize {
            return strided::store(asm, to, from);
        }
        let spare = zmm(SPARE[0]);
        for (half, &register) in from.registers().iter().enumerate() {
            let to = address.plus(8 * half as isize * stride);
            let from = zmm(register);
            let mask = Mask::of_half(partial, half);
            match dtype {
                _ if stream => emit!(asm, EVEX_Vmovntps_m512_zmm, to, from),
                DType::F32 => emit!(asm, EVEX_Vmovups_zmmm512_k1z_zmm, to, from; mask),
                DType::F16 => emit!(asm, EVEX_Vcvtps2ph_ymmm256_k1z_zmm_imm8_sae, to, from, 0; mask),
                DType::BF16 => {
                    emit!(asm, EVEX_Vpsrld_zmm_k1z_zmmm512b32_imm8, spare, from, 16);
                    emit!(asm, EVEX_Vpmovdw_ymmm256_k1z_zmm, to, spare; mask);
                }
                DType::Bool => {
                    emit!(asm, EVEX_Vcvttps2dq_zmm_k1z_zmmm512b32_sae, spare, from);
                    emit!(asm, EVEX_Vpmovdb_xmmm128_k1z_zmm, to, spare; mask);
                }
                DType::I8 | DType::U8 | DType::I16 | DType::U16 | DType::I32 => return None,
                DType::U32 => emit!(asm, EVEX_Vpmovqd_ymmm256_k1z_zmm, to, from; mask),
                DType::F64 | DType::I64 | DType::U64 => emit!(asm, EVEX_Vmovupd_zmmm512_k1z_zmm, to, from; mask),
            }
        }
        Some(())
    }

    fn compute(&self, asm: &mut Asm, op: RowOp, to: Vector, args: &[Vector]) -> Option<()> {
        match op {
            RowOp::Choose(compare) => choose(asm, compare, to, args),
            RowOp::Convert => convert(asm, to, args[0]),
            RowOp::Narrow(dtype) => narrow(asm, dtype, zmm(to.halves[0]), zmm(args[0].halves[0])),
            _ => {
                for (half, &register) in to.registers().iter().enumerate() {
                    let code = encoding(op, to.kind);
                    let to = zmm(register);
                    let arg = |position: usize| zmm(args[position].halves[half]);
                    match op {
                        RowOp::Fma => fused_multiply_add(asm, fma_codes(args[0].kind), to, [0, 1, 2].map(arg)),
                        RowOp::Sqrt | RowOp::Exponent => emit!(asm, code?, to, arg(0)),
                        RowOp::Round => emit!(asm, code?, to, arg(0), 8),
                        RowOp::Floor => emit!(asm, code?, to, arg(0), 9),
                        _ => emit!(asm, code?, to, arg(0), arg(1)),
                    }
                }
            }
        }
        Some(())
    }

    fn accumulate(&self, asm: &mut Asm, op: Reduce, total: Vector, value: Vector, partial: bool) -> Option<()> {
        (0..total.registers().len()).try_for_each(|half| {
            combine(asm, op, total.kind, total.halves[half], value.halves[half], Mask::of_half(partial, half))
        })
    }

    fn reduce_lanes(&self, asm: &mut Asm, op: Reduce, total: Vector, width: usize, into: Address) -> Option<()> {
        let kind = total.kind;
        let [low, high] = total.halves;
        let spare = SPARE[0];
        let all = Mask::of_half(false, 0);
        if kind != Kind::F32 {
            combine(asm, op, kind, low, high, all)?;
        }
        let size = kind.size();
        for bytes in [32, 16, 8, 4].into_iter().filter(|&bytes| size <= bytes && bytes < width * size) {
            let order = if bytes == 32 || bytes == 8 { 0b01_00_11_10 } else { 0b10_11_00_01 };
            match bytes {
                16.. => emit!(asm, EVEX_Vshuff32x4_zmm_k1z_zmm_zmmm512b32_imm8, zmm(spare), zmm(low), zmm(low), order),
                _ => emit!(asm, EVEX_Vpermilps_zmm_k1z_zmmm512b32_imm8, zmm(spare), zmm(low), order),
            }
            combine(asm, op, kind, low, spare, all)?;
        }
        self.broadcast(asm, spare, kind, into.plus(0));
        combine(asm, op, kind, low, spare, all)?;
        emit!(asm, by_width(kind, EVEX_Vmovss_m32_k1_xmm, EVEX_Vmovsd_m64_k1_xmm), into.plus(0), xmm(low));
        Some(())
    }
}

/// The one instruction that does an operation.
fn encoding(op: RowOp, kind: Kind) -> Option<Code> {
    let float = |single, double| Some(by_width(kind, single, double));
    match (op, kind) {
        (RowOp::And, _) => Some(EVEX_Vpandd_zmm_k1z_zmm_zmmm512b32),
        (RowOp::Or, _) => Some(EVEX_Vpord_zmm_k1z_zmm_zmmm512b32),
        (RowOp::Xor, _) => Some(EVEX_Vpxord_zmm_k1z_zmm_zmmm512b32),
        (RowOp::Add, Kind::I64) => Some(EVEX_Vpaddq_zmm_k1z_zmm_zmmm512b64),
        (RowOp::Sub, Kind::I64) => Some(EVEX_Vpsubq_zmm_k1z_zmm_zmmm512b64),
        (RowOp::Mul, Kind::I64) => Some(EVEX_Vpmullq_zmm_k1z_zmm_zmmm512b64),
        (RowOp::Greater, Kind::I64) => Some(EVEX_Vpmaxsq_zmm_k1z_zmm_zmmm512b64),
        (RowOp::Lesser, Kind::I64) => Some(EVEX_Vpminsq_zmm_k1z_zmm_zmmm512b64),
        (RowOp::Add, _) => float(EVEX_Vaddps_zmm_k1z_zmm_zmmm512b32_er, EVEX_Vaddpd_zmm_k1z_zmm_zmmm512b64_er),
        (RowOp::Sub, _) => float(EVEX_Vsubps_zmm_k1z_zmm_zmmm512b32_er, EVEX_Vsubpd_zmm_k1z_zmm_zmmm512b64_er),
        (RowOp::Mul, _) => float(EVEX_Vmulps_zmm_k1z_zmm_zmmm512b32_er, EVEX_Vmulpd_zmm_k1z_zmm_zmmm512b64_er),
        (RowOp::Div, _) => float(EVEX_Vdivps_zmm_k1z_zmm_zmmm512b32_er, EVEX_Vdivpd_zmm_k1z_zmm_zmmm512b64_er),
        (RowOp::Greater, _) => float(EVEX_Vmaxps_zmm_k1z_zmm_zmmm512b32_sae, EVEX_Vmaxpd_zmm_k1z_zmm_zmmm512b64_sae),
        (RowOp::Lesser, _) => float(EVEX_Vminps_zmm_k1z_zmm_zmmm512b32_sae, EVEX_Vminpd_zmm_k1z_zmm_zmmm512b64_sae),
        (RowOp::Sqrt, _) => float(EVEX_Vsqrtps_zmm_k1z_zmmm512b32_er, EVEX_Vsqrtpd_zmm_k1z_zmmm512b64_er),
        (RowOp::Exponent, _) => float(EVEX_Vgetexpps_zmm_k1z_zmmm512b32_sae, EVEX_Vgetexppd_zmm_k1z_zmmm512b64_sae),
        (RowOp::Scale, _) => float(EVEX_Vscalefps_zmm_k1z_zmm_zmmm512b32_er, EVEX_Vscalefpd_zmm_k1z_zmm_zmmm512b64_er),
        (RowOp::Floor | RowOp::Round, _) => {
            float(EVEX_Vrndscaleps_zmm_k1z_zmmm512b32_imm8_sae, EVEX_Vrndscalepd_zmm_k1z_zmmm512b64_imm8_sae)
        }
        _ => None,
    }
}

fn fma_codes(kind: Kind) -> [Code; 3] {
    let scale = by_width(kind, EVEX_Vfmadd213ps_zmm_k1z_zmm_zmmm512b32_er, EVEX_Vfmadd213pd_zmm_k1z_zmm_zmmm512b64_er);
    let add = by_width(kind, EVEX_Vfmadd231ps_zmm_k1z_zmm_zmmm512b32_er, EVEX_Vfmadd231pd_zmm_k1z_zmm_zmmm512b64_er);
    [scale, add, EVEX_Vmovaps_zmm_k1z_zmmm512]
}

fn compare_code(kind: Kind) -> Code {
    match kind {
        Kind::F32 => EVEX_Vcmpps_kr_k1_zmm_zmmm512b32_imm8_sae,
        Kind::F64 => EVEX_Vcmppd_kr_k1_zmm_zmmm512b64_imm8_sae,
        Kind::I32 => unreachable!("AVX2 takes the programs that have it"),
        Kind::I64 => EVEX_Vpcmpq_kr_k1_zmm_zmmm512b64_imm8,
    }
}

fn combine(asm: &mut Asm, op: Reduce, kind: Kind, total: u32, value: u32, mut mask: Mask) -> Option<()> {
    let op = combining(op);
    if matches!(op, RowOp::Greater | RowOp::Lesser) && kind != Kind::I64 {
        // The instruction takes on a NaN of the value's, and this keeps one of the total's.
        emit!(asm, compare_code(kind), K3, zmm(total), zmm(total), predicate(Compare::Eq); mask);
        mask = Mask::merge(K3);
    }
    emit!(asm, encoding(op, kind)?, zmm(total), zmm(total), zmm(value); mask);
    Some(())
}

fn choose(asm: &mut Asm, compare: Compare, to: Vector, args: &[Vector]) {
    let (a, b) = (args[0], args[1]);
    for (half, &test) in TESTS.iter().enumerate().take(a.registers().len()) {
        emit!(asm, compare_code(a.kind), test, zmm(a.halves[half]), zmm(b.halves[half]), predicate(compare));
    }
    match (a.registers().len(), to.registers().len()) {
        (2, 1) => emit!(asm, VEX_Kunpckbw_kr_kr_kr, K3, K4, K3),
        (1, 2) => emit!(asm, VEX_Kshiftrw_kr_kr_imm8, K4, K3, 8),
        _ => {}
    }
    let blend = by_width(to.kind, EVEX_Vblendmps_zmm_k1z_zmm_zmmm512b32, EVEX_Vblendmpd_zmm_k1z_zmm_zmmm512b64);
    for (half, &register) in to.registers().iter().enumerate() {
        emit!(asm, blend, zmm(register), zmm(args[3].halves[half]), zmm(args[2].halves[half]); Mask::merge(TESTS[half]));
    }
}

fn convert(asm: &mut Asm, to: Vector, from: Vector) {
    let [low, high] = to.halves;
    let [from_low, from_high] = from.halves;
    let spare = SPARE[0];
    match (from.kind, to.kind) {
        (Kind::F32, _) => {
            emit!(asm, EVEX_Vextractf32x8_ymmm256_k1z_zmm_imm8, ymm(spare), zmm(from_low), 1);
            emit!(asm, EVEX_Vcvtps2pd_zmm_k1z_ymmm256b32_sae, zmm(low), ymm(from_low));
            emit!(asm, EVEX_Vcvtps2pd_zmm_k1z_ymmm256b32_sae, zmm(high), ymm(spare));
        }
        (kind, Kind::F32) => {
            let code = match kind {
                Kind::F64 => EVEX_Vcvtpd2ps_ymm_k1z_zmmm512b64_er,
                _ => EVEX_Vcvtqq2ps_ymm_k1z_zmmm512b64_er,
            };
            emit!(asm, code, ymm(spare), zmm(from_high));
            emit!(asm, code, ymm(low), zmm(from_low));
            emit!(asm, EVEX_Vinsertf32x8_zmm_k1z_zmm_ymmm256_imm8, zmm(low), zmm(low), ymm(spare), 1);
        }
        (kind, _) => {
            let code = match kind {
                Kind::F64 => EVEX_Vcvttpd2qq_zmm_k1z_zmmm512b64_sae,
                _ => EVEX_Vcvtqq2pd_zmm_k1z_zmmm512b64_er,
            };
            emit!(asm, code, zmm(low), zmm(from_low));
            emit!(asm, code, zmm(high), zmm(from_high));
        }
    }
}

fn narrow(asm: &mut Asm, dtype: DType, to: Register, from: Register) {
    let sum = zmm(SPARE[0]);
    if dtype == DType::F16 {
        emit!(asm, EVEX_Vcvtps2ph_ymmm256_k1z_zmm_imm8_sae, ymm(SPARE[0]), from, 0);
        return emit!(asm, EVEX_Vcvtph2ps_zmm_k1z_ymmm256_sae, to, ymm(SPARE[0]));
    }
    // Adds just under half a unit, and one more if the unit is odd. A NaN only gets its quiet bit.
    let [one, under_half, quiet, upper] = [1u32, 0x7FFF, 0x40_0000, 0xFFFF_0000].map(|word| asm.words::<16>(|_| word));
    emit!(asm, EVEX_Vpsrld_zmm_k1z_zmmm512b32_imm8, sum, from, 16);
    emit!(asm, EVEX_Vpandd_zmm_k1z_zmm_zmmm512b32, sum, sum, one);
    emit!(asm, EVEX_Vpaddd_zmm_k1z_zmm_zmmm512b32, sum, sum, under_half);
    emit!(asm, EVEX_Vpaddd_zmm_k1z_zmm_zmmm512b32, sum, sum, from);
    emit!(asm, compare_code(Kind::F32), K3, from, from, predicate(Compare::Ne));
    emit!(asm, EVEX_Vpord_zmm_k1z_zmm_zmmm512b32, sum, from, quiet; Mask::merge(K3));
    emit!(asm, EVEX_Vpandd_zmm_k1z_zmm_zmmm512b32, to, sum, upper);
}
