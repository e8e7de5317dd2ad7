//! The block formats of GGUF, each decoded by a small graph of primitives.

use crate::error::{Result, ensure};
use crate::ir::{Expr, concat, select};
use crate::shape::{Dim, Shape};
use crate::tensor::{DType, Tensor};

/// The most blocks of one tensor.
const MAX_BLOCKS: i64 = 1 << 28;

/// The blocks of a GGUF tensor, one to a row, each byte as an i32.
#[derive(Clone, Copy)]
struct Blocks<'g>(Expr<'g>);

/// A format's name, the values and the bytes of one block, and its decoder.
type Format = (&'static str, usize, usize, for<'g> fn(Blocks<'g>) -> Expr<'g>);

/// The formats whose values follow from arithmetic or a table of 16. The others need GGML's large codebooks.
const FORMATS: &[Format] = &[
    ("q4_0", 32, 18, |b| scaled(b.half(0), b.fields(2, 16, 4, 16) - 8)),
    ("q4_1", 32, 20, |b| scaled(b.half(0), b.fields(4, 16, 4, 16)) + b.half(2)),
    ("q5_0", 32, 22, |b| scaled(b.half(0), b.fields(6, 16, 4, 16) + b.fields(2, 4, 1, 1) * 16 - 16)),
    ("q5_1", 32, 24, |b| scaled(b.half(0), b.fields(8, 16, 4, 16) + b.fields(4, 4, 1, 1) * 16) + b.half(2)),
    ("q8_0", 32, 34, |b| scaled(b.half(0), b.signed(2, 32))),
    ("q8_1", 32, 36, |b| scaled(b.half(0), b.signed(4, 32))),
    ("q8_k", 256, 292, |b| scaled(b.number(0, 4).bitcast(DType::F32), b.signed(4, 256))),
    ("q2_k", 256, 84, |b| {
        let steps = scaled(b.half(80), b.bytes(0, 16) & 15);
        let floors = scaled(b.half(82), b.bytes(0, 16) >> 4);
        scaled(steps, b.fields(16, 64, 2, 32)) - repeated(floors, 256.into())
    }),
    ("q3_k", 256, 110, |b| {
        let steps = scaled(b.half(108), b.fields(96, 8, 4, 8) + b.fields(104, 4, 2, 4) * 16 - 32);
        scaled(steps, b.fields(32, 64, 2, 32) + b.fields(0, 32, 1, 32) * 4 - 4)
    }),
    ("q4_k", 256, 144, |b| b.with_floors(b.fields(16, 128, 4, 32))),
    ("q5_k", 256, 176, |b| b.with_floors(b.fields(48, 128, 4, 32) + b.fields(16, 32, 1, 32) * 16)),
    ("q6_k", 256, 210, |b| {
        scaled(scaled(b.half(208), b.signed(192, 16)), b.fields(0, 128, 4, 64) + b.fields(128, 64, 2, 32) * 16 - 32)
    }),
    ("iq4_nl", 32, 18, |b| scaled(b.half(0), looked_up(UNEVEN_LEVELS, b.fields(2, 16, 4, 16)))),
    ("iq4_xs", 256, 136, |b| {
        let steps = scaled(b.half(0), b.fields(4, 4, 4, 1) + b.fields(2, 2, 2, 1) * 16 - 32);
        scaled(steps, looked_up(UNEVEN_LEVELS, b.fields(8, 128, 4, 16)))
    }),
    ("tq1_0", 256, 54, |b| {
        scaled(b.half(52), concat(&[b.trits(0, 32, 5), b.trits(32, 16, 5), b.trits(48, 4, 4)], 1) - 1)
    }),
    ("tq2_0", 256, 66, |b| scaled(b.half(64), b.fields(0, 64, 2, 32) - 1)),
    ("q1_0", 128, 18, |b| scaled(b.half(0), b.fields(2, 16, 1, 1) * 2 - 1)),
    ("q2_0", 64, 18, |b| scaled(b.half(0), b.fields(2, 16, 2, 1) - 1)),
    ("mxfp4", 32, 17, |b| {
        let step = looked_up((0..256).map(|exponent| 2f64.powi(exponent - 128)), b.bytes(0, 1));
        scaled(step, looked_up(TWICE_FP4, b.fields(1, 16, 4, 16)))
    }),
    ("nvfp4", 64, 36, |b| {
        // Half of an unsigned e4m3 float, whose NaN counts as 0.
        let exponent = (b.bytes(0, 4) >> 3) & 15;
        let mantissa = b.bytes(0, 4) & 7;
        let units = select(exponent.eq(0), mantissa, (mantissa + 8) << (exponent - 1).maximum(0));
        let steps = select(b.bytes(0, 4).eq(127), 0, units).cast(DType::F32) / 1024.0;
        scaled(steps, looked_up(TWICE_FP4, b.fields(4, 32, 4, 8)))
    }),
];

const UNEVEN_LEVELS: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];
const TWICE_FP4: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];

fn looked_up<'g>(table: impl IntoIterator<Item = impl Into<f64>>, codes: Expr<'g>) -> Expr<'g> {
    let table: Vec<f32> = table.into_iter().map(|value| value.into() as f32).collect();
    codes.builder().constant(Tensor::new(&[table.len()], table)).gather(codes, 0, 0)
}

/// Repeats each column until there are this many.
fn repeated(x: Expr, columns: Dim) -> Expr {
    x.spread([x.dim(0), x.dim(1), columns / x.dim(1)].into(), &[2]).reshape([x.dim(0), columns])
}

/// Each run of codes times its own step.
fn scaled<'g>(steps: Expr<'g>, codes: Expr<'g>) -> Expr<'g> {
    repeated(steps, codes.dim(1)) * codes.cast(DType::F32)
}

impl<'g> Blocks<'g> {
    fn bytes(self, start: usize, count: usize) -> Expr<'g> {
        self.0.narrow(1, start, count)
    }

    fn signed(self, start: usize, count: usize) -> Expr<'g> {
        (self.bytes(start, count) ^ 128) - 128
    }

    /// A little-endian integer.
    fn number(self, start: usize, count: usize) -> Expr<'g> {
        (1..count).fold(self.bytes(start, 1), |low, byte| low | (self.bytes(start + byte, 1) << (8 * byte as i32)))
    }

    fn half(self, start: usize) -> Expr<'g> {
        self.number(start, 2).cast(DType::U16).bitcast(DType::F16).widened()
    }

    /// The fields of `bits` in some bytes. Each run of bytes gives all its lowest fields, then all the next, and so on.
    fn fields(self, start: usize, count: usize, bits: i32, run: usize) -> Expr<'g> {
        let runs = self.bytes(start, count).split_axis(1, &[(count / run).into(), Dim::ONE, run.into()]);
        let shifts = self.0.builder().iota(8 / bits).cast(DType::I32).unsqueeze(&[1]) * bits;
        ((runs >> shifts) & ((1 << bits) - 1)).flatten_around(1)
    }

    /// The first digits of each byte, read as a fraction of 256 in base 3.
    fn trits(self, start: usize, count: usize, digits: u32) -> Expr<'g> {
        let digit = |place: u32| (((self.bytes(start, count) * 3i32.pow(place)) & 255) * 3) >> 8;
        concat(&(0..digits).map(digit).collect::<Vec<_>>(), 1)
    }

    /// Applies the eight steps and floors of 6 bits each that follow a block's two f16 factors.
    fn with_floors(self, codes: Expr<'g>) -> Expr<'g> {
        let six_bits = |first: usize, nibble: i32| {
            let later = ((self.bytes(12, 4) >> nibble) & 15) + (self.bytes(first, 4) >> 6) * 16;
            concat(&[self.bytes(first, 4) & 63, later], 1)
        };
        scaled(scaled(self.half(0), six_bits(4, 0)), codes)
            - repeated(scaled(self.half(2), six_bits(8, 4)), codes.dim(1))
    }
}

/// Decodes the bytes of a GGUF tensor to f32. `None` if the format is not among ours.
pub fn dequantize<'g>(bytes: Expr<'g>, format: &str, shape: Shape) -> Result<Option<Expr<'g>>> {
    let Some(&(_, values, size, decode)) = FORMATS.iter().find(|(name, ..)| *name == format) else { return Ok(None) };
    ensure!(bytes.dtype() == DType::U8, "the packed data must be u8, but it is {}", bytes.ty());
    ensure!(shape.last().is_some_and(|&row| row % values == 0), "a row of {shape} is not whole blocks of {values}");
    let count = shape.numel() / values;
    let blocks = bytes.assume_shape([count * size].into()).reshape([count, size.into()]).cast(DType::I32);
    ensure!(count.surely_at_most(MAX_BLOCKS), "{count} blocks are over the limit of 2^28");
    Ok(Some(decode(Blocks(blocks)).reshape(shape)))
}
