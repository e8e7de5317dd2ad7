//! `if` and `while`. A block reads what it captures from around it, and a loop appends what it stacks to an array.

use itertools::Itertools;

use super::json::{Attribute, Kind};
use super::net::{Handle, vector};
use super::primitives::{Held, Speller};
use crate::error::Result;
use crate::format::paddle::program::Id;
use crate::ir::{If, Loop, Type};
use crate::shape::{Dim, Shape, Symbol};
use crate::tensor::DType;

/// The rows that a loop has stacked so far.
struct Array {
    id: Id,
    /// As it holds them.
    row: Type,
    /// Paddle cannot stack no rows, so the array of a loop that may take no step starts with a spare one.
    has_spare: bool,
}

impl Speller<'_> {
    pub fn branch(&self, choice: &If, args: &[Held], types: &[Type]) -> Result<Vec<Held>> {
        let write = |branch| self.net.region(&[], |_| self.sizes.scoped(|| self.nodes(branch, &args[1..], &[])));
        let regions: Vec<_> = choice.branches.iter().map(write).try_collect()?;
        let results = self.results("1.if", &[args[0].tensor], &regions, types);
        Ok(self.with_sizes(results, &choice.sizes))
    }

    /// The `while` carries the number of steps that it has taken, before the loop's own values.
    pub fn repeat(&self, repeat: &Loop, args: &[Held], types: &[Type]) -> Result<Vec<Held>> {
        let Self { net, sizes } = *self;
        let Loop { carried, sliced, ref body, .. } = *repeat;
        let (given, captured) = args.split_at(carried + sliced);
        let given = given.iter().map(|&arg| self.whole(arg)).collect_vec();
        let (firsts, sliced) = given.split_at(carried);
        let steps = repeat.steps.map(|steps| sizes.scalar(steps));
        let goes_on = |state: &[Handle]| {
            let has_steps = steps
                .map(|steps| net.op("less_than", &[state[0], steps], &[], Type { dtype: DType::Bool, ..steps.ty }));
            let conditions = has_steps.into_iter().chain(repeat.conditional.then(|| state[1]));
            conditions.reduce(|a, b| net.alike("bitwise_and", &[a, b])).expect("a loop has steps or a condition")
        };
        let arrays = types[carried..].iter().map(|&stack| self.array(stack)).collect_vec();
        let state_types = (0..=carried).map(|position| body[body.input_at(position)].ty).collect_vec();

        let step = |state: &[Handle]| {
            state.iter().for_each(|&value| _ = sizes.read_symbols(value, |symbol| body.varying().contains(&symbol)));
            let taken = net.alike("add", &[state[0], sizes.scalar(Dim::ONE)]);
            let index =
                steps.filter(|_| repeat.reverse).map_or(state[0], |steps| net.alike("subtract", &[steps, taken]));
            let slices = sliced.iter().map(|&x| self.row(x, index));
            let inputs = [index].into_iter().chain(state[1..].iter().copied()).chain(slices).map(Held::from);
            let mut next = self.nodes(body, &inputs.chain(captured.iter().copied()).collect_vec(), &[])?;
            arrays.iter().zip(next.drain(carried..)).for_each(|(array, row)| self.append(array, row));
            next.insert(0, taken);
            next.insert(0, goes_on(&next));
            Ok(next)
        };
        let region = net.region(&state_types, |state| sizes.scoped(|| step(state)))?;
        let state = net.each_its_own([&[sizes.scalar(Dim::ZERO)], firsts].concat(), Id::MAX);
        let result_types = [&state_types[..1], &types[..carried]].concat();
        let mut results = self.results("1.while", &[&[goes_on(&state)], &state[..]].concat(), &[region], &result_types);
        results.remove(0);
        results
            .extend(arrays.iter().zip(&types[carried..]).map(|(array, &ty)| self.stacked(array, repeat.reverse, ty)));
        Ok(self.with_sizes(results, &repeat.sizes))
    }

    fn results(&self, op: &str, inputs: &[Handle], regions: &[String], types: &[Type]) -> Vec<Handle> {
        let inputs = inputs.iter().map(|input| input.id).collect_vec();
        let ids = self.net.add(op, &inputs, &[], &types.iter().copied().map(Kind::Tensor).collect_vec(), regions);
        ids.into_iter().zip(types).map(|(id, &ty)| Handle { id, ty }).collect()
    }

    /// Reads the sizes that the regions decide from the results.
    fn with_sizes(&self, results: Vec<Handle>, symbols: &[&'static Symbol]) -> Vec<Held> {
        results.iter().for_each(|&result| _ = self.sizes.read_symbols(result, |symbol| symbols.contains(&symbol)));
        results.into_iter().map(Held::from).collect()
    }

    /// One position of the first axis.
    fn row(&self, x: Handle, index: Handle) -> Handle {
        let start = self.sizes.reshape(index, [1].into());
        let end = self.net.alike("add", &[start, self.sizes.of([1])]);
        self.sizes.slice(x, &[0], [start, end], Type::new(x.ty.dtype, x.ty.shape.without(&[0])))
    }

    fn array(&self, stack: Type) -> Array {
        let net = self.net;
        // Arrays and `flip` lack kernels for the dtypes below 32 bits.
        let dtype = if stack.dtype.size() < DType::F32.size() { DType::F32 } else { stack.dtype };
        let row = Type::new(dtype, stack.shape.without(&[0]));
        let id = net.add("1.create_array", &[], &[("dtype", Attribute::DType(dtype))], &[Kind::Array(row)], &[])[0];
        let array = Array { id, row, has_spare: !Dim::ONE.surely_at_most(stack.shape[0]) };
        if array.has_spare {
            self.append(&array, self.sizes.expand(net.scalar(dtype, 0), row.shape));
        }
        array
    }

    fn append(&self, array: &Array, row: Handle) {
        let net = self.net;
        let row = net.cast(row, array.row.dtype);
        let length = net.add("1.array_length", &[array.id], &[], &[Kind::Tensor(vector(1))], &[])[0];
        net.add("1.array_write_", &[array.id, row.id, length], &[], &[Kind::Array(array.row)], &[]);
    }

    /// The rows of the steps as one tensor.
    fn stacked(&self, array: &Array, reverse: bool, ty: Type) -> Handle {
        let Self { net, sizes } = *self;
        let rows = Type { dtype: array.row.dtype, ..ty };
        let all = Type::new(rows.dtype, ty.shape.with(0, ty.shape[0] + i64::from(array.has_spare)));
        let attributes = [("axis", Attribute::I32(0)), ("use_stack", Attribute::Bool(true))];
        let results = [all, Type::new(DType::I32, Shape::from([all.shape[0]]))].map(Kind::Tensor);
        let mut stack =
            Handle { id: net.add("1.array_to_tensor", &[array.id], &attributes, &results, &[])[0], ty: all };
        if array.has_spare {
            stack = sizes.slice(stack, &[0], [sizes.of([1]), sizes.measured(stack, 0)], rows);
        }
        if reverse {
            stack = net.op("flip", &[stack], &[("axis", Attribute::I32s(&[0]))], rows);
        }
        net.cast(stack, ty.dtype)
    }
}
