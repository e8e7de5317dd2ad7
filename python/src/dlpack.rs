//! Tensors in DLPack's capsules, which is how they pass to and from PyTorch with no copy.
//!
//! An *order* lists a tensor's axes from the outermost in memory. Our tensor has its axes in that order.

use std::ffi::{CStr, c_void};

use bytes::Bytes;
use pyo3::exceptions::PyTypeError;
use pyo3::ffi;
use pyo3::prelude::*;
use unfuse::{DType, Tensor};

use crate::arrays::Borrowed;
use crate::raise;

/// The name of a capsule that nobody has taken over.
const UNUSED: &CStr = c"dltensor";
const CPU: i32 = 1;

/// `DLManagedTensor`.
#[repr(C)]
struct Managed {
    data: *mut c_void,
    device: [i32; 2],
    rank: i32,
    element: Element,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
    context: *mut c_void,
    deleter: Option<unsafe extern "C" fn(*mut Managed)>,
}

#[repr(C)]
#[derive(Clone, Copy, PartialEq)]
struct Element {
    code: u8,
    bits: u8,
    lanes: u16,
}

fn element(dtype: DType) -> Element {
    let code = match dtype {
        DType::Bool => 6,
        DType::BF16 => 4,
        _ if dtype.is_float() => 2,
        _ => u8::from(dtype.is_unsigned()),
    };
    Element { code, bits: 8 * dtype.size() as u8, lanes: 1 }
}

/// The tensor in a capsule that nothing else refers to, or `None` unless its elements lie densely in this order.
pub fn borrow(name: &str, capsule: Bound<PyAny>, order: Option<&[usize]>) -> PyResult<Option<Tensor>> {
    // SAFETY: a capsule of this name holds a `Managed`, which lives as long as the capsule. Any other object gives null.
    let managed = unsafe { ffi::PyCapsule_GetPointer(capsule.as_ptr(), UNUSED.as_ptr()).cast::<Managed>().as_ref() };
    let managed = managed.ok_or_else(|| PyErr::fetch(capsule.py()))?;
    let refused = |cause: &str| PyTypeError::new_err(format!("input {name:?} {cause}"));
    let dtype = DType::ALL.into_iter().find(|&dtype| element(dtype) == managed.element);
    let dtype = dtype.ok_or_else(|| refused("has a dtype that is not supported"))?;
    if managed.device[0] != CPU {
        return Err(refused("is not on the CPU"));
    }
    let rank = managed.rank as usize;
    // SAFETY: a list that is there has a number for each axis.
    let list =
        |list: *const i64| (rank > 0 && !list.is_null()).then(|| unsafe { std::slice::from_raw_parts(list, rank) });
    let sizes = list(managed.shape).unwrap_or_default();
    let strides = list(managed.strides);
    let row_major: Vec<usize> = (0..rank).collect();
    let order = order.unwrap_or(&row_major);
    if order.len() != rank {
        return Err(refused("has another number of axes than it was traced with"));
    }
    let shape: Vec<usize> = order.iter().map(|&axis| sizes[axis] as usize).collect();
    let len = shape.iter().product::<usize>() * dtype.size();
    let is_dense = match strides {
        Some(strides) => {
            strides_in(order, sizes).iter().zip(strides).zip(sizes).all(|((a, b), &size)| a == b || size == 1)
        }
        None => order == row_major,
    };
    let address = managed.data.expose_provenance() + managed.byte_offset as usize;
    let bytes = match len {
        0 => Bytes::new(),
        _ if !is_dense || managed.data.is_null() => return Ok(None),
        _ => Bytes::from_owner(Borrowed { address, len, _owner: capsule.unbind() }),
    };
    Tensor::from_bytes(dtype, &shape, bytes).map(Some).map_err(raise)
}

fn strides_in(order: &[usize], sizes: &[i64]) -> Vec<i64> {
    let mut strides = vec![0; order.len()];
    let mut span = 1;
    for &axis in order.iter().rev() {
        strides[axis] = span;
        span *= sizes[axis].max(1);
    }
    strides
}

/// What a capsule of ours points to. It starts with the part that its reader knows.
#[repr(C)]
struct Lent {
    managed: Managed,
    _sizes: Vec<i64>,
    _strides: Vec<i64>,
    _tensor: Tensor,
}

unsafe extern "C" fn release(managed: *mut Managed) {
    // SAFETY: it came from `lend`, and DLPack releases a tensor once.
    drop(unsafe { Box::from_raw(managed.cast::<Lent>()) });
}

unsafe extern "C" fn release_if_unused(capsule: *mut ffi::PyObject) {
    // SAFETY: whoever takes a capsule over renames it. Otherwise it still owns what `lend` put in it.
    unsafe {
        if ffi::PyCapsule_IsValid(capsule, UNUSED.as_ptr()) != 0 {
            release(ffi::PyCapsule_GetPointer(capsule, UNUSED.as_ptr()).cast());
        }
    }
}

/// A capsule over the tensor's memory, which its reader may write. So nothing else must read that memory.
pub fn lend<'py>(py: Python<'py>, tensor: Tensor, order: &[usize]) -> PyResult<Bound<'py, PyAny>> {
    let mut sizes = vec![0; order.len()];
    order.iter().zip(tensor.shape()).for_each(|(&axis, &size)| sizes[axis] = size as i64);
    let strides = strides_in(order, &sizes);
    let managed = Managed {
        data: if tensor.numel() == 0 { std::ptr::null_mut() } else { tensor.bytes().as_ptr().cast_mut().cast() },
        device: [CPU, 0],
        rank: order.len() as i32,
        element: element(tensor.dtype()),
        shape: sizes.as_ptr(),
        strides: strides.as_ptr(),
        byte_offset: 0,
        context: std::ptr::null_mut(),
        deleter: Some(release),
    };
    let lent = Box::into_raw(Box::new(Lent { managed, _sizes: sizes, _strides: strides, _tensor: tensor }));
    // SAFETY: the pointer is valid until one of the two functions above releases it.
    unsafe {
        Bound::from_owned_ptr_or_err(py, ffi::PyCapsule_New(lent.cast(), UNUSED.as_ptr(), Some(release_if_unused)))
    }
}
