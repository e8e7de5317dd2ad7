//! The ops of a program as they are written, with its constants and its parameters.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;

use indexmap::IndexMap;
use itertools::Itertools;
use rustc_hash::FxBuildHasher;

use super::json::{self, Attribute, Kind, held};
use crate::error::Result;
use crate::format::paddle::program::Id;
use crate::ir::{MAX_FOLLOWED, Type};
use crate::shape::Shape;
use crate::tensor::{DType, Scalar, Tensor};

pub type Attributes<'a> = &'a [(&'a str, Attribute<'a>)];

/// A tensor of the program.
#[derive(Clone, Copy)]
pub struct Handle {
    pub id: Id,
    pub ty: Type,
}

#[derive(Default)]
pub struct Net {
    /// Those of the block that is being written.
    ops: RefCell<Vec<String>>,
    /// The op of each parameter. They come before all others.
    declarations: RefCell<Vec<String>>,
    parameters: RefCell<BTreeMap<String, Tensor>>,
    /// The constants that this block can read.
    constants: RefCell<IndexMap<Tensor, Handle, FxBuildHasher>>,
    /// The path of the layer that the next ops belong to.
    pub layer: RefCell<Option<String>>,
    /// How many blocks of `if` and `while` lie around them.
    depth: Cell<usize>,
    last_id: Cell<Id>,
    last_argument: Cell<Id>,
    last_region: Cell<usize>,
}

impl Net {
    /// The number that the next result gets. Results count up from 1, and the arguments of blocks down from -1.
    pub fn next_id(&self) -> Id {
        self.last_id.get() + 1
    }

    fn fresh_id(&self) -> Id {
        self.last_id.set(self.next_id());
        self.last_id.get()
    }

    /// Any op, by its name with its dialect.
    pub fn add(
        &self,
        name: &str,
        inputs: &[Id],
        attributes: Attributes,
        kinds: &[Kind],
        regions: &[String],
    ) -> Vec<Id> {
        let layer = self.layer.borrow();
        let layer = layer.as_deref().map(|layer| ("struct_name", Attribute::Text(layer)));
        let attributes = attributes.iter().copied().chain(layer).map(|(name, value)| json::attribute(name, value));
        let results = kinds.iter().map(|&kind| (self.fresh_id(), kind)).collect_vec();
        self.ops.borrow_mut().push(json::op(name, inputs, &attributes.collect_vec(), &results, regions));
        results.iter().map(|&(id, _)| id).collect()
    }

    /// An op of Paddle's own dialect from tensors to one tensor.
    pub fn op(&self, name: &str, inputs: &[Handle], attributes: Attributes, ty: Type) -> Handle {
        let inputs = inputs.iter().map(|input| input.id).collect_vec();
        Handle { id: self.add(&format!("1.{name}"), &inputs, attributes, &[Kind::Tensor(ty)], &[])[0], ty }
    }

    /// An op whose result has the type of its first operand.
    pub fn alike(&self, name: &str, inputs: &[Handle]) -> Handle {
        self.op(name, inputs, &[], inputs[0].ty)
    }

    pub fn cast(&self, x: Handle, dtype: DType) -> Handle {
        let ty = Type { dtype, ..x.ty };
        match held(x.ty.dtype) == held(dtype) {
            true => Handle { ty, ..x },
            false => self.op("cast", &[x], &[("dtype", Attribute::DType(dtype))], ty),
        }
    }

    /// Paddle would merge a list in a block with an equal one around it, whose tensors it has freed by then. So the last
    /// item is copied once for each block that the list lies in.
    pub fn list(&self, items: &[Handle]) -> Id {
        let mut items = items.to_vec();
        if let Some(last) = items.last_mut() {
            *last = (0..self.depth.get()).fold(*last, |item, _| self.alike("assign", &[item]));
        }
        let (ids, types): (Vec<_>, Vec<_>) = items.iter().map(|item| (item.id, item.ty)).unzip();
        self.add("0.combine", &ids, &[], &[Kind::List(&types)], &[])[0]
    }

    pub fn concat(&self, parts: &[Handle], axis: usize, ty: Type) -> Handle {
        Handle {
            id: self.add("1.concat", &[self.list(parts), self.axis(axis).id], &[], &[Kind::Tensor(ty)], &[])[0],
            ty,
        }
    }

    pub fn axis(&self, axis: usize) -> Handle {
        self.constant(&Tensor::new(&[1], vec![axis as i32]))
    }

    pub fn integers(&self, values: Vec<i64>) -> Handle {
        self.constant(&Tensor::new(&[values.len()], values))
    }

    /// One number or a few sizes are an op. Anything else is a parameter.
    pub fn constant(&self, tensor: &Tensor) -> Handle {
        let ty = Type::of(tensor);
        if let Some(&known) = self.constants.borrow().get(tensor) {
            return known;
        }
        let stored = tensor.cast(held(ty.dtype));
        let common = [("dtype", Attribute::DType(ty.dtype)), ("place", Attribute::Cpu)];
        let fits_f64 = |value: Scalar| ty.dtype.is_float() || value.to_f64().abs() < 2f64.powi(53);
        let handle = match stored.shape() {
            &[length] if stored.dtype() == DType::I64 && length <= MAX_FOLLOWED => {
                let values = [("value", Attribute::I64s(stored.as_slice()))];
                self.op("full_int_array", &[], &[&values[..], &common].concat(), ty)
            }
            _ if stored.numel() <= 1 && stored.scalars().all(fits_f64) => {
                let value = stored.scalars().next().map_or(0.0, Scalar::to_f64);
                let sizes = json::declared_sizes(ty);
                let own = [("shape", Attribute::Shape(&sizes)), ("value", Attribute::F64(value))];
                self.op("full", &[], &[own, common].concat(), ty)
            }
            _ => Handle { ty, ..self.parameter(&format!("const_{}", self.next_id()), stored, false) },
        };
        self.constants.borrow_mut().insert(tensor.clone(), handle);
        handle
    }

    pub fn scalar(&self, dtype: DType, value: impl Into<Scalar>) -> Handle {
        self.constant(&Tensor::from_scalars(dtype, &[], [value]))
    }

    /// If its name is taken, it gets a longer one.
    pub fn parameter(&self, name: &str, tensor: Tensor, is_trained: bool) -> Handle {
        let mut parameters = self.parameters.borrow_mut();
        let mut name = name.to_owned();
        while parameters.contains_key(&name) {
            name.push('_');
        }
        let handle = Handle { id: self.fresh_id(), ty: Type::of(&tensor) };
        self.declarations.borrow_mut().push(json::parameter(&name, handle.id, handle.ty, is_trained));
        parameters.insert(name, tensor);
        handle
    }

    /// The JSON of a region whose block takes arguments of these types, and yields what `write` gives.
    pub fn region(&self, types: &[Type], write: impl FnOnce(&[Handle]) -> Result<Vec<Handle>>) -> Result<String> {
        self.last_region.set(self.last_region.get() + 1);
        let number = self.last_region.get();
        let argument = |&ty: &Type| {
            self.last_argument.set(self.last_argument.get() - 1);
            Handle { id: self.last_argument.get(), ty }
        };
        let arguments = types.iter().map(argument).collect_vec();
        let outer_ops = self.ops.take();
        let outer_constants = self.constants.borrow().len();
        let layer = self.layer.borrow().clone();

        let first = self.next_id();
        self.depth.update(|depth| depth + 1);
        let results = self.each_its_own(write(&arguments)?, first);
        self.depth.update(|depth| depth - 1);
        self.layer.replace(layer);
        self.add("2.yield", &results.iter().map(|result| result.id).collect_vec(), &[], &[], &[]);
        self.constants.borrow_mut().truncate(outer_constants);
        let arguments = arguments.iter().map(|argument| (argument.id, argument.ty)).collect_vec();
        Ok(json::region(number, &arguments, &self.ops.replace(outer_ops)))
    }

    /// Paddle hands a result on by sharing its memory. So each must be one that was computed from `first` on, for it alone.
    pub fn each_its_own(&self, results: Vec<Handle>, first: Id) -> Vec<Handle> {
        let mut taken: Vec<Id> = self.constants.borrow().values().map(|constant| constant.id).collect();
        let own = |result: Handle| {
            let is_shared = result.id < first || taken.contains(&result.id);
            taken.push(result.id);
            if is_shared { self.alike("assign", &[result]) } else { result }
        };
        results.into_iter().map(own).collect()
    }

    /// The ops, and the parameters by name.
    pub fn finish(self) -> (Vec<String>, BTreeMap<String, Tensor>) {
        // Paddle loads any `.pdiparams` that it finds, and refuses one that holds nothing. So an older one must be replaced.
        if self.parameters.borrow().is_empty() {
            self.parameter("unused", Tensor::from_scalars(DType::I32, &[1], [0]), false);
        }
        ([self.declarations.take(), self.ops.take()].concat(), self.parameters.take())
    }
}

/// The type of a vector of sizes.
pub fn vector(length: usize) -> Type {
    Type::new(DType::I64, Shape::from([length]))
}
