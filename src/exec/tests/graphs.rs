//! Random graphs of all the primitives that reindex and combine. Their elements are small whole numbers, so that every
//! order of summing is exact and the results must be equal.

use fastrand::Rng;

use super::{Case, backends};
use crate::ir::{Builder, Conv, ConvRole, Expr, Prim, Reduce, Scan, Type, concat, select};
use crate::shape::{Axes, Shape, other_axes};
use crate::tensor::{DType, Tensor};

const BYTES: [DType; 2] = [DType::I8, DType::U8];

struct Generator<'g> {
    builder: &'g Builder,
    rng: Rng,
    inputs: Vec<Tensor>,
    values: Vec<Expr<'g>>,
    /// About the most elements of a value.
    limit: usize,
}

fn sizes(x: Expr) -> Vec<usize> {
    x.shape().known().unwrap()
}

/// Brings a sum back to where the next one is exact too.
fn bounded(x: Expr) -> Expr {
    x.minimum(7).maximum(if x.dtype().is_unsigned() { 0 } else { -7 })
}

impl<'g> Generator<'g> {
    fn pick<T: Copy>(&mut self, options: &[T]) -> T {
        options[self.rng.usize(..options.len())]
    }

    fn size(&mut self, most: usize) -> usize {
        let size = self.pick(&[1, 2, 2, 3, 4, 5, 6, 8, 12, 16, 17, 33, 64, 70, 129, 300, 1030]);
        if self.rng.usize(..150) == 0 {
            0
        } else if size > most {
            self.rng.usize(1..=most.max(1))
        } else {
            size
        }
    }

    fn shape(&mut self, rank: usize, mut room: usize) -> Vec<usize> {
        let mut shape = Vec::new();
        for _ in 0..rank {
            shape.push(self.size(room));
            room /= shape[shape.len() - 1].max(1);
        }
        self.rng.shuffle(&mut shape);
        shape
    }

    fn order(&mut self, rank: usize) -> Axes {
        let mut order: Axes = (0..rank).collect();
        self.rng.shuffle(&mut order);
        order
    }

    fn some_axes(&mut self, rank: usize) -> Axes {
        (0..rank).filter(|_| self.rng.bool()).collect()
    }

    /// An input or a weight, sometimes stored in another order.
    fn source(&mut self, dtype: DType, shape: &[usize], range: std::ops::Range<i64>) -> Expr<'g> {
        let order = if self.rng.usize(..3) == 0 { self.order(shape.len()) } else { (0..shape.len()).collect() };
        let stored: Vec<usize> = order.iter().map(|&axis| shape[axis]).collect();
        let elements = (0..shape.iter().product()).map(|_: usize| self.rng.i64(range.clone()));
        let tensor = Tensor::from_scalars(dtype, &stored, elements);
        let name = format!("x{}", self.builder.graph().nodes().len());
        if (dtype.is_float() || dtype.is_byte()) && self.rng.usize(..4) == 0 {
            return self.builder.weight(name, tensor).untranspose(&order);
        }
        self.inputs.push(tensor.clone());
        self.builder.input(name, Type::of(&tensor)).untranspose(&order)
    }

    /// An earlier value with as many elements, or else a new one.
    fn operand(&mut self, dtype: DType, shape: &[usize]) -> Expr<'g> {
        let count: usize = shape.iter().product();
        let fitting: Vec<_> =
            self.values.iter().copied().filter(|&x| sizes(x).iter().product::<usize>() == count).collect();
        match self.rng.usize(..4) {
            0 | 1 if !fitting.is_empty() => bounded(self.pick(&fitting).reshape(shape).cast(dtype)),
            2 => {
                let axes = self.some_axes(shape.len());
                let small: Vec<usize> = axes.iter().map(|&axis| shape[axis]).collect();
                self.source(dtype, &small, 0..4).broadcast_in(shape.into(), &axes)
            }
            _ => self.source(dtype, shape, if dtype.is_unsigned() { 0 } else { -3 }..4),
        }
    }

    fn step(&mut self) -> Expr<'g> {
        let x = self.values[self.values.len() - 1 - self.rng.usize(..self.values.len().min(3))];
        let shape = sizes(x);
        let dtype = x.dtype();
        let room = self.limit / shape.iter().product::<usize>().max(1);
        match self.rng.usize(..16) {
            0 => bounded(x + self.operand(dtype, &shape)),
            1 => bounded(x * self.operand(dtype, &shape)),
            2 => select(x.lt(self.operand(dtype, &shape)), self.operand(dtype, &shape), x),
            3 => bounded(x.cast(self.pick(&DType::ALL[1..]))),
            4 => x.transpose(&self.order(shape.len())),
            5 => x.reshape(self.refactor(&shape)),
            6 | 7 => self.reduce(x),
            8 | 9 => {
                let axes = self.some_axes(shape.len());
                bounded(x - bounded(x.sum(&axes)).spread(x.shape(), &axes))
            }
            10 if shape.len() < 5 => {
                let axis = self.rng.usize(..=shape.len());
                x.spread(x.shape().splice(axis..axis, &[self.size(room).into()]), &[axis])
            }
            11 => self.dot(x, room),
            _ if shape.is_empty() || shape.contains(&0) => self.new_value(dtype),
            12 | 13 => self.reindexing(x, room),
            14 => self.index(x, room),
            _ => self.along(x),
        }
    }

    fn new_value(&mut self, dtype: DType) -> Expr<'g> {
        let rank = self.rng.usize(1..5);
        let shape = self.shape(rank, self.limit);
        match self.rng.usize(..10) {
            0 => bounded(self.builder.positions(shape.into(), 0).cast(dtype)),
            1 => {
                let random = Prim::Random {
                    dtype: DType::F32,
                    shape: shape.into(),
                    stream: self.builder.fresh_stream(),
                    seed: None,
                };
                (self.builder.apply(random, &[]) * 4).floor().cast(dtype)
            }
            _ => self.operand(dtype, &shape),
        }
    }

    /// Another shape with as many elements.
    fn refactor(&mut self, shape: &[usize]) -> Vec<usize> {
        let mut count: usize = shape.iter().product();
        let mut factors = Vec::new();
        for _ in 0..self.rng.usize(..4) {
            let divisors: Vec<usize> = (1..=70).filter(|&divisor| count.is_multiple_of(divisor)).collect();
            factors.push(self.pick(&divisors));
            count /= factors[factors.len() - 1];
        }
        factors.insert(self.rng.usize(..=factors.len()), count);
        factors
    }

    fn reduce(&mut self, x: Expr<'g>) -> Expr<'g> {
        let axes = self.some_axes(x.rank());
        match self.rng.usize(..5) {
            _ if sizes(x).contains(&0) => x.sum(&axes),
            0 => x.reduce(self.pick(&[Reduce::Max, Reduce::Min]), &axes),
            1 => x.sign().reduce(Reduce::Prod, &axes),
            2 if x.dtype().is_float() => x.mean(&axes).floor(),
            _ => bounded(x.sum(&axes)),
        }
    }

    fn reindexing(&mut self, x: Expr<'g>, room: usize) -> Expr<'g> {
        let mut shape = sizes(x);
        let axis = self.rng.usize(..x.rank());
        match self.rng.usize(..4) {
            0 if room > 0 => {
                let [low, high] =
                    [(); 2].map(|()| shape.iter().map(|_| self.pick(&[0usize, 0, 1, 2])).collect::<Shape>());
                x.pad(low, high, self.operand(x.dtype(), &[]))
            }
            1 if room > 0 => {
                shape[axis] = self.size(shape[axis]);
                concat(&[x, self.operand(x.dtype(), &shape), x][self.rng.usize(..2)..], axis)
            }
            2 => x.reverse(&self.some_axes(x.rank())),
            _ => {
                let start = self.rng.usize(..shape[axis].min(3));
                let step = self.pick(&[1, 1, 2, 3]);
                x.strided(axis, start, (shape[axis] - start).div_ceil(step), step)
            }
        }
    }

    fn index(&mut self, x: Expr<'g>, room: usize) -> Expr<'g> {
        let shape = sizes(x);
        let axis = self.rng.usize(..x.rank());
        let batch = self.rng.usize(..=axis);
        let rank = self.rng.usize(..3);
        let picks = [&shape[..batch], &self.shape(rank, shape[axis] * room.clamp(1, 2))].concat();
        let indices = self.source(DType::I64, &picks, 0..shape[axis] as i64);
        let gathered = x.gather(indices, axis, batch);
        if self.rng.bool() {
            return gathered;
        }
        let combine = self.pick(&[None, Some(Reduce::Sum), Some(Reduce::Max), Some(Reduce::Min)]);
        bounded(x.scatter(indices, self.operand(x.dtype(), &sizes(gathered)), axis, batch, combine))
    }

    fn along(&mut self, x: Expr<'g>) -> Expr<'g> {
        let axis = self.rng.usize(..x.rank());
        bounded(match self.rng.usize(..6) {
            0 => x.argmax(axis),
            1 => {
                let start = self.rng.usize(..sizes(x)[axis]);
                let start = self.pick(&[0, start, sizes(x)[axis].saturating_sub(3)]);
                let most = self.pick(&[3, usize::MAX]).min(sizes(x)[axis] - start);
                return x.argsort(axis).narrow(axis, start, most) % 7;
            }
            2 => x.sign().scan(Scan::Prod, axis),
            3 if x.dtype().is_float() => {
                let factors = self.operand(x.dtype(), &sizes(x)).sign();
                self.builder.apply(Prim::Scan { op: Scan::Linear, axis }, &[factors, x])
            }
            4 if x.dtype() == DType::F64 => x.scan(Scan::LogSumExp, axis).floor(),
            _ => x.scan(Scan::Sum, axis),
        })
    }

    fn dot(&mut self, x: Expr<'g>, room: usize) -> Expr<'g> {
        let shape = sizes(x);
        let order = self.order(x.rank());
        let paired = self.rng.usize(..=order.len());
        let (batch, contract) = order[..paired].split_at(self.rng.usize(..=paired / 2));
        let free: usize = other_axes(x.rank(), &order[..paired]).iter().map(|&axis| shape[axis].max(1)).product();
        let depth: usize = contract.iter().map(|&axis| shape[axis]).product();
        let rank = self.rng.usize(..3);
        let own = self.shape(rank, (room.max(1) * depth.min(free)).min(80));
        let other: Vec<usize> = order[..paired].iter().map(|&axis| shape[axis]).chain(own).collect();
        let y = self.operand(x.dtype(), &other);
        let axes = Axes::from_iter(0..paired);
        let (y_batch, y_contract) = axes.split_at(batch.len());
        bounded(match self.rng.bool() {
            true => x.dot(y, [batch, y_batch], [contract, y_contract]),
            false => y.dot(x, [y_batch, batch], [y_contract, contract]),
        })
    }

    /// A matrix product of bytes, of any kinds and with an odd depth as often as an even one.
    fn wide_dot(&mut self) -> Expr<'g> {
        let [batch, rows, columns] = [2, 20, 70].map(|most| self.size(most));
        let most_depth = self.pick(&[9, 40, 1300]);
        let depth = self.size(most_depth);
        let [(a, a_axis), (b, b_axis)] = [rows, columns].map(|free| {
            let dtype = self.pick(&BYTES);
            match self.rng.bool() {
                true => (self.source(dtype, &[batch, free, depth], 0..256), 2),
                false => (self.source(dtype, &[batch, depth, free], 0..256), 1),
            }
        });
        a.wide_dot(b, [&[0], &[0]], [&[a_axis], &[b_axis]])
    }

    fn conv(&mut self) -> Expr<'g> {
        let rank = self.rng.usize(1..4);
        let groups = self.pick(&[1, 1, 2, 5]);
        let dtype = self.pick(&DType::ALL[9..]);
        let [batch, channels, filters] = [3, 18, 18].map(|most| self.size(most / groups));
        let [channels, filters] = [channels, filters].map(|size| self.pick(&[size, size, size, 16]));
        let [image, taps, outputs] = [60, 12, 60].map(|room| self.shape(rank, room));
        let [strides, dilations] = [(); 2].map(|()| (0..rank).map(|_| self.pick(&[1, 1, 2, 3, 4])).collect());
        let pads = (0..rank).map(|_| self.rng.i64(-1..4)).collect();
        let x = [&[batch, groups * channels], &image[..]].concat();
        let w = [&[groups * filters, channels], &taps[..]].concat();
        let y = [&[batch, groups * filters], &outputs[..]].concat();
        let (role, operands, size) = match self.rng.usize(..3) {
            0 => (ConvRole::Output, [x, w], outputs),
            1 => (ConvRole::Input, [y, w], image),
            _ => (ConvRole::Filter, [x, y], taps),
        };
        let conv = Conv { role, size: size.into(), strides, dilations, pads, groups };
        if role == ConvRole::Output && self.rng.bool() {
            let [a, b] = operands.map(|shape| {
                let dtype = self.pick(&BYTES);
                self.source(dtype, &shape, 0..256)
            });
            return a.conv(b, conv);
        }
        let [a, b] = operands.map(|shape| self.operand(dtype, &shape));
        bounded(a.conv(b, conv))
    }
}

/// Checks the graph of each seed on every back end, or on the default one and another in turn.
fn check(seeds: std::ops::Range<u64>, limit: usize, steps: usize, first: for<'g> fn(&mut Generator<'g>) -> Expr<'g>) {
    let more: u64 = std::env::var("UNFUSE_TEST_ROUNDS").map_or(1, |rounds| rounds.parse().unwrap());
    for seed in seeds.start..seeds.end * more {
        let builder = Builder::new();
        let mut generator =
            Generator { builder: &builder, rng: Rng::with_seed(seed), inputs: vec![], values: vec![], limit };
        let first = first(&mut generator);
        generator.values.push(first);
        for _ in 0..steps {
            let next = generator.step();
            generator.values.push(next);
        }
        let Generator { mut rng, inputs, mut values, .. } = generator;
        let last = values.split_off(values.len() - 1);
        values.retain(|_| rng.usize(..4) == 0);
        let backends = backends();
        let chosen = [backends[0], backends[1 + seed as usize % (backends.len() - 1)]];
        Case::new(&builder, inputs, &[values, last].concat()).check_on(&chosen, 0.0);
    }
}

#[test]
fn small_graphs_match() {
    check(0..400, 600, 10, |generator| {
        let dtype = generator.pick(&DType::ALL[1..]);
        generator.new_value(dtype)
    });
}

#[test]
fn graphs_of_many_blocks_and_tasks_match() {
    check(0..24, 100_000, 7, |generator| {
        let shape = generator.shape(2, 400);
        let shape = [&shape[..], &[60_000 / (shape[0] * shape[1]).max(1)]].concat();
        let order = generator.order(3);
        generator.operand(DType::F32, &order.iter().map(|&axis| shape[axis]).collect::<Vec<_>>())
    });
}

#[test]
fn products_of_bytes_match() {
    check(0..60, 3000, 1, |generator| generator.wide_dot());
}

#[test]
fn convolutions_match() {
    check(0..240, 3000, 1, |generator| generator.conv());
}
