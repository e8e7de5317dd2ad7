//! The AVX2 encodings of a row program's operations, 8 lanes at a time.
//!
//! It has no product of 64-bit integers, and no conversion between them and floats, so programs with those go to the interpreter.

use std::ops::Range;

use iced_x86::Code::{self, *};
use iced_x86::MemoryOperand;
use iced_x86::Register::{self, R9D};

use super::PARTIAL;
use super::asm::{Address, Asm, emit, xmm, ymm};
use super::isa::{Isa, Memory, Vector, by_width, combining, fused_multiply_add, predicate};
use crate::exec::row::{Kind, RowOp};
use crate::ir::{Compare, Reduce};
use crate::tensor::{DType, Scalar};

pub struct Avx2;

/// Holds the lanes of a partial vector, in every word.
const COUNT: u32 = 13;
/// Two registers for the insides of one operation.
const SPARE: [u32; 2] = [14, 15];

/// Fills a register with an element of 1, 2, 4 or 8 bytes.
const SPREAD: [Code; 4] =
    [VEX_Vpbroadcastb_ymm_xmmm8, VEX_Vpbroadcastw_ymm_xmmm16, VEX_Vbroadcastss_ymm_m32, VEX_Vbroadcastsd_ymm_m64];

impl Isa for Avx2 {
    fn lanes(&self) -> usize {
        8
    }

    fn registers(&self) -> u32 {
        COUNT
    }

    fn begin_partial(&self, asm: &mut Asm) {
        emit!(asm, VEX_Vmovd_xmm_rm32, xmm(COUNT), R9D);
        emit!(asm, VEX_Vpbroadcastd_ymm_xmmm32, ymm(COUNT), xmm(COUNT));
    }

    fn broadcast(&self, asm: &mut Asm, register: u32, kind: Kind, element: MemoryOperand) {
        emit!(asm, by_width(kind, VEX_Vbroadcastss_ymm_m32, VEX_Vbroadcastsd_ymm_m64), ymm(register), element);
    }

    fn load(&self, asm: &mut Asm, to: Vector, from: Memory) -> Option<()> {
        let Memory { address, dtype, stride, partial, .. } = from;
        let widen = match dtype {
            DType::F32 | DType::I32 | DType::F64 | DType::I64 | DType::U64 => VEX_Vmovups_ymm_ymmm256,
            DType::F16 => VEX_Vcvtph2ps_ymm_xmmm128,
            DType::BF16 | DType::U16 => VEX_Vpmovzxwd_ymm_xmmm128,
            DType::Bool | DType::U8 => VEX_Vpmovzxbd_ymm_xmmm64,
            DType::I8 => VEX_Vpmovsxbd_ymm_xmmm64,
            DType::I16 => VEX_Vpmovsxwd_ymm_xmmm128,
            DType::U32 => VEX_Vpmovzxdq_ymm_xmmm128,
        };
        for (half, &register) in to.registers().iter().enumerate() {
            let value = ymm(register);
            let elements = address.plus(4 * half as isize * stride);
            if !is_direct(from, to.kind) {
                let lanes = self.lanes() / to.registers().len();
                gather(asm, register, from, half * lanes..(half + 1) * lanes);
                if widen != VEX_Vmovups_ymm_ymmm256 {
                    emit!(asm, widen, value, xmm(register));
                }
            } else if partial {
                let mask = partial_mask(asm, to.kind, half);
                emit!(asm, VEX_Vmaskmovps_ymm_ymm_m256, value, mask, elements);
            } else {
                emit!(asm, widen, value, elements);
            }
            match dtype {
                DType::BF16 => emit!(asm, VEX_Vpslld_ymm_ymm_imm8, value, value, 16),
                DType::Bool => emit!(asm, VEX_Vcvtdq2ps_ymm_ymmm256, value, value),
                _ => {}
            }
        }
        Some(())
    }

    fn store(&self, asm: &mut Asm, to: Memory, from: Vector) -> Option<()> {
        let Memory { address, dtype, stride, partial, stream } = to;
        if !is_direct(to, from.kind) || dtype == DType::U32 {
            return None;
        }
        for (half, &register) in from.registers().iter().enumerate() {
            let elements = address.plus(4 * half as isize * stride);
            let value = ymm(register);
            match dtype {
                _ if stream => emit!(asm, VEX_Vmovntps_m256_ymm, elements, value),
                _ if partial => {
                    let mask = partial_mask(asm, from.kind, half);
                    emit!(asm, VEX_Vmaskmovps_m256_ymm_ymm, elements, mask, value);
                }
                DType::F16 => emit!(asm, VEX_Vcvtps2ph_xmmm128_ymm_imm8, elements, value, 0),
                DType::BF16 => {
                    emit!(asm, VEX_Vpsrld_ymm_ymm_imm8, ymm(SPARE[0]), value, 16);
                    store_short(asm, elements, SPARE[0], DType::U16);
                }
                DType::Bool => {
                    emit!(asm, VEX_Vcvttps2dq_ymm_ymmm256, ymm(SPARE[0]), value);
                    store_short(asm, elements, SPARE[0], DType::U8);
                }
                DType::I8 | DType::U8 | DType::I16 | DType::U16 => store_short(asm, elements, register, dtype),
                DType::F32 | DType::I32 | DType::F64 | DType::I64 | DType::U64 => {
                    emit!(asm, VEX_Vmovups_ymmm256_ymm, elements, value)
                }
                DType::U32 => unreachable!("it has no encoding"),
            }
        }
        Some(())
    }

    fn compute(&self, asm: &mut Asm, op: RowOp, to: Vector, args: &[Vector]) -> Option<()> {
        match op {
            RowOp::Choose(compare) => choose(asm, compare, to, args),
            RowOp::Convert => convert(asm, to, args[0])?,
            RowOp::Narrow(dtype) => narrow(asm, dtype, ymm(to.halves[0]), ymm(args[0].halves[0])),
            _ => {
                for (half, &register) in to.registers().iter().enumerate() {
                    let kind = to.kind;
                    let to = ymm(register);
                    let arg = |position: usize| ymm(args[position].halves[half]);
                    match op {
                        RowOp::Fma => fused_multiply_add(asm, fma_codes(kind), to, [0, 1, 2].map(arg)),
                        RowOp::Scale => scale(asm, kind, to, arg(0), arg(1))?,
                        RowOp::Exponent => exponent(asm, kind, to, arg(0))?,
                        RowOp::Sqrt => emit!(asm, encoding(op, kind)?, to, arg(0)),
                        RowOp::Round => emit!(asm, encoding(op, kind)?, to, arg(0), 8),
                        RowOp::Floor => emit!(asm, encoding(op, kind)?, to, arg(0), 9),
                        _ => binary(asm, op, kind, to, arg(0), arg(args.len() - 1))?,
                    }
                }
            }
        }
        Some(())
    }

    fn accumulate(&self, asm: &mut Asm, op: Reduce, total: Vector, value: Vector, partial: bool) -> Option<()> {
        for (half, &register) in total.registers().iter().enumerate() {
            let kind = total.kind;
            let total = ymm(register);
            let value = ymm(value.halves[half]);
            combine(asm, op, kind, if partial { ymm(SPARE[0]) } else { total }, total, value)?;
            if partial {
                let mask = partial_mask(asm, kind, half);
                emit!(asm, VEX_Vblendvps_ymm_ymm_ymmm256_ymm, total, total, ymm(SPARE[0]), mask);
            }
        }
        Some(())
    }

    fn reduce_lanes(&self, asm: &mut Asm, op: Reduce, total: Vector, width: usize, into: Address) -> Option<()> {
        let kind = total.kind;
        let [low, high] = total.halves.map(ymm);
        let spare = ymm(SPARE[0]);
        if kind.is_wide() {
            combine(asm, op, kind, low, low, high)?;
        }
        let size = kind.size();
        for bytes in [16, 8, 4].into_iter().filter(|&bytes| size <= bytes && bytes < width * size) {
            match bytes {
                16 => emit!(asm, VEX_Vperm2f128_ymm_ymm_ymmm256_imm8, spare, low, low, 1),
                8 => emit!(asm, VEX_Vpermilps_ymm_ymmm256_imm8, spare, low, 0b01_00_11_10),
                _ => emit!(asm, VEX_Vpermilps_ymm_ymmm256_imm8, spare, low, 0b10_11_00_01),
            }
            combine(asm, op, kind, low, low, spare)?;
        }
        self.broadcast(asm, SPARE[0], kind, into.plus(0));
        combine(asm, op, kind, low, low, spare)?;
        emit!(asm, by_width(kind, VEX_Vmovss_m32_xmm, VEX_Vmovsd_m64_xmm), into.plus(0), xmm(total.halves[0]));
        Some(())
    }
}

/// Whether it is dense, and either whole or of elements that can be masked.
fn is_direct(memory: Memory, kind: Kind) -> bool {
    let size = memory.dtype.size();
    memory.stride == size as isize && (!memory.partial || size == kind.size())
}

/// Puts the elements of some lanes side by side at the start of a register, as they are stored.
///
/// Passing them through the stack would stall, since no load is served by several earlier stores.
fn gather(asm: &mut Asm, register: u32, Memory { address, dtype, stride, partial, .. }: Memory, lanes: Range<usize>) {
    let size = dtype.size();
    let [to, spare] = [register, SPARE[0]].map(ymm);
    let spread = SPREAD[size.ilog2() as usize];
    if stride == 0 {
        return emit!(asm, spread, to, address.plus(0));
    }
    if (size, stride, lanes.len()) == (4, 8, 8) && !partial {
        // The second load ends at the last element.
        emit!(asm, VEX_Vmovups_ymm_ymmm256, to, address.plus(0));
        emit!(asm, VEX_Vshufps_ymm_ymm_ymmm256_imm8, to, to, address.plus(28), 0b11_01_10_00);
        return emit!(asm, VEX_Vpermpd_ymm_ymmm256_imm8, to, to, 0b11_01_10_00);
    }
    let done = asm.label();
    for (place, lane) in (0u32..).zip(lanes) {
        if partial && lane > 0 {
            emit!(asm, Cmp_rm64_imm8, PARTIAL, lane as i32);
            asm.jump(Jbe_rel32_64, done);
        }
        let element = address.plus(lane as isize * stride);
        match size {
            _ if place == 0 => emit!(asm, spread, to, element),
            1 => emit!(asm, VEX_Vpinsrb_xmm_xmm_r32m8_imm8, xmm(register), xmm(register), element, place),
            2 => emit!(asm, VEX_Vpinsrw_xmm_xmm_r32m16_imm8, xmm(register), xmm(register), element, place),
            _ => {
                let words = if size == 4 { 1 << place } else { 3 << (2 * place) };
                emit!(asm, spread, spare, element);
                emit!(asm, VEX_Vblendps_ymm_ymm_ymmm256_imm8, to, to, spare, words);
            }
        }
    }
    asm.place(done);
}

/// Stores lanes of 32 bits that fit an integer of 8 or 16.
fn store_short(asm: &mut Asm, elements: MemoryOperand, from: u32, dtype: DType) {
    let [low, high] = SPARE.map(xmm);
    let [to_16, to_8] = match dtype.is_unsigned() {
        true => [VEX_Vpackusdw_xmm_xmm_xmmm128, VEX_Vpackuswb_xmm_xmm_xmmm128],
        false => [VEX_Vpackssdw_xmm_xmm_xmmm128, VEX_Vpacksswb_xmm_xmm_xmmm128],
    };
    emit!(asm, VEX_Vextracti128_xmmm128_ymm_imm8, high, ymm(from), 1);
    emit!(asm, to_16, low, xmm(from), high);
    if dtype.size() == 2 {
        return emit!(asm, VEX_Vmovups_xmmm128_xmm, elements, low);
    }
    emit!(asm, to_8, low, low, low);
    emit!(asm, VEX_Vmovq_xmmm64_xmm, elements, low);
}

/// The low 32 bits of each lane of two registers.
fn low_words(asm: &mut Asm, to: u32, [low, high]: [u32; 2]) {
    emit!(asm, VEX_Vshufps_ymm_ymm_ymmm256_imm8, ymm(to), ymm(low), ymm(high), 0b10_00_10_00);
    emit!(asm, VEX_Vpermpd_ymm_ymmm256_imm8, ymm(to), ymm(to), 0b11_01_10_00);
}

/// Sets the last spare register to the lanes of one half that a partial vector has.
fn partial_mask(asm: &mut Asm, kind: Kind, half: usize) -> Register {
    let lanes = asm.words::<8>(|word| if kind.is_wide() { 4 * half + word / 2 } else { word } as u32);
    emit!(asm, VEX_Vpcmpgtd_ymm_ymm_ymmm256, ymm(SPARE[1]), ymm(COUNT), lanes);
    ymm(SPARE[1])
}

/// A constant with one number in every lane.
fn splat(asm: &mut Asm, kind: Kind, value: f64) -> MemoryOperand {
    let bits = kind.bits(Scalar::Float(value));
    asm.words::<8>(|word| if kind == Kind::F32 { bits } else { bits >> (32 * (word % 2)) } as u32)
}

/// The one instruction that does an operation.
fn encoding(op: RowOp, kind: Kind) -> Option<Code> {
    let float = |single, double| Some(by_width(kind, single, double));
    match (op, kind) {
        (RowOp::And, _) => Some(VEX_Vpand_ymm_ymm_ymmm256),
        (RowOp::Or, _) => Some(VEX_Vpor_ymm_ymm_ymmm256),
        (RowOp::Xor, _) => Some(VEX_Vpxor_ymm_ymm_ymmm256),
        (RowOp::Add, Kind::I64) => Some(VEX_Vpaddq_ymm_ymm_ymmm256),
        (RowOp::Sub, Kind::I64) => Some(VEX_Vpsubq_ymm_ymm_ymmm256),
        (RowOp::Add, Kind::I32) => Some(VEX_Vpaddd_ymm_ymm_ymmm256),
        (RowOp::Sub, Kind::I32) => Some(VEX_Vpsubd_ymm_ymm_ymmm256),
        (RowOp::Mul, Kind::I32) => Some(VEX_Vpmulld_ymm_ymm_ymmm256),
        (RowOp::Greater, Kind::I32) => Some(VEX_Vpmaxsd_ymm_ymm_ymmm256),
        (RowOp::Lesser, Kind::I32) => Some(VEX_Vpminsd_ymm_ymm_ymmm256),
        (RowOp::Shl, Kind::I32) => Some(VEX_Vpsllvd_ymm_ymm_ymmm256),
        (RowOp::Shr, Kind::I32) => Some(VEX_Vpsravd_ymm_ymm_ymmm256),
        (_, Kind::I32 | Kind::I64) => None,
        (RowOp::Add, _) => float(VEX_Vaddps_ymm_ymm_ymmm256, VEX_Vaddpd_ymm_ymm_ymmm256),
        (RowOp::Sub, _) => float(VEX_Vsubps_ymm_ymm_ymmm256, VEX_Vsubpd_ymm_ymm_ymmm256),
        (RowOp::Mul, _) => float(VEX_Vmulps_ymm_ymm_ymmm256, VEX_Vmulpd_ymm_ymm_ymmm256),
        (RowOp::Div, _) => float(VEX_Vdivps_ymm_ymm_ymmm256, VEX_Vdivpd_ymm_ymm_ymmm256),
        (RowOp::Greater, _) => float(VEX_Vmaxps_ymm_ymm_ymmm256, VEX_Vmaxpd_ymm_ymm_ymmm256),
        (RowOp::Lesser, _) => float(VEX_Vminps_ymm_ymm_ymmm256, VEX_Vminpd_ymm_ymm_ymmm256),
        (RowOp::Sqrt, _) => float(VEX_Vsqrtps_ymm_ymmm256, VEX_Vsqrtpd_ymm_ymmm256),
        (RowOp::Floor | RowOp::Round, _) => float(VEX_Vroundps_ymm_ymmm256_imm8, VEX_Vroundpd_ymm_ymmm256_imm8),
        _ => None,
    }
}

fn fma_codes(kind: Kind) -> [Code; 3] {
    match kind {
        Kind::F32 => [VEX_Vfmadd213ps_ymm_ymm_ymmm256, VEX_Vfmadd231ps_ymm_ymm_ymmm256, VEX_Vmovaps_ymm_ymmm256],
        _ => [VEX_Vfmadd213pd_ymm_ymm_ymmm256, VEX_Vfmadd231pd_ymm_ymm_ymmm256, VEX_Vmovaps_ymm_ymmm256],
    }
}

fn compare_code(kind: Kind) -> Code {
    by_width(kind, VEX_Vcmpps_ymm_ymm_ymmm256_imm8, VEX_Vcmppd_ymm_ymm_ymmm256_imm8)
}

/// It may use the last spare register.
fn binary(asm: &mut Asm, op: RowOp, kind: Kind, to: Register, a: Register, b: Register) -> Option<()> {
    if let (RowOp::Greater | RowOp::Lesser, Kind::I64) = (op, kind) {
        let (larger, smaller) = if op == RowOp::Greater { (a, b) } else { (b, a) };
        emit!(asm, VEX_Vpcmpgtq_ymm_ymm_ymmm256, ymm(SPARE[1]), larger, smaller);
        emit!(asm, VEX_Vblendvps_ymm_ymm_ymmm256_ymm, to, b, a, ymm(SPARE[1]));
    } else {
        emit!(asm, encoding(op, kind)?, to, a, b);
    }
    Some(())
}

fn combine(asm: &mut Asm, op: Reduce, kind: Kind, to: Register, total: Register, value: Register) -> Option<()> {
    if matches!(op, Reduce::Sum | Reduce::Prod) || kind.is_integer() {
        return binary(asm, combining(op), kind, to, total, value);
    }
    // The instruction takes on a NaN of the value's. For one of the total's, all bits set are a NaN too.
    emit!(asm, compare_code(kind), ymm(SPARE[1]), total, total, predicate(Compare::Ne));
    binary(asm, combining(op), kind, to, total, value)?;
    binary(asm, RowOp::Or, kind, to, to, ymm(SPARE[1]))
}

fn choose(asm: &mut Asm, compare: Compare, to: Vector, args: &[Vector]) {
    let kind = args[0].kind;
    let [low, high] = SPARE;
    for (half, test) in SPARE.map(ymm).into_iter().enumerate().take(args[0].registers().len()) {
        let [a, b] = [0, 1].map(|position| ymm(args[position].halves[half]));
        let equal = by_width(kind, VEX_Vpcmpeqd_ymm_ymm_ymmm256, VEX_Vpcmpeqq_ymm_ymm_ymmm256);
        let greater = by_width(kind, VEX_Vpcmpgtd_ymm_ymm_ymmm256, VEX_Vpcmpgtq_ymm_ymm_ymmm256);
        match compare {
            _ if !kind.is_integer() => emit!(asm, compare_code(kind), test, a, b, predicate(compare)),
            Compare::Eq | Compare::Ne => emit!(asm, equal, test, a, b),
            Compare::Lt => emit!(asm, greater, test, b, a),
            Compare::Le => emit!(asm, greater, test, a, b),
        }
    }
    match (args[0].registers().len(), to.registers().len()) {
        (2, 1) => low_words(asm, low, SPARE),
        (1, 2) => {
            emit!(asm, VEX_Vextracti128_xmmm128_ymm_imm8, xmm(high), ymm(low), 1);
            SPARE.into_iter().for_each(|test| emit!(asm, VEX_Vpmovsxdq_ymm_xmmm128, ymm(test), xmm(test)));
        }
        _ => {}
    }
    let is_inverted = kind.is_integer() && matches!(compare, Compare::Ne | Compare::Le);
    for (half, &register) in to.registers().iter().enumerate() {
        let [set, clear] = if is_inverted { [3, 2] } else { [2, 3] }.map(|position| ymm(args[position].halves[half]));
        emit!(asm, VEX_Vblendvps_ymm_ymm_ymmm256_ymm, ymm(register), clear, set, ymm(SPARE[half]));
    }
}

fn convert(asm: &mut Asm, to: Vector, from: Vector) -> Option<()> {
    let [low, high] = to.halves;
    let [from_low, from_high] = from.halves;
    let spare = SPARE[0];
    let code = match (from.kind, to.kind) {
        (Kind::F32, Kind::I32) => VEX_Vcvttps2dq_ymm_ymmm256,
        (Kind::F32, Kind::F64) => VEX_Vcvtps2pd_ymm_xmmm128,
        (Kind::F64, Kind::F32) => VEX_Vcvtpd2ps_xmm_ymmm256,
        (Kind::F64, Kind::I32) => VEX_Vcvttpd2dq_xmm_ymmm256,
        (Kind::I32, Kind::F32) => VEX_Vcvtdq2ps_ymm_ymmm256,
        (Kind::I32, Kind::F64) => VEX_Vcvtdq2pd_ymm_xmmm128,
        (Kind::I32, Kind::I64) => VEX_Vpmovsxdq_ymm_xmmm128,
        (Kind::I64, Kind::I32) => {
            low_words(asm, low, from.halves);
            return Some(());
        }
        _ => return None,
    };
    if to.kind.is_wide() {
        emit!(asm, VEX_Vextractf128_xmmm128_ymm_imm8, xmm(spare), ymm(from_low), 1);
        emit!(asm, code, ymm(low), xmm(from_low));
        emit!(asm, code, ymm(high), xmm(spare));
    } else if from.kind.is_wide() {
        emit!(asm, code, xmm(spare), ymm(from_high));
        emit!(asm, code, xmm(low), ymm(from_low));
        emit!(asm, VEX_Vinsertf128_ymm_ymm_xmmm128_imm8, ymm(low), ymm(low), xmm(spare), 1);
    } else {
        emit!(asm, code, ymm(low), ymm(from_low));
    }
    Some(())
}

fn narrow(asm: &mut Asm, dtype: DType, to: Register, from: Register) {
    let [sum, is_nan] = SPARE.map(ymm);
    if dtype == DType::F16 {
        emit!(asm, VEX_Vcvtps2ph_xmmm128_ymm_imm8, xmm(SPARE[0]), from, 0);
        return emit!(asm, VEX_Vcvtph2ps_ymm_xmmm128, to, xmm(SPARE[0]));
    }
    // Adds just under half a unit, and one more if the unit is odd. A NaN gets all its bits set.
    let [one, under_half, upper] = [1, 0x7FFF, 0xFFFF_0000].map(|word| asm.words::<8>(|_| word));
    emit!(asm, VEX_Vpsrld_ymm_ymm_imm8, sum, from, 16);
    emit!(asm, VEX_Vpand_ymm_ymm_ymmm256, sum, sum, one);
    emit!(asm, VEX_Vpaddd_ymm_ymm_ymmm256, sum, sum, under_half);
    emit!(asm, VEX_Vpaddd_ymm_ymm_ymmm256, sum, sum, from);
    emit!(asm, compare_code(Kind::F32), is_nan, from, from, predicate(Compare::Ne));
    emit!(asm, VEX_Vpor_ymm_ymm_ymmm256, sum, sum, is_nan);
    emit!(asm, VEX_Vpand_ymm_ymm_ymmm256, to, sum, upper);
}

/// The bits of the fraction, and the bias of the exponent.
fn format(kind: Kind) -> (u32, u32) {
    if kind == Kind::F32 { (23, 127) } else { (52, 1023) }
}

/// Two factors reach the denormals, and only the second one rounds.
fn scale(asm: &mut Asm, kind: Kind, to: Register, x: Register, power: Register) -> Option<()> {
    let [rest, half] = SPARE.map(ymm);
    let (shift, bias) = format(kind);
    match kind {
        Kind::F32 => emit!(asm, VEX_Vcvtps2dq_ymm_ymmm256, rest, power),
        _ => emit!(asm, VEX_Vcvtpd2dq_xmm_ymmm256, xmm(SPARE[0]), power),
    }
    let biases = asm.words::<8>(|_| 2 * bias);
    emit!(asm, VEX_Vpaddd_ymm_ymm_ymmm256, rest, rest, biases);
    emit!(asm, VEX_Vpsrld_ymm_ymm_imm8, half, rest, 1);
    emit!(asm, VEX_Vpsubd_ymm_ymm_ymmm256, rest, rest, half);
    for factor in SPARE {
        if kind == Kind::F64 {
            emit!(asm, VEX_Vpmovzxdq_ymm_xmmm128, ymm(factor), xmm(factor));
        }
        emit!(asm, by_width(kind, VEX_Vpslld_ymm_ymm_imm8, VEX_Vpsllq_ymm_ymm_imm8), ymm(factor), ymm(factor), shift);
    }
    binary(asm, RowOp::Mul, kind, to, x, half)?;
    binary(asm, RowOp::Mul, kind, to, to, rest)
}

/// Reads the exponent's bits as the fraction of a float whose last place is 1. A denormal is raised first.
fn exponent(asm: &mut Asm, kind: Kind, to: Register, x: Register) -> Option<()> {
    let [is_denormal, bits] = SPARE.map(ymm);
    let (shift, bias) = format(kind);
    let unit = libm::exp2(shift.into());
    let least = libm::exp2(1.0 - f64::from(bias));
    let [unit, least, zero, raise] = [unit, least, unit + f64::from(bias), shift.into()].map(|v| splat(asm, kind, v));
    emit!(asm, compare_code(kind), is_denormal, x, least, predicate(Compare::Lt));
    emit!(asm, encoding(RowOp::Mul, kind)?, bits, x, unit);
    emit!(asm, VEX_Vblendvps_ymm_ymm_ymmm256_ymm, bits, x, bits, is_denormal);
    emit!(asm, by_width(kind, VEX_Vpsrld_ymm_ymm_imm8, VEX_Vpsrlq_ymm_ymm_imm8), bits, bits, shift);
    emit!(asm, VEX_Vpor_ymm_ymm_ymmm256, bits, bits, unit);
    emit!(asm, encoding(RowOp::Sub, kind)?, bits, bits, zero);
    emit!(asm, VEX_Vpand_ymm_ymm_ymmm256, is_denormal, is_denormal, raise);
    binary(asm, RowOp::Sub, kind, to, bits, is_denormal)
}
