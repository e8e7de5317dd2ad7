//! `if` and `while`. A block reads what it captures from around it, and a loop appends what it stacks to an array.

use itertools::{Itertools, izip};

use super::crossing::{Form, is_among};
use super::json::{Attribute, Kind};
use super::net::{Handle, vector};
use super::primitives::{Held, Speller};
use crate::error::Result;
use crate::format::paddle::program::Id;
use crate::ir::{If, Loop, Type};
use crate::shape::{Dim, Symbol};
use crate::tensor::DType;

/// The rows that a loop has stacked so far.
struct Array {
    id: Id,
    form: Form,
    /// As it holds them.
    row: Type,
    /// Paddle cannot stack no rows, so the array of a loop that may take no step starts with a spare one.
    has_spare: bool,
}

impl Speller<'_> {
    pub fn branch(&self, choice: &If, args: &[Held], types: &[Type]) -> Result<Vec<Held>> {
        let forms = types.iter().map(|&ty| Form::of(ty, &choice.sizes)).collect_vec();
        let results = |branch| Ok(self.all_sent(&self.nodes(branch, &args[1..], &[])?, &forms));
        let write = |branch| self.net.region(&[], |_| self.sizes.scoped(|| results(branch)));
        let regions: Vec<_> = choice.branches.iter().map(write).try_collect()?;
        let crossed = self.results("1.if", &[args[0].tensor], &regions, &crossing(types, &forms));
        Ok(self.all_received(&crossed, &forms, types, &choice.sizes))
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
            let has_more =
                |steps: Handle| net.op("less_than", &[state[0], steps], &[], Type { dtype: DType::Bool, ..steps.ty });
            let conditions = steps.map(has_more).into_iter().chain(repeat.conditional.then(|| state[1]));
            conditions.reduce(|a, b| net.alike("bitwise_and", &[a, b])).expect("a loop has steps or a condition")
        };
        let arrays = types[carried..].iter().map(|&stack| self.array(stack)).collect_vec();
        let state_types = (0..=carried).map(|position| body[body.input_at(position)].ty).collect_vec();
        let forms = state_types.iter().map(|&ty| Form::of(ty, body.varying())).collect_vec();

        let step = |state: &[Handle]| {
            let taken = net.alike("add", &[state[0], sizes.scalar(Dim::ONE)]);
            let mut inputs = self.all_received(state, &forms, &state_types, body.varying());
            let index =
                steps.filter(|_| repeat.reverse).map_or(state[0], |steps| net.alike("subtract", &[steps, taken]));
            inputs[0] = index.into();
            inputs.extend(sliced.iter().map(|&x| Held::from(self.row(x, index))).chain(captured.iter().copied()));
            let mut outputs = self.nodes(body, &inputs, &[])?;
            arrays.iter().zip(outputs.drain(carried..)).for_each(|(array, row)| self.append(array, row));
            outputs.insert(0, taken);
            Ok([vec![goes_on(&outputs)], self.all_sent(&outputs, &forms)].concat())
        };
        let region = net.region(&crossing(&state_types, &forms), |state| sizes.scoped(|| step(state)))?;
        let state = [&[sizes.scalar(Dim::ZERO)], firsts].concat();
        let operands = net.each_its_own([vec![goes_on(&state)], self.all_sent(&state, &forms)].concat(), Id::MAX);
        let last_types = [&state_types[..1], &types[..carried]].concat();
        let crossed = self.results("1.while", &operands, &[region], &crossing(&last_types, &forms));

        let lasts = self.all_received(&crossed, &forms, &last_types, &repeat.sizes);
        let stacks = arrays.iter().zip(&types[carried..]).map(|(array, &ty)| self.stacked(array, repeat, ty).into());
        Ok(lasts.into_iter().skip(1).chain(stacks).collect())
    }

    fn results(&self, op: &str, inputs: &[Handle], regions: &[String], types: &[Type]) -> Vec<Handle> {
        let inputs = inputs.iter().map(|input| input.id).collect_vec();
        let ids = self.net.add(op, &inputs, &[], &types.iter().copied().map(Kind::Tensor).collect_vec(), regions);
        ids.into_iter().zip(types).map(|(id, &ty)| Handle { id, ty }).collect()
    }

    fn all_sent(&self, tensors: &[Handle], forms: &[Form]) -> Vec<Handle> {
        izip!(tensors, forms).flat_map(|(&x, &form)| self.sent(x, form)).collect()
    }

    fn all_received(
        &self,
        crossed: &[Handle],
        forms: &[Form],
        types: &[Type],
        decided: &[&'static Symbol],
    ) -> Vec<Held> {
        let mut crossed = crossed.iter().copied();
        izip!(forms, types).map(|(&form, &ty)| self.received(&mut crossed, form, ty, decided).into()).collect()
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
        let own_row = Type::new(dtype, stack.shape.without(&[0]));
        let form = Form::of(own_row, &[]);
        let row = form.types(own_row)[0];
        let id = net.add("1.create_array", &[], &[("dtype", Attribute::DType(dtype))], &[Kind::Array(row)], &[])[0];
        let array = Array { id, form, row, has_spare: !Dim::ONE.surely_at_most(stack.shape[0]) };
        if array.has_spare {
            self.append(&array, self.sizes.expand(net.scalar(dtype, 0), own_row.shape));
        }
        array
    }

    fn append(&self, array: &Array, row: Handle) {
        let net = self.net;
        let row = self.sent(net.cast(row, array.row.dtype), array.form)[0];
        let length = net.add("1.array_length", &[array.id], &[], &[Kind::Tensor(vector(1))], &[])[0];
        net.add("1.array_write_", &[array.id, row.id, length], &[], &[Kind::Array(array.row)], &[]);
    }

    /// The rows of the steps as one tensor.
    fn stacked(&self, array: &Array, repeat: &Loop, ty: Type) -> Handle {
        let Self { net, sizes } = *self;
        let steps = ty.shape[0];
        let rows = |count: Dim| Type::new(array.row.dtype, array.row.shape.splice(0..0, &[count]));
        let all = rows(steps + i64::from(array.has_spare));
        let attributes = [("axis", Attribute::I32(0)), ("use_stack", Attribute::Bool(true))];
        let results = [all, Type::new(DType::I32, [all.shape[0]])].map(Kind::Tensor);
        let mut stack =
            Handle { id: net.add("1.array_to_tensor", &[array.id], &attributes, &results, &[])[0], ty: all };
        if array.has_spare {
            stack = sizes.slice(stack, &[0], [sizes.of([1]), sizes.measured(stack, 0)], rows(steps));
        }
        sizes.read_symbols(stack, |size| is_among(size, &repeat.sizes));
        if repeat.reverse {
            stack = net.op("flip", &[stack], &[("axis", Attribute::I32s(&[0]))], stack.ty);
        }
        let stack = net.cast(stack, ty.dtype);
        if array.form == Form::Plain { stack } else { self.unpadded(stack, ty) }
    }
}

/// The types of what crosses for tensors of these types.
fn crossing(types: &[Type], forms: &[Form]) -> Vec<Type> {
    izip!(types, forms).flat_map(|(&ty, form)| form.types(ty)).collect()
}
