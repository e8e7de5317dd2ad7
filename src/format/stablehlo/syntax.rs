//! How MLIR spells types, lists, strings and constants.

use std::fmt::{self, Display, Formatter};
use std::io::{self, Write};

use itertools::Itertools;

use crate::ir::Type;
use crate::tensor::{DType, Scalar, Tensor};

/// A type whose sizes are fixed.
pub struct TensorType(pub Type);

impl Display for TensorType {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        f.write_str("tensor<")?;
        self.0.shape.iter().try_for_each(|size| write!(f, "{size}x"))?;
        match self.0.dtype {
            DType::Bool => f.write_str("i1>"),
            dtype if dtype.is_unsigned() => write!(f, "ui{}>", 8 * dtype.size()),
            dtype => write!(f, "{dtype}>"),
        }
    }
}

/// A string literal. Every byte that could end it, or that is not plain ASCII, is escaped.
pub struct Quoted<'a>(pub &'a str);

impl Display for Quoted<'_> {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        f.write_str("\"")?;
        let is_plain = |c: char| matches!(c, ' '..='~') && !matches!(c, '"' | '\\');
        let mut rest = self.0;
        while !rest.is_empty() {
            let (plain, others) = rest.split_at(rest.find(|c| !is_plain(c)).unwrap_or(rest.len()));
            let (escaped, after) = others.split_at(others.find(is_plain).unwrap_or(others.len()));
            f.write_str(plain)?;
            escaped.bytes().try_for_each(|byte| write!(f, "\\{byte:02X}"))?;
            rest = after;
        }
        f.write_str("\"")
    }
}

/// `array<i64: 1, 2>`.
pub fn array(values: impl IntoIterator<Item = impl Display>) -> String {
    match values.into_iter().join(", ") {
        none if none.is_empty() => "array<i64>".to_owned(),
        values => format!("array<i64: {values}>"),
    }
}

/// `[1, 2]`.
pub fn list(values: impl IntoIterator<Item = impl Display>) -> String {
    format!("[{}]", values.into_iter().join(", "))
}

/// What stands in `dense<..>`. Floats are written as bits, because `1e-5`, `1` and `inf` do not parse.
pub fn write_elements(tensor: &Tensor, out: &mut dyn Write) -> io::Result<()> {
    match (tensor.numel(), tensor.scalars().next()) {
        (0, _) => Ok(()),
        // Versions of MLIR differ in how they pack bools into hex.
        _ if tensor.dtype() == DType::Bool => write_nested(tensor.as_slice(), tensor.shape(), out),
        (1, Some(Scalar::Int(value))) => write!(out, "{value}"),
        (1, _) => write!(out, "0x{:02X}", tensor.bytes().iter().rev().format("")),
        _ => {
            let digits = |&byte: &u8| [byte >> 4, byte & 15].map(|digit| b"0123456789ABCDEF"[usize::from(digit)]);
            out.write_all(b"\"0x")?;
            for chunk in tensor.bytes().chunks(1 << 16) {
                out.write_all(chunk.iter().map(digits).collect_vec().as_flattened())?;
            }
            out.write_all(b"\"")
        }
    }
}

/// `[[true, false], [false, true]]`, with a level for each axis.
fn write_nested(values: &[bool], shape: &[usize], out: &mut dyn Write) -> io::Result<()> {
    let [rows, inner @ ..] = shape else { return write!(out, "{}", values[0]) };
    for (position, row) in values.chunks(values.len() / rows).enumerate() {
        out.write_all(if position == 0 { b"[" } else { b", " })?;
        write_nested(row, inner, out)?;
    }
    out.write_all(b"]")
}
