#!/usr/bin/env python3
"""Print src/exec/row/tables.rs: the polynomials of the vector maths, as weighted least-squares fits.

python tools/fit_polynomials.py > src/exec/row/tables.rs && cargo fmt
"""

import struct
from collections.abc import Callable

import mpmath as mp

mp.mp.dps = 80
Curve = Callable[[mp.mpf], mp.mpf]


def single(value: mp.mpf) -> float:
    return float(struct.unpack("f", struct.pack("f", float(value)))[0])


def fit(target: Curve, weight: Curve, ends: tuple[float, float], terms: int, rounded: Curve) -> list[float]:
    """Rounds one coefficient at a time, and lets the later ones make up for it."""
    low, high = map(mp.mpf, ends)
    nodes = [(low + high + (high - low) * mp.cos(mp.pi * (i + 0.5) / 96)) / 2 for i in range(96)]
    samples = [(x, weight(x), target(x)) for x in nodes]
    fixed: list[float] = []
    for first in range(terms):
        basis = mp.matrix([[w * x**power for power in range(first, terms)] for x, w, _ in samples])
        rest = mp.matrix([w * (y - sum(c * x**power for power, c in enumerate(fixed))) for x, w, y in samples])
        fixed.append(rounded(mp.lu_solve(basis, rest)[0]))
    return fixed


def table(name: str, formula: str, target: Curve, weight: Curve, forms: list[tuple[tuple[float, float], int]]) -> None:
    fits = [fit(target, weight, *form, rounded) for form, rounded in zip(forms, (single, float), strict=True)]
    print(f"\n/// {formula}\npub const {name}: Table = [{', '.join(f'&{values}' for values in fits)}];")


def main() -> None:
    print("//! Polynomial coefficients, from the constant term up. `tools/fit_polynomials.py` writes this file.\n")
    print('#![expect(clippy::approx_constant, reason = "a fit may land on a known constant")]\n')
    print("/// One polynomial for f32, and one for f64.\npub type Table = [&'static [f64]; 2];")
    octave, root = (-0.3475, 0.3475), mp.sqrt
    table(
        "EXP",
        "`exp(r) = 1 + r + r^2 P(r)` for `|r| <= log(2) / 2`.",
        lambda r: (mp.expm1(r) - r) / r**2,
        lambda r: r**2 / mp.expm1(r),
        [(octave, 5), (octave, 11)],
    )
    table(
        "LOG",
        "`log((1 + s) / (1 - s)) = 2 s + s^3 P(s^2)` for `|s| <= 3 - sqrt(8)`.",
        lambda z: (2 * mp.atanh(root(z)) / root(z) - 2) / z,
        lambda z: z,
        [((0, 0.0295), 3), ((0, 0.0295), 7)],
    )
    table(
        "ERF_NEAR",
        "`erf(x) = x + x P(x^2)` for `|x| <= 7 / 8`.",
        lambda z: mp.erf(root(z)) / root(z) - 1,
        lambda z: 1,
        [((0, 0.766), 6), ((0, 0.766), 12)],
    )
    table(
        "ERF_FAR",
        "`erf(1 + t) = 1 - 2^P(t)` from `t = -1 / 8` to where it rounds to 1.",
        lambda t: mp.log(mp.erfc(1 + t), 2),
        lambda t: mp.erfc(1 + t),
        [((-0.125, 3), 6), ((-0.125, 5), 18)],
    )
    table(
        "EXP2",
        "`2^r = 1 + r P(r)` for `|r| <= 1 / 2`.",
        lambda r: (2**r - 1) / r,
        lambda r: r / 2**r,
        [((-0.5, 0.5), 5), ((-0.5, 0.5), 11)],
    )
    table(
        "SIN",
        "`sin(pi t) = t P(t^2)` for `|t| <= 1 / 2`.",
        lambda z: mp.sinpi(root(z)) / root(z),
        lambda z: 1,
        [((0, 0.25), 5), ((0, 0.25), 9)],
    )
    table(
        "ATAN",
        "`atan(t) = t + t^3 P(t^2)` for `|t| <= 1`.",
        lambda z: (mp.atan(root(z)) / root(z) - 1) / z,
        lambda z: z,
        [((0, 1), 8), ((0, 1), 20)],
    )
    rest, pieces = 1 / mp.pi, []
    for place in range(28, 28 * 8, 28):
        pieces.append(mp.floor(rest * 2**place) / 2**place)
        rest -= pieces[-1]
    print("\n/// `1 / pi` in pieces of 28 bits, whose products with an f32 are exact in f64.")
    print(f"pub const INVERSE_PI: &[f64] = &{[float(piece) for piece in pieces]};")


if __name__ == "__main__":
    main()
