//! A row of f32 in fixed point, so that it can meet the codes of a weight as integers.
//!
//! Each span of depths has a unit, the power of two that puts its largest element just under 2^30. An element is then two
//! digits of 16 bits. One that would keep too few bits that way, or is huge or no number, is a *stray*: it stays a float.

use pulp::{Simd, WithSimd};

/// An element has at most so many bits, and its sign.
const BITS: u32 = 30;
/// What the high digit counts in.
pub const BASE: f32 = (1 << 16) as f32;
/// An element of fewer units is a stray, so none is off by more than 2^-20 of itself.
const LEAST_UNITS: f32 = (1 << 19) as f32;
/// From here on, a span's sum might overflow before its scale brings it back.
const HUGE: f32 = 1e30;

const FRACTION_BITS: u32 = f32::MANTISSA_DIGITS - 1;

pub struct FixedRow {
    /// The high digit of each element, and the low one. Only those of a stray or of a 0 are both 0.
    pub digits: [Vec<i16>; 2],
    pub spans: Vec<Span>,
    /// With their depths.
    pub strays: Vec<(usize, f32)>,
}

pub struct Span {
    pub unit: f32,
    /// The sums of its high digits and of its low ones, times the factor.
    pub sums: [i32; 2],
}

/// Makes a `FixedRow` of whole spans.
pub struct Conversion<'a> {
    pub row: &'a [f32],
    pub span_len: usize,
    pub factor: i32,
}

impl WithSimd for Conversion<'_> {
    type Output = FixedRow;

    /// Each loop is plain enough for the compiler to vectorise.
    #[inline(always)]
    fn with_simd<S: Simd>(self, _: S) -> FixedRow {
        let Self { row, span_len, factor } = self;
        let mut digits = [vec![0; row.len()], vec![0; row.len()]];
        let mut spans = Vec::with_capacity(row.len() / span_len);
        let mut strays = Vec::new();
        for (elements, start) in row.chunks(span_len).zip((0..).step_by(span_len)) {
            let [highs, lows] = &mut digits;
            let (highs, lows) = (&mut highs[start..][..span_len], &mut lows[start..][..span_len]);
            let unit = unit_of(elements);
            let per_unit = unit.recip();
            let (mut high_sum, mut low_sum, mut stray_count) = (0, 0, 0);
            for ((&x, high), low) in elements.iter().zip(&mut *highs).zip(lows) {
                let units = x * per_unit;
                let is_held = (units.abs() >= LEAST_UNITS) & (x.abs() < HUGE);
                // SAFETY: what is held is below 2^30.
                let whole: i32 = unsafe { if is_held { units } else { 0.0 }.round_ties_even().to_int_unchecked() };
                // The low digit is signed.
                let upper = (whole + (1 << 15)) >> 16;
                (*high, *low) = (upper as i16, whole as i16);
                high_sum += upper;
                low_sum += whole - (upper << 16);
                stray_count += i32::from(!is_held & (x != 0.0));
            }
            if stray_count > 0 {
                let all = (start..).zip(elements.iter().copied()).zip(&*highs);
                strays.extend(all.filter(|&((_, x), &high)| high == 0 && x != 0.0).map(|(stray, _)| stray));
            }
            spans.push(Span { unit, sums: [high_sum * factor, low_sum * factor] });
        }
        FixedRow { digits, spans, strays }
    }
}

#[inline(always)]
fn unit_of(elements: &[f32]) -> f32 {
    let mut largest = 0;
    for x in elements {
        largest = largest.max(if x.abs() < HUGE { x.abs().to_bits() } else { 0 });
    }
    f32::from_bits(((largest >> FRACTION_BITS) + 1).saturating_sub(BITS).max(1) << FRACTION_BITS)
}
