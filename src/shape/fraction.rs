//! Floats that scale sizes, read as the fractions that they stand for.

/// The largest numerator or denominator. Its product with a size stays far from overflow.
const MAX_PART: f64 = (1 << 30) as f64;

/// The first convergent `[numerator, denominator]` that rounds to the same f32: 0.7 is 7/10, though f32 holds less.
pub fn simplest_fraction(value: f64) -> Option<[i64; 2]> {
    let mut earlier = [0.0, 1.0];
    let mut latest = [1.0, 0.0];
    let mut rest = value.abs();
    while rest.is_finite() {
        (earlier, latest) = (latest, [0, 1].map(|part| rest.floor() * latest[part] + earlier[part]));
        let [numerator, denominator] = latest;
        if numerator.max(denominator) > MAX_PART {
            return None;
        }
        if (numerator / denominator) as f32 == value.abs() as f32 {
            return Some([numerator.copysign(value) as i64, denominator as i64]);
        }
        rest = 1.0 / rest.fract();
    }
    None
}
