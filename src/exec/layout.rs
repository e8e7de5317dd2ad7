//! Where a value's elements are in a buffer, as a function of their row-major index.
//!
//! A layout does not know the value's shape, so a reshape leaves it alone. It is canonical: equal functions are equal.

use smallvec::SmallVec;

pub type Extents = SmallVec<[usize; 6]>;
pub type Strides = SmallVec<[isize; 6]>;
pub type Runs = SmallVec<[Run; 4]>;

/// So many elements, so far apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Run {
    pub size: usize,
    pub stride: isize,
}

/// Nested runs, outermost first. None has size 1, and no two neighbours could be one.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Layout {
    pub offset: isize,
    runs: Runs,
}

/// A transpose, broadcast, slice, reversal or sliding window, or any mixture of them.
#[derive(Clone, Default)]
pub struct Reindexing {
    /// The first position on each axis of the operand. Missing ones are 0.
    pub starts: Extents,
    pub axes: SmallVec<[AxisMap; 6]>,
}

/// An axis of a reindexing's result.
#[derive(Clone, Copy)]
pub struct AxisMap {
    pub size: usize,
    /// The operand's axis that it runs along, and by how much. Without one it repeats.
    pub along: Option<(usize, isize)>,
}

impl AxisMap {
    pub fn along(axis: usize, size: usize, step: isize) -> Self {
        Self { size, along: Some((axis, step)) }
    }

    pub fn repeat(size: usize) -> Self {
        Self { size, along: None }
    }
}

impl Reindexing {
    pub fn new(axes: impl IntoIterator<Item = AxisMap>) -> Self {
        Self { starts: Extents::new(), axes: axes.into_iter().collect() }
    }

    /// These axes of a shape, whole and in this order. The others stay at position 0.
    pub fn pick(shape: &[usize], axes: impl IntoIterator<Item = usize>) -> Self {
        Self::new(axes.into_iter().map(|axis| AxisMap::along(axis, shape[axis], 1)))
    }

    pub fn window(starts: &[usize], sizes: &[usize]) -> Self {
        Self { starts: starts.into(), ..Self::pick(sizes, 0..sizes.len()) }
    }
}

impl Layout {
    pub fn new(offset: isize, nested: impl IntoIterator<Item = Run>) -> Self {
        let mut runs = Runs::new();
        for run in nested.into_iter().filter(|run| run.size != 1) {
            match runs.last_mut() {
                Some(outer) if outer.stride == run.stride * run.size as isize => {
                    *outer = Run { size: outer.size * run.size, ..run };
                }
                _ => runs.push(run),
            }
        }
        Self { offset, runs }
    }

    pub fn dense(count: usize) -> Self {
        Self::new(0, [Run { size: count, stride: 1 }])
    }

    /// Each layout at every position of the one before it.
    pub fn nested<'a>(layouts: impl IntoIterator<Item = &'a Self> + Clone) -> Self {
        let offset = layouts.clone().into_iter().map(|layout| layout.offset).sum();
        Self::new(offset, layouts.into_iter().flat_map(|layout| layout.runs.iter().copied()))
    }

    /// A shape stored without gaps, with its axes in this order. An axis that is not listed repeats.
    pub fn packed(shape: &[usize], order: &[usize]) -> Self {
        let mut runs: Runs = shape.iter().map(|&size| Run { size, stride: 0 }).collect();
        order.iter().rev().fold(1, |stride, &axis| {
            runs[axis].stride = stride;
            stride * shape[axis] as isize
        });
        Self::new(0, runs)
    }

    pub fn runs(&self) -> &[Run] {
        &self.runs
    }

    pub fn count(&self) -> usize {
        self.runs.iter().map(|run| run.size).product()
    }

    /// The number of elements, not counting those that a broadcast repeats.
    pub fn distinct(&self) -> usize {
        self.runs.iter().filter(|run| run.stride != 0).map(|run| run.size).product()
    }

    /// The number of elements from its first in memory to its last.
    pub fn reach(&self) -> usize {
        let (low, high) = extent(&self.runs);
        high.abs_diff(low) + 1
    }

    /// Whether it must reach some element twice, as sliding windows do.
    pub fn overlaps(&self) -> bool {
        self.distinct() > self.reach()
    }

    /// The position of the element with this row-major index.
    pub fn at(&self, mut index: usize) -> isize {
        let Some((outermost, inner)) = self.runs.split_first() else { return self.offset };
        let mut position = self.offset;
        for run in inner.iter().rev() {
            position += (index % run.size) as isize * run.stride;
            index /= run.size;
        }
        position + index as isize * outermost.stride
    }

    /// Fills a slice with the positions of the elements from this index on.
    pub fn positions_from<'a>(&self, first: usize, positions: &'a mut [isize]) -> &'a [isize] {
        let Run { size, stride } = self.runs.last().copied().unwrap_or(Run { size: 1, stride: 0 });
        let mut filled = 0;
        while filled < positions.len() {
            let start = self.at(first + filled);
            let end = positions.len().min(filled + size - (first + filled) % size);
            positions[filled..end].iter_mut().zip(0..).for_each(|(position, step)| *position = start + step * stride);
            filled = end;
        }
        positions
    }

    /// Appends the positions of all elements to an empty vector.
    pub fn list_positions(&self, positions: &mut Vec<isize>) {
        positions.push(self.offset);
        for run in self.runs.iter().rev() {
            let inner = positions.len();
            for earlier in 0..inner * (run.size - 1) {
                positions.push(positions[earlier] + run.stride);
            }
        }
    }

    /// Whether every position is one of a buffer of this length. It holds for any numbers, since nothing overflows.
    pub fn lies_within(&self, len: usize) -> bool {
        if self.runs.iter().any(|run| run.size == 0) {
            return true;
        }
        let reaches = self.runs.iter().map(|run| (run.size as i128 - 1) * run.stride as i128);
        let low = reaches.clone().map(|reach| reach.min(0)).fold(self.offset as i128, i128::saturating_add);
        let high = reaches.map(|reach| reach.max(0)).fold(self.offset as i128, i128::saturating_add);
        low >= 0 && high < len as i128
    }

    /// The runs of each axis of a shape, unless a run straddles two axes unevenly.
    fn split(&self, shape: &[usize]) -> Option<SmallVec<[Runs; 6]>> {
        let mut rest = self.runs.clone();
        let mut axes: SmallVec<[Runs; 6]> = SmallVec::from_elem(Runs::new(), shape.len());
        for (runs, &size) in axes.iter_mut().zip(shape).rev() {
            let mut left = size;
            while left > 1 {
                let run = rest.pop()?;
                let taken = run.size.min(left);
                if !run.size.max(left).is_multiple_of(taken) {
                    return None;
                }
                if taken < run.size {
                    rest.push(Run { size: run.size / taken, stride: run.stride * taken as isize });
                }
                runs.insert(0, Run { size: taken, ..run });
                left /= taken;
            }
        }
        Some(axes)
    }

    /// The stride of each axis' innermost run, or 0 for an axis of size 1.
    pub fn strides(&self, shape: &[usize]) -> Option<Strides> {
        Some(self.split(shape)?.iter().map(|runs| runs.last().map_or(0, |run| run.stride)).collect())
    }

    /// The layout after a reindexing of a value of this shape, if there is one.
    pub fn reindexed(&self, shape: &[usize], reindexing: &Reindexing) -> Option<Self> {
        let source = self.split(shape)?;
        let start = |(runs, &start): (&Runs, &usize)| Self { offset: 0, runs: runs.clone() }.at(start);
        let offset = self.offset + source.iter().zip(&reindexing.starts).map(start).sum::<isize>();
        let mut runs = Runs::new();
        for &AxisMap { size, along } in reindexing.axes.iter().filter(|map| map.size != 1) {
            match along.map(|(axis, step)| (&source[axis][..], step, shape[axis])) {
                None => runs.push(Run { size, stride: 0 }),
                Some(([run], step, _)) => runs.push(Run { size, stride: run.stride * step }),
                Some((parts, step, whole)) if size == whole => {
                    runs.extend(parts.iter().map(|run| Run { stride: run.stride * step, ..*run }));
                }
                Some(_) => return None,
            }
        }
        Some(Self::new(offset, runs))
    }

    /// The most equal parts such that part `i` of the indices stays within part `i` of a buffer of this length.
    pub fn aligned_parts(&self, len: usize) -> usize {
        let mut parts = 1;
        for (position, run) in self.runs.iter().enumerate() {
            let (low, high) = extent(&self.runs[position + 1..]);
            let contained = self.offset + low >= 0 && self.offset + high < run.stride;
            if !contained || run.stride as usize * run.size * parts != len {
                break;
            }
            parts *= run.size;
        }
        parts
    }
}

/// The least and the greatest position that some runs reach from 0.
fn extent(runs: &[Run]) -> (isize, isize) {
    let reaches = runs.iter().map(|run| (run.size as isize - 1) * run.stride);
    reaches.fold((0, 0), |(low, high), reach| (low + reach.min(0), high + reach.max(0)))
}

/// The shape with the fewest axes on which every layout has one stride for each axis, if there is one.
pub fn common_shape<'a>(count: usize, layouts: impl IntoIterator<Item = &'a Layout>) -> Option<Extents> {
    let mut cuts = Extents::from_slice(&[1, count]);
    for layout in layouts {
        layout.runs.iter().rev().fold(1, |inner, run| {
            if !cuts.contains(&inner) {
                cuts.push(inner);
            }
            inner * run.size
        });
    }
    cuts.sort_unstable();
    cuts.dedup();
    cuts.windows(2).rev().map(|pair| pair[1].is_multiple_of(pair[0]).then(|| pair[1] / pair[0])).collect()
}

/// The axes from the largest stride to the smallest. One without a stride stays behind the axis before it.
pub fn memory_order(strides: &[isize]) -> Extents {
    let mut keys = Extents::new();
    for stride in strides {
        keys.push(if *stride == 0 { keys.last().copied().unwrap_or(usize::MAX) } else { stride.unsigned_abs() });
    }
    let mut order: Extents = (0..strides.len()).collect();
    order.sort_by_key(|&axis| std::cmp::Reverse(keys[axis]));
    order
}

/// The least divisor of `size` within a range.
pub fn divisor_in(size: usize, range: std::ops::RangeInclusive<usize>) -> Option<usize> {
    range.into_iter().find(|&divisor| size.is_multiple_of(divisor))
}

pub fn gcd(mut a: usize, mut b: usize) -> usize {
    while b != 0 {
        (a, b) = (b, a % b);
    }
    a
}
