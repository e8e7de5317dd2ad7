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
pub struct Windows {
    pub stride: i64,
    dilation: i64,
    /// The padding before the axis and after it.
    pub pads: [i64; 2],
    pub count: usize,
}

impl Windows {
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
    fn stated(&self, axis: usize, axes: usize) -> Windows {
        let entry = |list: &[i64], at: usize, default: i64| list.get(at).copied().unwrap_or(default);
        let pads = [axis, axes + axis].map(|at| entry(self.pads, at, 0));
        Windows { stride: entry(self.strides, axis, 1), dilation: entry(self.dilations, axis, 1), pads, count: 0 }
    }

    fn halves(&self, total: i64) -> [i64; 2] {
        let smaller = total.div_euclid(2);
        if self.padding == Padding::SameUpper { [smaller, total - smaller] } else { [total - smaller, smaller] }
    }

    /// The windows over these spatial sizes.
    pub fn windows(&self, sizes: &[usize], kernel: &[usize]) -> Vec<Windows> {
        let along = |(axis, &size): (usize, &usize)| {
            let windows = self.stated(axis, sizes.len());
            let size = size as i64;
            let extent = windows.extent(kernel[axis]);
            let starts = (-windows.pads[0]..).step_by(windows.stride as usize);
            if self.padding != Padding::Explicit {
                let last_start = (0..size).step_by(windows.stride as usize).enumerate().last();
                let (count, overhang) = last_start.map_or((0, 0), |(last, start)| (last + 1, start + extent - size));
                return Windows { pads: self.halves(overhang.max(0)), count, ..windows };
            }
            let end = size + windows.pads[1];
            // With `ceil`, a window counts if it starts before the far padding, and the one before it left something over.
            let fits = |&start: &i64| match self.ceil {
                true => start < size && start - windows.stride + extent < end,
                false => start + extent <= end,
            };
            Windows { count: starts.take_while(fits).count(), ..windows }
        };
        sizes.iter().enumerate().map(along).collect()
    }

    /// For a transposed convolution, whose windows lie on its result: `count` is the size of that result.
    pub fn transposed(&self, sizes: &[usize], kernel: &[usize], extra: &[i64], wanted: &[usize]) -> Vec<Windows> {
        let along = |(axis, &size): (usize, &usize)| {
            let windows = self.stated(axis, sizes.len());
            let covered =
                windows.stride * (size as i64 - 1) + windows.extent(kernel[axis]) + extra.get(axis).unwrap_or(&0);
            let (pads, result) = match wanted.get(axis) {
                Some(&wanted) => (self.halves((covered - wanted as i64).max(0)), wanted as i64),
                None if self.padding == Padding::Explicit => {
                    (windows.pads, covered - windows.pads[0] - windows.pads[1])
                }
                None => (self.halves(covered - size as i64 * windows.stride), size as i64 * windows.stride),
            };
            Windows { pads, count: result as usize, ..windows }
        };
        sizes.iter().enumerate().map(along).collect()
    }
}
