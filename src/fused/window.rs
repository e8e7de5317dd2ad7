//! Where sliding windows lie, worked out from an op's attributes by ONNX's text, and apart from the rules.

use crate::ir::keywords;

keywords! {
    /// Where the padding comes from. The two `same` modes pad for `ceil(size / stride)` results, and put an odd
    /// element at the far (`upper`) or the near (`lower`) end.
    pub enum Padding { Explicit = "explicit", SameUpper = "same_upper", SameLower = "same_lower" }
}

/// The attributes of a window. An empty list stands for the default on every axis.
pub struct Sliding<'a> {
    pub strides: &'a [i64],
    pub dilations: &'a [i64],
    pub pads: &'a [i64],
    pub padding: Padding,
    pub ceil: bool,
}

/// The windows along one axis.
pub struct Line {
    pub stride: i64,
    dilation: i64,
    /// The padding before the axis and after it.
    pub pads: [i64; 2],
    pub windows: usize,
}

impl Line {
    /// Where a tap of a window lies, counted from the first element.
    pub fn position(&self, window: usize, tap: usize) -> i128 {
        window as i128 * i128::from(self.stride) + tap as i128 * i128::from(self.dilation) - i128::from(self.pads[0])
    }

    fn extent(&self, kernel: usize) -> i64 {
        self.dilation * (kernel as i64 - 1) + 1
    }
}

impl Sliding<'_> {
    /// An axis with its stated padding, and no windows yet.
    fn stated(&self, axis: usize, axes: usize) -> Line {
        let entry = |list: &[i64], at: usize, default: i64| list.get(at).copied().unwrap_or(default);
        let pads = [axis, axes + axis].map(|at| entry(self.pads, at, 0));
        Line { stride: entry(self.strides, axis, 1), dilation: entry(self.dilations, axis, 1), pads, windows: 0 }
    }

    fn halves(&self, total: i64) -> [i64; 2] {
        let smaller = total.div_euclid(2);
        if self.padding == Padding::SameUpper { [smaller, total - smaller] } else { [total - smaller, smaller] }
    }

    /// The windows over these spatial sizes.
    pub fn lines(&self, sizes: &[usize], kernel: &[usize]) -> Vec<Line> {
        let line = |(axis, &size): (usize, &usize)| {
            let line = self.stated(axis, sizes.len());
            let (size, extent) = (size as i64, line.extent(kernel[axis]));
            let starts = (-line.pads[0]..).step_by(line.stride as usize);
            if self.padding != Padding::Explicit {
                let last_start = (0..size).step_by(line.stride as usize).enumerate().last();
                let (windows, overhang) = last_start.map_or((0, 0), |(last, start)| (last + 1, start + extent - size));
                return Line { pads: self.halves(overhang.max(0)), windows, ..line };
            }
            let end = size + line.pads[1];
            // With `ceil`, a window counts if it starts before the far padding, and the one before it left something over.
            let counts = |&start: &i64| match self.ceil {
                true => start < size && start - line.stride + extent < end,
                false => start + extent <= end,
            };
            Line { windows: starts.take_while(counts).count(), ..line }
        };
        sizes.iter().enumerate().map(line).collect()
    }

    /// For a transposed convolution, whose windows lie on its result: `windows` is the size of that result.
    pub fn transposed(&self, sizes: &[usize], kernel: &[usize], extra: &[i64], wanted: &[usize]) -> Vec<Line> {
        let line = |(axis, &size): (usize, &usize)| {
            let line = self.stated(axis, sizes.len());
            let covered = line.stride * (size as i64 - 1) + line.extent(kernel[axis]) + extra.get(axis).unwrap_or(&0);
            let (pads, result) = match wanted.get(axis) {
                Some(&wanted) => (self.halves((covered - wanted as i64).max(0)), wanted as i64),
                None if self.padding == Padding::Explicit => (line.pads, covered - line.pads[0] - line.pads[1]),
                None => (self.halves(covered - size as i64 * line.stride), size as i64 * line.stride),
            };
            Line { pads, windows: result as usize, ..line }
        };
        sizes.iter().enumerate().map(line).collect()
    }
}
