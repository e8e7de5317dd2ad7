//! One MLIR function: its signature, and its ops in the generic form, written as they are made.

use std::fmt::{self, Display, Formatter};
use std::io::Write;

use itertools::Itertools;
use rustc_hash::FxHashMap;

use super::syntax::{Quoted, TensorType, write_elements};
use crate::error::Result;
use crate::ir::Type;
use crate::tensor::{DType, Scalar, Tensor};

/// A value of the function.
#[derive(Clone, Copy)]
pub struct Register {
    number: usize,
    pub ty: Type,
}

impl Display for Register {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        write!(f, "%{}", self.number)
    }
}

pub struct Function<'a> {
    out: &'a mut dyn Write,
    registers: usize,
    depth: usize,
    /// What follows each op.
    location: String,
    /// Each type as it is spelt. A function has few, and each op states several.
    types: FxHashMap<Type, String>,
}

/// Writes the ops of a region on its arguments, and gives its result.
pub type Body<'a> = dyn Fn(&mut Function, &[Register]) -> Result<Register> + 'a;

/// Writes the ops of the region at a position, on its arguments, and gives its results.
pub type Bodies<'b, 'a> = dyn FnMut(&mut Function<'a>, usize, &[Register]) -> Result<Vec<Register>> + 'b;

impl<'a> Function<'a> {
    /// Writes the signature, and gives the registers of the parameters.
    pub fn open(
        out: &'a mut dyn Write,
        declaration: &str,
        parameters: &[(&str, Type)],
        results: &[(&str, Type)],
    ) -> Result<(Self, Vec<Register>)> {
        let mut function = Self { out, registers: 0, depth: 2, location: String::new(), types: FxHashMap::default() };
        let named = |&(name, ty): &(&str, Type)| format!("{} {{unfuse.name = {}}}", TensorType(ty), Quoted(name));
        let arguments = parameters.iter().map(|&(_, ty)| function.register(ty)).collect_vec();
        let declared = arguments.iter().zip(parameters).map(|(argument, own)| format!("{argument}: {}", named(own)));
        let results = results.iter().map(named).format(", ");
        writeln!(function.out, "  func.func {declaration}({}) -> ({results}) {{", declared.format(", "))?;
        Ok((function, arguments))
    }

    /// Returns these results.
    pub fn close(mut self, results: &[Register]) -> Result<()> {
        self.location.clear();
        self.general("func.return", results, None, "", &[])?;
        Ok(writeln!(self.out, "  }}")?)
    }

    /// Gives the ops from now on this name as their location.
    pub fn locate(&mut self, name: Option<String>) {
        self.location = name.map_or_else(String::new, |name| format!(" loc({})", Quoted(&name)));
    }

    fn register(&mut self, ty: Type) -> Register {
        self.types.entry(ty).or_insert_with(|| TensorType(ty).to_string());
        self.registers += 1;
        Register { number: self.registers - 1, ty }
    }

    fn indent(&mut self) -> Result<()> {
        Ok(write!(self.out, "{:1$}", "", 2 * self.depth)?)
    }

    pub fn constant(&mut self, tensor: &Tensor) -> Result<Register> {
        let result = self.register(Type::of(tensor));
        self.indent()?;
        write!(self.out, "{result} = stablehlo.constant dense<")?;
        write_elements(tensor, self.out)?;
        writeln!(self.out, "> : {}{}", self.types[&result.ty], self.location)?;
        Ok(result)
    }

    pub fn scalar(&mut self, dtype: DType, value: Scalar) -> Result<Register> {
        self.constant(&Tensor::from_scalars(dtype, &[], [value]))
    }

    /// An op with one result and no region. A name without a dialect is StableHLO's.
    pub fn op(&mut self, name: &str, operands: &[Register], attributes: &str, ty: Type) -> Result<Register> {
        Ok(self.general(name, operands, None, attributes, &[ty])?[0])
    }

    /// An op with at most one region, which is given by the types of its arguments, and its body.
    pub fn general(
        &mut self,
        name: &str,
        operands: &[Register],
        region: Option<(&[Type], &Body)>,
        attributes: &str,
        types: &[Type],
    ) -> Result<Vec<Register>> {
        let parameters = region.map(|(parameters, _)| parameters);
        let mut body = |function: &mut Self, _, arguments: &[Register]| {
            region.iter().map(|(_, body)| body(function, arguments)).collect()
        };
        self.with_regions(name, operands, parameters.as_slice(), &mut body, attributes, types)
    }

    /// Any op. `regions` has the types of each region's arguments, and `body` writes the region of each position.
    pub fn with_regions(
        &mut self,
        name: &str,
        operands: &[Register],
        regions: &[&[Type]],
        body: &mut Bodies<'_, 'a>,
        attributes: &str,
        types: &[Type],
    ) -> Result<Vec<Register>> {
        let results = types.iter().map(|&ty| self.register(ty)).collect_vec();
        let assign = if types.is_empty() { "" } else { " = " };
        let dialect = if name.contains('.') { "" } else { "stablehlo." };
        self.indent()?;
        write!(
            self.out,
            "{}{assign}\"{dialect}{name}\"({})",
            results.iter().format(", "),
            operands.iter().format(", ")
        )?;
        for (position, parameters) in regions.iter().enumerate() {
            write!(self.out, "{}", if position == 0 { " (" } else { ", " })?;
            self.region(parameters, |function, arguments| body(function, position, arguments))?;
        }
        if !regions.is_empty() {
            write!(self.out, ")")?;
        }
        if !attributes.is_empty() {
            write!(self.out, " {{{attributes}}}")?;
        }
        let [from, to] =
            [operands, &results].map(|list| list.iter().map(|register| &self.types[&register.ty]).format(", "));
        writeln!(self.out, " : ({from}) -> ({to}){}", self.location)?;
        Ok(results)
    }

    fn region(
        &mut self,
        parameters: &[Type],
        body: impl FnOnce(&mut Self, &[Register]) -> Result<Vec<Register>>,
    ) -> Result<()> {
        let arguments = parameters.iter().map(|&ty| self.register(ty)).collect_vec();
        let declared = arguments.iter().map(|argument| format!("{argument}: {}", TensorType(argument.ty))).join(", ");
        writeln!(self.out, "{{ ^bb0({declared}):")?;
        self.depth += 1;
        let location = self.location.clone();
        let results = body(self, &arguments)?;
        self.location = location;
        self.general("return", &results, None, "", &[])?;
        self.depth -= 1;
        self.indent()?;
        Ok(write!(self.out, "}}")?)
    }
}
