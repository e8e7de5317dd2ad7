//! How accurate each dtype is expected to be.

use crate::tensor::DType;

/// The errors that a dtype is allowed.
#[derive(Clone, Copy)]
pub struct Allowance {
    /// Of one node, as a share of each element: what a good approximation reaches. A half is computed in f32, and gets two
    /// units in the last place.
    pub node: f64,
    /// Of a value after a long computation, as a share of its tensor's scale.
    pub value: f64,
    /// Of a gradient, as a share of its norm.
    pub gradient: f64,
    /// What may be flushed to 0. The subnormal numbers of f16 are too large for that.
    pub underflow: f64,
    /// The magnitude below which it loses digits.
    pub least_scale: f64,
}

impl Allowance {
    pub fn of(dtype: DType) -> Self {
        let single = Self {
            node: 1e-5,
            value: 5e-5,
            gradient: 2e-4,
            underflow: f32::MIN_POSITIVE.into(),
            least_scale: (f32::MIN_POSITIVE / f32::EPSILON).into(),
        };
        let double = Self {
            node: 1e-12,
            value: 1e-11,
            gradient: 1e-6,
            underflow: f64::MIN_POSITIVE,
            least_scale: f64::MIN_POSITIVE / f64::EPSILON,
        };
        match dtype {
            DType::F64 => double,
            DType::F32 => single,
            DType::BF16 => Self { node: 1.6e-2, value: 2e-2, gradient: 6e-2, ..single },
            DType::F16 => Self {
                node: 2e-3,
                value: 3e-3,
                gradient: 8e-3,
                underflow: 2.0 * half::f16::MIN_POSITIVE_SUBNORMAL.to_f64(),
                least_scale: half::f16::MIN_POSITIVE.to_f64(),
            },
            // These must be equal, and make no float that is computed from them coarser than f64.
            DType::Bool | DType::I8 | DType::I16 | DType::I32 | DType::I64 => double,
            DType::U8 | DType::U16 | DType::U32 | DType::U64 => double,
        }
    }
}
