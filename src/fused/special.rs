//! Special functions of one f64, by slow and plain methods.

/// By bisection.
pub fn erf_inv(x: f64) -> f64 {
    let size = x.abs();
    if size >= 1.0 || x.is_nan() {
        return if size == 1.0 { x * f64::INFINITY } else { f64::NAN };
    }
    let is_below = |y: f64| if size < 0.5 { libm::erf(y) < size } else { libm::erfc(y) > 1.0 - size };
    // Positive floats are in the order of their bits.
    let [mut low, mut high] = [0, 6f64.to_bits()];
    while low < high {
        let middle = low.midpoint(high);
        if is_below(f64::from_bits(middle)) { low = middle + 1 } else { high = middle }
    }
    f64::from_bits(low).copysign(x)
}

/// `(-1)^(n + 1) n! Σ (x + k)^-(n + 1)`, with an integral for the far terms.
pub fn polygamma(order: i32, x: f64) -> f64 {
    const TERMS: f64 = 4000.0;
    if x < 0.0 && x == x.floor() && order == 0 {
        return f64::NAN;
    }
    let term = |z: f64| z.powi(-order - 1);
    let sum_from = |start: f64| {
        let far = start + TERMS;
        let integral = if order == 0 { -far.ln() } else { far.powi(-order) / f64::from(order) };
        let rest = integral + term(far) * (0.5 + f64::from(order + 1) / (12.0 * far));
        (0..TERMS as i32).rev().fold(rest, |sum, k| sum + term(start + f64::from(k)))
    };
    let factor = -(1..=order).map(|k| -f64::from(k)).product::<f64>();
    if x >= 0.0 || x.is_nan() {
        return factor * sum_from(x);
    }
    // The terms below 0 are those from `1 - fraction` on, mirrored, less those from `1 - x` on.
    let fraction = x - x.floor();
    let mirror = if order % 2 == 0 { -1.0 } else { 1.0 };
    factor * (sum_from(fraction) + mirror * (sum_from(1.0 - fraction) - sum_from(1.0 - x)))
}
