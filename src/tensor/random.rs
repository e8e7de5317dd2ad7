//! The counter-based generator behind the `random` primitive: SplitMix64.

use super::DType;

/// A sequence of random numbers that can be read at any index.
#[derive(Clone, Copy)]
pub struct Stream {
    key: u64,
}

impl Stream {
    /// The step between states.
    pub const GAMMA: u64 = 0x9E37_79B9_7F4A_7C15;

    /// The mixer: `z = (z ^ (z >> shift)) * multiplier` for each pair in turn.
    pub const ROUNDS: [(u32, u64); 3] = [(30, 0xBF58_476D_1CE4_E5B9), (27, 0x94D0_49BB_1331_11EB), (31, 1)];

    /// The stream whose key is `mix(mix(seed) + (stream + 1) * GAMMA)`.
    pub fn new(seed: u64, stream: u32) -> Self {
        Self { key: Self { key: mix(seed) }.bits(stream.into()) }
    }

    /// How many of a word's top bits make a float of this type, which is f32 or f64.
    pub fn precision(dtype: DType) -> u32 {
        if dtype == DType::F64 { f64::MANTISSA_DIGITS } else { f32::MANTISSA_DIGITS }
    }

    /// `mix(key + (index + 1) * GAMMA)`.
    #[inline]
    pub fn bits(self, index: u64) -> u64 {
        mix(self.key.wrapping_add(index.wrapping_add(1).wrapping_mul(Self::GAMMA)))
    }

    /// A number in `[0, 1)` that `dtype` holds exactly.
    #[inline]
    pub fn uniform(self, index: u64, dtype: DType) -> f64 {
        let precision = Self::precision(dtype);
        (self.bits(index) >> (64 - precision)) as f64 / (1u64 << precision) as f64
    }
}

#[inline]
fn mix(state: u64) -> u64 {
    Stream::ROUNDS.iter().fold(state, |z, &(shift, multiplier)| (z ^ (z >> shift)).wrapping_mul(multiplier))
}
