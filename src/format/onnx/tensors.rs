//! The tensors stored in a model. Raw and external data is shared with the mapped file, never copied.

use std::cell::RefCell;
use std::path::{Path, PathBuf};

use bytes::Bytes;
use half::{bf16, f16};
use itertools::Itertools;
use rustc_hash::FxHashMap;

use crate::decomp::quantization::narrow::{Decode, Format};
use crate::error::{Result, bail, ensure, error};
use crate::format::file;
use crate::format::onnx::proto::{self, AttributeProto, SparseTensorProto, TensorProto};
use crate::ir::{Builder, Expr};
use crate::shape::{MAX_RANK, MAX_SIZE};
use crate::tensor::{DType, Scalar, Tensor};

/// The most elements that a sparse tensor may expand to.
const MAX_DENSE: usize = 1 << 26;

/// The format of an element type that is only stored.
pub fn format(code: i64) -> Option<Format> {
    use Format::*;
    let from_17 = [E4M3, E4M3Uz, E5M2, E5M2Uz, U4, I4, E2M1, E8M0, U2, I2, E2M3, E3M2];
    from_17.get(usize::try_from(code).ok()?.checked_sub(17)?).copied()
}

/// Names an element type that is no dtype of ours.
pub fn foreign_type(code: i64) -> Option<String> {
    let name = match code {
        8 => "string",
        14 => "complex64",
        15 => "complex128",
        _ => format(code)?.name(),
    };
    Some(format!("the dtype {name}"))
}

pub fn dtype(code: i64) -> Result<DType> {
    proto::dtype_of(code).ok_or_else(|| match foreign_type(code) {
        Some(name) => error!("{name} is not supported here"),
        None => error!("{code} is not an element type of ONNX"),
    })
}

/// Reads tensors, and maps each file of external data once.
pub struct Store<'m> {
    path: Option<&'m Path>,
    files: RefCell<FxHashMap<PathBuf, Bytes>>,
}

impl<'m> Store<'m> {
    pub fn new(path: Option<&'m Path>) -> Self {
        Self { path, files: RefCell::default() }
    }

    pub fn dense(&self, proto: &TensorProto) -> Result<Tensor> {
        let dtype = dtype(proto.data_type.into())?;
        let shape = shape(&proto.dims)?;
        let numel: usize = shape.iter().product();
        if proto.data_location == proto::EXTERNAL {
            return Tensor::from_bytes(dtype, &shape, self.external(proto, numel * dtype.size())?);
        }
        if !proto.raw_data.is_empty() {
            return Tensor::from_bytes(dtype, &shape, proto.raw_data.clone());
        }
        let bits = proto.int32_data.iter().map(|&bits| bits as u16);
        let values: Box<dyn ExactSizeIterator<Item = Scalar>> = match dtype {
            DType::F32 => Box::new(proto.float_data.iter().copied().map_into()),
            DType::F64 => Box::new(proto.double_data.iter().copied().map_into()),
            DType::I64 => Box::new(proto.int64_data.iter().copied().map_into()),
            DType::U32 | DType::U64 => Box::new(proto.uint64_data.iter().copied().map_into()),
            DType::F16 => Box::new(bits.map(f16::from_bits).map_into()),
            DType::BF16 => Box::new(bits.map(bf16::from_bits).map_into()),
            DType::Bool | DType::I8 | DType::I16 | DType::I32 | DType::U8 | DType::U16 => {
                Box::new(proto.int32_data.iter().copied().map_into())
            }
        };
        ensure!(values.len() == numel, "{dtype}{shape:?} takes {numel} elements, but the data has {}", values.len());
        Ok(Tensor::from_scalars(dtype, &shape, values))
    }

    /// The values of a narrow tensor. Its bytes keep its rows, if each row fills whole bytes.
    pub fn decoded<'g>(&self, builder: &'g Builder, proto: &TensorProto, format: Format) -> Result<Expr<'g>> {
        let shape = shape(&proto.dims)?;
        let numel: usize = shape.iter().product();
        let bytes = self.packed(proto, numel, format)?;
        let stored = match shape.split_last() {
            Some((row, rows)) if row % format.per_byte() == 0 => [rows, &[row / format.per_byte()]].concat(),
            _ => vec![numel.div_ceil(format.per_byte())],
        };
        let values = builder.constant(Tensor::from_bytes(DType::U8, &stored, bytes)?).call(Decode { format });
        let is_whole = values.shape().numel() == numel as i64;
        Ok(if is_whole { values } else { values.narrow(0, 0, numel) }.reshape(&shape[..]))
    }

    /// The bytes of a narrow tensor, as `decode` takes them.
    fn packed(&self, proto: &TensorProto, numel: usize, format: Format) -> Result<Bytes> {
        let needed = (numel * format.bits() as usize).div_ceil(8);
        let raw = match proto.data_location {
            proto::EXTERNAL => self.external(proto, needed)?,
            _ if proto.raw_data.is_empty() => return Ok(proto.int32_data.iter().map(|&byte| byte as u8).collect()),
            _ => proto.raw_data.clone(),
        };
        ensure!(
            raw.len() == needed,
            "{numel} of {} take {needed} bytes, but the data has {}",
            format.name(),
            raw.len()
        );
        if format.bits() != 6 {
            return Ok(raw);
        }
        // Four codes share three bytes.
        let spread = |bytes: &[u8]| {
            let word = bytes.iter().rfold(0, |word, &byte| word << 8 | u32::from(byte));
            [0, 6, 12, 18].map(|shift| (word >> shift) as u8 & 63)
        };
        Ok(raw.chunks(3).flat_map(spread).take(numel).collect())
    }

    pub fn sparse(&self, proto: &SparseTensorProto) -> Result<Tensor> {
        let SparseTensorProto { values: Some(values), indices: Some(indices), .. } = proto else {
            bail!("a sparse tensor needs values and indices");
        };
        let values = self.dense(values)?;
        let indices = self.dense(indices)?;
        let shape = shape(&proto.dims)?;
        let numel: usize = shape.iter().product();
        ensure!(numel <= MAX_DENSE, "a sparse tensor of shape {shape:?} is over the limit of 2^26 elements");
        let sizes = match *indices.shape() {
            [count] if count == values.numel() => vec![numel],
            [count, rank] if count == values.numel() && rank == shape.len() && rank > 0 => shape.clone(),
            _ => bail!("indices of shape {:?} do not fit {} values in {shape:?}", indices.shape(), values.numel()),
        };
        let width = values.dtype().size();
        let mut dense = vec![0; numel * width];
        for (index, value) in indices.to_vec::<i64>().chunks(sizes.len()).zip(values.bytes().chunks(width)) {
            let inside = index.iter().zip(&sizes).all(|(&i, &size)| (0..size as i64).contains(&i));
            ensure!(inside, "the sparse index {index:?} is out of range for {sizes:?}");
            let flat = index.iter().zip(&sizes).fold(0, |flat, (&i, size)| flat * size + i as usize);
            dense[flat * width..][..width].copy_from_slice(value);
        }
        Tensor::from_bytes(values.dtype(), &shape, dense)
    }

    /// Moves the external data of an attribute's tensors into it, so that it can be written to another folder.
    pub fn embed(&self, attribute: &mut AttributeProto) -> Result<()> {
        let mut tensors = attribute.t.as_deref_mut().into_iter().chain(&mut attribute.tensors).collect_vec();
        for graph in attribute.g.as_deref_mut().into_iter().chain(&mut attribute.graphs) {
            graph.node.iter_mut().flat_map(|node| &mut node.attribute).try_for_each(|inner| self.embed(inner))?;
            tensors.extend(&mut graph.initializer);
        }
        for tensor in tensors.into_iter().filter(|tensor| tensor.data_location == proto::EXTERNAL) {
            tensor.raw_data = self.dense(tensor)?.bytes().clone();
            (tensor.data_location, tensor.external_data) = Default::default();
        }
        Ok(())
    }

    fn external(&self, proto: &TensorProto, needed: usize) -> Result<Bytes> {
        let entry = |key: &str| proto.external_data.iter().find(|entry| entry.key == key).map(|entry| &entry.value[..]);
        let number = |key: &str, default: usize| match entry(key) {
            Some(text) => text.parse().map_err(|_| error!("the {key} of its external data, {text:?}, is not a size")),
            None => Ok(default),
        };
        let location = entry("location").ok_or_else(|| error!("its external data has no location"))?;
        let offset = number("offset", 0)?;
        let length = number("length", needed)?;
        let bytes = self.file(location)?;
        match offset.checked_add(length) {
            Some(end) if end <= bytes.len() => Ok(bytes.slice(offset..end)),
            _ => bail!("{location:?} has {} bytes, too few for {length} at offset {offset}", bytes.len()),
        }
    }

    fn file(&self, location: &str) -> Result<Bytes> {
        if let Some(bytes) = self.files.borrow().get(Path::new(location)) {
            return Ok(bytes.clone());
        }
        let Some(path) = self.path else {
            return Err(error!("its data is in the file {location:?}").help("load the model from its path"));
        };
        let bytes = file::read_beside(path, Path::new(location))?;
        self.files.borrow_mut().insert(location.into(), bytes.clone());
        Ok(bytes)
    }
}

fn shape(dims: &[i64]) -> Result<Vec<usize>> {
    ensure!(dims.len() <= MAX_RANK, "a rank of {} is over the limit of {MAX_RANK}", dims.len());
    ensure!(dims.iter().all(|&size| size >= 0), "the shape {dims:?} has a negative size");
    let numel = dims.iter().fold(1, |numel: i64, &size| numel.saturating_mul(size.max(1)));
    ensure!(numel <= MAX_SIZE, "a tensor of shape {dims:?} is over the limit of 2^40 elements");
    Ok(dims.iter().map(|&size| size as usize).collect())
}
