//! Copies elements between strided memory and the interpreter's tiles.

use bytemuck::Pod;
use half::f16;

use super::compute::{Arguments, CHUNK, Source, Tile};
use crate::exec::memory;
use crate::exec::number::Number;
use crate::ir::Reduce;
use crate::tensor::DType;

/// A line is reduced in so many totals side by side, which are then halved down to one.
const PARTIAL_TOTALS: usize = 32;
const HALVINGS: [usize; 5] = [16, 8, 4, 2, 1];

/// The elements of one access that a tile covers. It is readable or writable as `Kernel::run` says.
#[derive(Clone, Copy)]
pub struct Patch {
    pub start: *mut u8,
    pub lane: isize,
    pub line: isize,
    pub lanes: usize,
    pub lines: usize,
}

impl Patch {
    #[inline(always)]
    fn at<T>(self, line: usize, lane: usize) -> *mut T {
        self.start.wrapping_offset(line as isize * self.line + lane as isize * self.lane).cast()
    }

    /// The same elements as one line, if the lines follow each other.
    #[inline(always)]
    pub fn joined(self) -> Self {
        match self.line == self.lane * self.lanes as isize {
            true => Self { lanes: self.lanes * self.lines, lines: 1, ..self },
            false => self,
        }
    }

    /// The patch itself, if it is whole chunks of aligned elements of this size.
    #[inline(always)]
    pub fn as_source(self, size: usize) -> Option<Source> {
        let is_dense = self.lines == 1 && self.lane == size as isize && self.lanes.is_multiple_of(CHUNK);
        (is_dense && self.start.addr().is_multiple_of(size)).then(|| Source::dense(self.start))
    }

    /// # Safety
    /// The patch is readable, and its elements are `S`.
    #[inline(always)]
    unsafe fn read<S: Copy, T: Pod>(self, out: &mut Tile, widen: impl Fn(S) -> T) {
        for (line, out) in out.as_mut::<T>().chunks_mut(self.lanes).take(self.lines).enumerate() {
            let first = self.at::<S>(line, 0);
            // SAFETY: these are the patch's elements.
            unsafe {
                if self.lane == 0 {
                    out.fill(widen(first.read_unaligned()));
                } else if self.lane == size_of::<S>() as isize {
                    out.iter_mut().enumerate().for_each(|(lane, out)| *out = widen(first.add(lane).read_unaligned()));
                } else {
                    out.iter_mut()
                        .enumerate()
                        .for_each(|(lane, out)| *out = widen(self.at::<S>(line, lane).read_unaligned()));
                }
            }
        }
    }

    /// Replaces each element with a function of itself and its value in the tile.
    ///
    /// # Safety
    /// The patch is writable, and its elements are `S`. There is a value for each and no more.
    #[inline(always)]
    unsafe fn update<S: Copy, T: Copy>(self, values: &[T], f: impl Fn(S, T) -> S) {
        for (line, values) in values.chunks(self.lanes).enumerate() {
            let first = self.at::<S>(line, 0);
            // SAFETY: these are the patch's elements.
            let apply = |element: *mut S, value| unsafe { *element = f(*element, value) };
            if self.lane == size_of::<S>() as isize {
                values.iter().enumerate().for_each(|(lane, &value)| apply(first.wrapping_add(lane), value));
            } else {
                values.iter().enumerate().for_each(|(lane, &value)| apply(self.at(line, lane), value));
            }
        }
    }

    /// # Safety
    /// The patch is readable, and its elements have this dtype.
    #[inline(always)]
    pub(super) unsafe fn load(self, dtype: DType, out: &mut Tile) {
        // SAFETY: each arm reads elements of the dtype's size.
        unsafe {
            match dtype {
                DType::F32 | DType::I32 => self.read(out, |x: u32| x),
                DType::F64 | DType::I64 | DType::U64 => self.read(out, |x: u64| x),
                // That match names every dtype.
                _ => self.load_narrow(dtype, out),
            }
        }
    }

    /// The rarer dtypes are compiled once, and not for each instruction set.
    ///
    /// # Safety
    /// As for `load`.
    #[inline(never)]
    unsafe fn load_narrow(self, dtype: DType, out: &mut Tile) {
        // SAFETY: as in `load`.
        unsafe {
            match dtype {
                DType::F16 => self.read(out, f16::to_f32),
                DType::BF16 => self.read(out, |x: u16| u32::from(x) << 16),
                DType::Bool => self.read(out, |x: u8| f32::from(x)),
                DType::I8 => self.read(out, |x: i8| i32::from(x)),
                DType::U8 => self.read(out, |x: u8| i32::from(x)),
                DType::I16 => self.read(out, |x: i16| i32::from(x)),
                DType::U16 => self.read(out, |x: u16| i32::from(x)),
                DType::U32 => self.read(out, |x: u32| i64::from(x)),
                DType::F32 | DType::I32 | DType::F64 | DType::I64 | DType::U64 => unreachable!("`load` reads {dtype}"),
            }
        }
    }

    /// # Safety
    /// The patch is writable, its elements have this dtype, and `args` has as many.
    #[inline(always)]
    pub(super) unsafe fn store(self, dtype: DType, args: &Arguments) {
        // SAFETY: each arm writes elements of the dtype's size.
        unsafe {
            match dtype {
                DType::F32 | DType::I32 => self.update(args.get(0), |_, x: u32| x),
                DType::F64 | DType::I64 | DType::U64 => self.update(args.get(0), |_, x: u64| x),
                // That match names every dtype.
                _ => self.store_narrow(dtype, args),
            }
        }
    }

    /// Stores past the cache.
    ///
    /// # Safety
    /// As for `store`, on dense elements of the argument's own dtype.
    #[inline(always)]
    pub(super) unsafe fn stream(self, args: &Arguments) {
        let bytes: &[u8] = match args.inst.kind.is_wide() {
            true => bytemuck::cast_slice(args.get::<u64>(0)),
            false => bytemuck::cast_slice(args.get::<u32>(0)),
        };
        for (line, bytes) in bytes.chunks(bytes.len() / self.lines).enumerate() {
            // SAFETY: these are the patch's elements.
            unsafe { memory::stream(self.at(line, 0), bytes) };
        }
    }

    /// # Safety
    /// As for `store`.
    #[inline(never)]
    unsafe fn store_narrow(self, dtype: DType, args: &Arguments) {
        // SAFETY: as in `store`.
        unsafe {
            match dtype {
                DType::F16 => self.update(args.get(0), |_, x| f16::from_f32(x)),
                DType::BF16 => self.update(args.get(0), |_, x: u32| (x >> 16) as u16),
                DType::Bool => self.update(args.get(0), |_, x: u32| u8::from(x != 0)),
                DType::I8 | DType::U8 => self.update(args.get(0), |_, x: u32| x as u8),
                DType::I16 | DType::U16 => self.update(args.get(0), |_, x: u32| x as u16),
                DType::U32 => self.update(args.get(0), |_, x: u64| x as u32),
                DType::F32 | DType::I32 | DType::F64 | DType::I64 | DType::U64 => {
                    unreachable!("`store` writes {dtype}")
                }
            }
        }
    }

    /// # Safety
    /// As for `update`, on elements of the values' type.
    #[inline(always)]
    pub(super) unsafe fn accumulate<T: Number>(self, op: Reduce, identity: T, values: &[T]) {
        // SAFETY: a reduction's memory holds its kind's own dtype.
        unsafe {
            match op {
                Reduce::Sum => self.accumulate_with(values, identity, |x| x, T::plus),
                Reduce::Prod => self.accumulate_with(values, identity, |x| x, T::times),
                Reduce::Max => self.accumulate_with(values, identity, |x| x, T::larger),
                Reduce::Min => self.accumulate_with(values, identity, |x| x, T::smaller),
            }
        }
    }

    /// # Safety
    /// As for `update`, on elements of f64.
    #[inline(always)]
    pub(super) unsafe fn add_widened(self, values: &[f32]) {
        // SAFETY: the caller's.
        unsafe { self.accumulate_with(values, 0.0, f64::from, f64::plus) }
    }

    /// # Safety
    /// As for `update`, on elements of the values' type.
    #[inline(never)]
    pub(super) unsafe fn accumulate_integers<T: Number>(self, op: Reduce, identity: T, values: &[T]) {
        // SAFETY: as in `accumulate`.
        unsafe { self.accumulate(op, identity, values) }
    }

    /// # Safety
    /// As for `update`, on elements of `T`.
    #[inline(always)]
    unsafe fn accumulate_with<V: Copy, T: Copy>(
        self,
        values: &[V],
        identity: T,
        widen: impl Fn(V) -> T,
        f: impl Fn(T, T) -> T,
    ) {
        if self.lane != 0 || self.lanes < PARTIAL_TOTALS {
            // SAFETY: as in `accumulate`.
            return unsafe { self.update(values, |total, value| f(total, widen(value))) };
        }
        for (line, values) in values.chunks(self.lanes).enumerate() {
            let (vectors, rest) = values.as_chunks::<PARTIAL_TOTALS>();
            let mut partial = [identity; PARTIAL_TOTALS];
            for vector in vectors {
                (0..PARTIAL_TOTALS).for_each(|lane| partial[lane] = f(partial[lane], widen(vector[lane])));
            }
            rest.iter().zip(&mut partial).for_each(|(&value, partial)| *partial = f(*partial, widen(value)));
            for half in HALVINGS {
                (0..half).for_each(|lane| partial[lane] = f(partial[lane], partial[lane + half]));
            }
            let total = self.at::<T>(line, 0);
            // SAFETY: as in `accumulate`.
            unsafe { *total = f(*total, partial[0]) };
        }
    }

    #[inline(always)]
    pub(super) fn prefetch(self) {
        for line in 0..self.lines {
            for offset in (0..self.lanes as isize * self.lane).step_by(memory::CACHE_LINE) {
                memory::prefetch(self.at::<u8>(line, 0).wrapping_offset(offset));
            }
        }
    }
}
