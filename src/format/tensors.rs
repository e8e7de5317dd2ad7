//! Files of tensors: `.safetensors` in and out, and `.npy` in. Data is mapped, not copied.

use std::borrow::Cow;
use std::path::Path;

use bytes::Bytes;
use itertools::Itertools;
use safetensors::tensor::{Metadata, TensorInfo};
use safetensors::{Dtype, SafeTensors};

use super::file::{self, Staged};
use crate::error::{Result, ensure, error};
use crate::ir::{Prim, Type, eval};
use crate::tensor::{DType, Tensor, Tensors};

/// In the order of [`DType::ALL`].
const STORED: [Dtype; 13] = {
    use Dtype::*;
    [BOOL, I8, I16, I32, I64, U8, U16, U32, U64, F16, BF16, F32, F64]
};

/// Reads a `.safetensors` file.
pub fn load_tensors(path: impl AsRef<Path>) -> Result<Tensors> {
    from_safetensors(&file::map(path.as_ref())?).map_err(|error| error.in_file(path))
}

/// Writes a `.safetensors` file, whole or not at all.
pub fn save_tensors(tensors: &Tensors, path: impl AsRef<Path>) -> Result<()> {
    stage(tensors, path.as_ref())?.commit()
}

pub(super) fn from_safetensors(bytes: &Bytes) -> Result<Tensors> {
    let stored =
        SafeTensors::deserialize(bytes).map_err(|cause| error!("it is not a whole safetensors file: {cause}"))?;
    let views = stored.iter().sorted_by_key(|(name, view)| (view.data().as_ptr(), *name));
    let tensor = |(name, view): (&str, safetensors::tensor::TensorView)| {
        let dtype = STORED.iter().position(|&dtype| dtype == view.dtype()).map(|position| DType::ALL[position]);
        let dtype = dtype.ok_or_else(|| error!("{name:?} has the dtype {}, which is not supported", view.dtype()))?;
        Ok((name.to_owned(), Tensor::from_bytes(dtype, view.shape(), bytes.slice_ref(view.data()))?))
    };
    views.map(tensor).collect()
}

/// The library writes only to memory or to a path. With its header, the data can stream to a staged file.
pub fn stage(tensors: &Tensors, path: &Path) -> Result<Staged> {
    Staged::new(path, |out| {
        ensure!(!tensors.contains_key("__metadata__"), "safetensors reserves the name \"__metadata__\"");
        // Widest first, so that every tensor is aligned.
        let ordered: Vec<_> =
            tensors.iter().sorted_by_key(|(_, tensor)| std::cmp::Reverse(tensor.dtype().size())).collect();
        let mut end = 0;
        let entries = ordered.iter().map(|&(name, tensor)| {
            let data_offsets = (end, end + tensor.bytes().len());
            end = data_offsets.1;
            (
                name.clone(),
                TensorInfo { dtype: STORED[tensor.dtype() as usize], shape: tensor.shape().into(), data_offsets },
            )
        });
        let metadata = Metadata::new(None, entries.collect()).map_err(|cause| error!("{cause}"))?;
        let mut header = serde_json::to_vec(&metadata).map_err(|cause| error!("{cause}"))?;
        header.resize((header.len() + 8).next_multiple_of(64) - 8, b' ');
        let parts = [Cow::from((header.len() as u64).to_le_bytes().to_vec()), header.into()];
        let data = ordered.iter().map(|(_, tensor)| Cow::from(&tensor.bytes()[..]));
        Ok(parts.into_iter().chain(data).try_for_each(|part| out.write_all(&part))?)
    })
}

/// Reads a NumPy `.npy` file.
pub fn load_npy(path: impl AsRef<Path>) -> Result<Tensor> {
    from_npy(&file::map(path.as_ref())?).map_err(|error| error.in_file(path))
}

fn from_npy(bytes: &Bytes) -> Result<Tensor> {
    let mut data = &bytes[..];
    let header = npyz::NpyHeader::from_reader(&mut data).map_err(|cause| error!("it is not a .npy file: {cause}"))?;
    let descr = header.dtype().descr();
    let dtype = DType::ALL.into_iter().filter(|&dtype| dtype != DType::BF16).find(|dtype| {
        ['<', '|'].iter().any(|order| descr == format!("'{order}{}{}'", &dtype.name()[..1], dtype.size()))
    });
    let dtype = dtype.ok_or_else(|| error!("its dtype {descr} is not a little-endian number or bool"))?;
    let shape: Vec<usize> = header.shape().iter().map(|&size| size as usize).collect();
    if header.order() == npyz::Order::C {
        return Tensor::from_bytes(dtype, &shape, bytes.slice_ref(data));
    }
    let reversed = Tensor::from_bytes(dtype, &shape.iter().rev().copied().collect_vec(), bytes.slice_ref(data))?;
    eval(&Prim::Transpose((0..shape.len()).rev().collect()), &[reversed], Type::new(dtype, shape))
}
