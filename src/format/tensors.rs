//! Files of tensors: `.safetensors` and `.npy`. A tensor shares the bytes that were read.

use std::collections::HashMap;
use std::io::Write;
use std::path::Path;

use bytes::Bytes;
use itertools::Itertools;
use safetensors::tensor::{Metadata, TensorInfo};
use safetensors::{Dtype, SafeTensors};
use winnow::Parser;
use winnow::ascii::{dec_uint, space0};
use winnow::binary::{le_u16, le_u32, length_take};
use winnow::combinator::{alt, delimited, opt, preceded, separated};
use winnow::token::take_till;

use super::file::{self, Staged};
use crate::error::{Result, ensure, error};
use crate::ir::{Prim, Type, eval};
use crate::tensor::{DType, Tensor, Tensors};

fn stored_dtype(dtype: DType) -> Dtype {
    match dtype {
        DType::Bool => Dtype::BOOL,
        DType::I8 => Dtype::I8,
        DType::I16 => Dtype::I16,
        DType::I32 => Dtype::I32,
        DType::I64 => Dtype::I64,
        DType::U8 => Dtype::U8,
        DType::U16 => Dtype::U16,
        DType::U32 => Dtype::U32,
        DType::U64 => Dtype::U64,
        DType::F16 => Dtype::F16,
        DType::BF16 => Dtype::BF16,
        DType::F32 => Dtype::F32,
        DType::F64 => Dtype::F64,
    }
}

/// Reads a `.safetensors` file.
pub fn load_tensors(path: impl AsRef<Path>) -> Result<Tensors> {
    from_safetensors(&file::read(path.as_ref())?).map_err(|error| error.in_file(path))
}

/// Writes a `.safetensors` file, or one tensor as `.npy`, whole or not at all.
pub fn save_tensors(tensors: &Tensors, path: impl AsRef<Path>) -> Result<()> {
    Staged::commit([stage(tensors, path.as_ref())?])
}

pub(super) fn from_safetensors(bytes: &Bytes) -> Result<Tensors> {
    let stored =
        SafeTensors::deserialize(bytes).map_err(|cause| error!("it is not a whole safetensors file: {cause}"))?;
    let views = stored.iter().sorted_by_key(|(name, view)| (view.data().as_ptr(), *name));
    let tensor = |(name, view): (&str, safetensors::tensor::TensorView)| {
        let dtype = DType::ALL.into_iter().find(|&dtype| stored_dtype(dtype) == view.dtype());
        let dtype = dtype.ok_or_else(|| error!("{name:?} has the dtype {}, which is not supported", view.dtype()))?;
        Ok((name.to_owned(), Tensor::from_bytes(dtype, view.shape(), bytes.slice_ref(view.data()))?))
    };
    views.map(tensor).collect()
}

/// Stages `.npy` if the suffix says so, and else safetensors.
pub fn stage(tensors: &Tensors, path: &Path) -> Result<Staged> {
    Staged::new(path, |out| match file::suffix(path).as_str() {
        "npy" => write_npy(tensors, out),
        _ => write_safetensors(tensors, None, out),
    })
}

/// The library writes only to memory or to a path. With its header, the data can stream to a staged file.
pub(super) fn write_safetensors(
    tensors: &Tensors,
    notes: Option<HashMap<String, String>>,
    out: &mut dyn Write,
) -> Result<()> {
    ensure!(!tensors.contains_key("__metadata__"), "safetensors reserves the name \"__metadata__\"");
    // Widest first, so that every tensor is aligned.
    let ordered: Vec<_> =
        tensors.iter().sorted_by_key(|(_, tensor)| std::cmp::Reverse(tensor.dtype().size())).collect();
    let mut end = 0;
    let entries = ordered.iter().map(|&(name, tensor)| {
        let data_offsets = (end, end + tensor.bytes().len());
        end = data_offsets.1;
        let dtype = stored_dtype(tensor.dtype());
        (name.clone(), TensorInfo { dtype, shape: tensor.shape().into(), data_offsets })
    });
    let metadata = Metadata::new(notes, entries.collect()).map_err(|cause| error!("{cause}"))?;
    let mut header = serde_json::to_vec(&metadata).map_err(|cause| error!("{cause}"))?;
    header.resize((header.len() + 8).next_multiple_of(64) - 8, b' ');
    out.write_all(&(header.len() as u64).to_le_bytes())?;
    out.write_all(&header)?;
    Ok(ordered.iter().try_for_each(|(_, tensor)| out.write_all(tensor.bytes()))?)
}

/// NumPy's name of a dtype, without the byte order.
fn npy_code(dtype: DType) -> Option<String> {
    (dtype != DType::BF16).then(|| format!("{}{}", &dtype.name()[..1], dtype.size()))
}

fn write_npy(tensors: &Tensors, out: &mut dyn Write) -> Result<()> {
    let refusal = |cause: crate::Error| cause.help("write a .safetensors file");
    let several = |_| refusal(error!("a .npy file holds one tensor, and there are {}", tensors.len()));
    let tensor = tensors.values().exactly_one().map_err(several)?;
    let code = npy_code(tensor.dtype()).ok_or_else(|| refusal(error!("NumPy has no {}", tensor.dtype())))?;
    let shape = tensor.shape().iter().map(|size| format!("{size},")).join(" ");
    let mut header = format!("{{'descr': '<{code}', 'fortran_order': False, 'shape': ({shape})}}").into_bytes();
    let magic = b"\x93NUMPY\x01\x00";
    let before = magic.len() + size_of::<u16>();
    header.resize((before + header.len() + 1).next_multiple_of(64) - before - 1, b' ');
    header.push(b'\n');
    let length = (header.len() as u16).to_le_bytes();
    Ok([magic, &length[..], &header, tensor.bytes()].into_iter().try_for_each(|part| out.write_all(part))?)
}

/// Reads a NumPy `.npy` file.
pub fn load_npy(path: impl AsRef<Path>) -> Result<Tensor> {
    from_npy(&file::read(path.as_ref())?).map_err(|error| error.in_file(path))
}

/// What a `.npy` file says of its data, in a Python dict.
struct NpyHeader<'a> {
    descr: &'a str,
    fortran_order: bool,
    shape: Vec<usize>,
}

impl<'a> NpyHeader<'a> {
    fn parse(bytes: &mut &'a [u8]) -> winnow::Result<Self> {
        let narrow = preceded(b"\x01\x00", le_u16).map(u32::from);
        let wide = preceded(alt((b"\x02\x00", b"\x03\x00")), le_u32);
        let dict =
            length_take(preceded(b"\x93NUMPY", alt((narrow, wide)))).try_map(str::from_utf8).parse_next(bytes)?;
        let value = |key: &str| {
            let after = dict.rsplit_once(key).map_or("", |(_, after)| after);
            after.trim_start_matches(['\'', '"', ':', ' '])
        };
        let size = delimited(space0, dec_uint::<_, usize, _>, (opt('L'), space0));
        Ok(Self {
            descr: take_till(1.., ['\'', '"']).parse_next(&mut value("descr"))?,
            fortran_order: alt(("True".value(true), "False".value(false))).parse_next(&mut value("fortran_order"))?,
            shape: delimited('(', separated(0.., size, ','), (opt(','), space0, ')'))
                .parse_next(&mut value("shape"))?,
        })
    }
}

fn from_npy(bytes: &Bytes) -> Result<Tensor> {
    let mut data = &bytes[..];
    let NpyHeader { descr, fortran_order, shape } =
        NpyHeader::parse(&mut data).map_err(|_| error!("it is not a .npy file: it has no whole header"))?;
    ensure!(!descr.starts_with('['), "it holds records, and a tensor holds numbers or bools");
    let is_spelt = |code: String| descr.strip_prefix(['<', '|']) == Some(&code);
    let dtype = DType::ALL.into_iter().find(|&dtype| npy_code(dtype).is_some_and(is_spelt));
    let dtype = dtype.ok_or_else(|| error!("its dtype '{descr}' is not a little-endian number or bool"))?;
    if !fortran_order {
        return Tensor::from_bytes(dtype, &shape, bytes.slice_ref(data));
    }
    let reversed = Tensor::from_bytes(dtype, &shape.iter().rev().copied().collect_vec(), bytes.slice_ref(data))?;
    eval(&Prim::Transpose((0..shape.len()).rev().collect()), &[reversed], Type::new(dtype, shape))
}
