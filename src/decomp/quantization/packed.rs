//! Small codes packed into words, lowest bit first.

use crate::error::{Result, bail};
use crate::ir::{Expr, einsum};
use crate::shape::{Dim, Shape};
use crate::tensor::{DType, Tensor};

/// Each run of `count` codes below `radix` is stored as one number, the first code as its lowest digit.
pub struct Packing {
    /// The value of each digit's place.
    places: Vec<i64>,
    radix: i64,
    /// The bits of one number.
    width: usize,
}

impl Packing {
    pub fn new(radix: i64, count: i64) -> Result<Self> {
        let range = u32::try_from(count).ok().and_then(|count| radix.checked_pow(count));
        let Some(range) = range.filter(|_| (2..=256).contains(&radix) && count > 0) else {
            bail!("{count} codes below {radix} cannot be packed: the radix is 2 to 256, and a group has 1 to 63 bits");
        };
        let places = (0..count as u32).map(|place| radix.pow(place)).collect();
        Ok(Self { places, radix, width: (range - 1).ilog2() as usize + 1 })
    }

    fn places<'g>(&self, beside: Expr<'g>) -> Expr<'g> {
        beside.builder().constant(Tensor::new(&[self.places.len()], self.places.clone()))
    }

    /// Packs the last axis into words of this dtype.
    pub fn pack<'g>(&self, codes: Expr<'g>, word: DType) -> Expr<'g> {
        let last = codes.rank() - 1;
        let groups =
            in_runs(codes.cast(DType::I64), last, codes.dim(last).div_ceil(self.places.len()), self.places.len());
        let numbers = einsum("...k,k->...", [groups, self.places(codes)]);
        let words = (codes.dim(last).div_ceil(self.places.len()) * self.width).div_ceil(8 * word.size());
        regrouped(numbers, last, self.width, words, 8 * word.size()).cast(word)
    }

    /// Unpacks `count` codes from the last axis.
    pub fn unpack<'g>(&self, words: Expr<'g>, count: Dim) -> Expr<'g> {
        let last = words.rank() - 1;
        let bits = 8 * words.dtype().size();
        let groups = count.div_ceil(self.places.len());
        let words = words.assume_shape(words.shape().with(last, (groups * self.width).div_ceil(bits)));
        let numbers = regrouped(words.cast(DType::I64), last, bits, groups, self.width);
        let digits = numbers.unsqueeze(&[last + 1]) / self.places(words) % self.radix;
        digits.reshape(words.shape().with(last, groups * self.places.len())).narrow(last, 0, count).cast(DType::U8)
    }
}

/// The last axis as `runs` runs of `length`, cut or padded with zeros to fill them.
fn in_runs(x: Expr, last: usize, runs: Dim, length: usize) -> Expr {
    let kept = x.shape().get(last).map_or(Dim::ZERO, |size| size.minimum(runs * length));
    x.narrow(last, 0, kept).pad_axis(last, 0, runs * length - kept, 0).split_axis(last, &[runs, length.into()])
}

/// Reads the bits of numbers that are `from` bits wide as `count` numbers that are `to` bits wide.
fn regrouped(numbers: Expr, last: usize, from: usize, count: Dim, to: usize) -> Expr {
    let builder = numbers.builder();
    let bits = (numbers.unsqueeze(&[last + 1]) >> builder.iota(from)) & 1;
    let flat = bits.reshape(
        numbers.shape().iter().enumerate().map(|(axis, &n)| if axis == last { n * from } else { n }).collect::<Shape>(),
    );
    einsum("...k,k->...", [in_runs(flat, last, count, to), builder.size(1) << builder.iota(to)])
}
