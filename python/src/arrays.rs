//! NumPy arrays as tensors and back. Neither way copies the elements of a contiguous array.

use std::ffi::c_int;
use std::ptr::null_mut;
use std::sync::OnceLock;

use bytes::Bytes;
use numpy::npyffi::{_PyArray_GET_ITEM_DATA, NPY_ARRAY_WRITEABLE, NpyTypes, PY_ARRAY_API, get_type_object, npy_intp};
use numpy::{PyArrayDescr, PyArrayDescrMethods, PyUntypedArray, PyUntypedArrayMethods};
use pyo3::exceptions::PyTypeError;
use pyo3::intern;
use pyo3::prelude::*;
use unfuse::{DType, Tensor};

use crate::raise;

/// NumPy's name for a dtype.
pub fn name_of(dtype: DType) -> String {
    let kind = match dtype {
        DType::Bool => return "bool".to_owned(),
        DType::BF16 => "bfloat",
        _ if dtype.is_float() => "float",
        _ if dtype.is_unsigned() => "uint",
        _ => "int",
    };
    format!("{kind}{}", 8 * dtype.size())
}

fn descriptor(py: Python<'_>, dtype: DType) -> PyResult<&Bound<'_, PyArrayDescr>> {
    // A cell is filled without letting go of the GIL, so no fork finds it locked.
    static KNOWN: [OnceLock<Py<PyArrayDescr>>; DType::ALL.len()] = [const { OnceLock::new() }; _];
    let cell = &KNOWN[dtype as usize];
    if let Some(known) = cell.get() {
        return Ok(known.bind(py));
    }
    // NumPy learns of bfloat16 from this package.
    (dtype == DType::BF16).then(|| py.import("ml_dtypes")).transpose()?;
    let found = PyArrayDescr::new(py, name_of(dtype))?.unbind();
    Ok(cell.get_or_init(|| found).bind(py))
}

pub fn dtype_of(descriptor: &Bound<PyArrayDescr>) -> Option<DType> {
    let fits = |dtype: &DType| match descriptor.kind() {
        b'b' => *dtype == DType::Bool,
        b'i' => dtype.is_integer() && !dtype.is_unsigned(),
        b'u' => dtype.is_unsigned(),
        b'f' => dtype.is_float() && *dtype != DType::BF16,
        _ => *dtype == DType::BF16 && descriptor.to_string() == "bfloat16",
    };
    DType::ALL.into_iter().filter(|dtype| dtype.size() == descriptor.itemsize()).find(fits)
}

/// Whether an array's memory is its elements, in row-major order and as wide as those of this dtype.
fn is_dense(array: &Bound<PyUntypedArray>, dtype: DType) -> bool {
    let given = array.dtype();
    let is_native = given.is_native_byteorder() != Some(false);
    array.is_c_contiguous() && array.is_aligned() && is_native && given.itemsize() == dtype.size()
}

/// The memory of a contiguous array, and the reference that keeps it there.
pub struct Borrowed {
    pub address: usize,
    pub len: usize,
    pub _owner: Py<PyAny>,
}

impl AsRef<[u8]> for Borrowed {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the owner neither frees nor moves the `len` bytes while it is referred to. Another thread may
        // write them, so they go only to the executor, which takes any bytes and reads an index once.
        unsafe { std::slice::from_raw_parts(std::ptr::with_exposed_provenance(self.address), self.len) }
    }
}

/// A copy of anything that `numpy.asarray` takes.
pub fn to_tensor(name: &str, value: &Bound<PyAny>) -> PyResult<Tensor> {
    let borrowed = borrow(name, value)?;
    Tensor::from_bytes(borrowed.dtype(), borrowed.shape(), borrowed.bytes().to_vec()).map_err(raise)
}

/// The same without a copy, if it is a contiguous array. Its elements may change, so it is only for running on.
pub fn borrow(name: &str, value: &Bound<PyAny>) -> PyResult<Tensor> {
    let py = value.py();
    let mut array = match value.cast::<PyUntypedArray>() {
        Ok(array) => array.clone(),
        Err(_) if value.hasattr(intern!(py, "__torch_function__"))? => return crate::torch::borrow(name, value),
        Err(_) => py.import("numpy")?.call_method1("asarray", (value,))?.cast_into()?,
    };
    let given = array.dtype();
    let dtype = dtype_of(&given)
        .ok_or_else(|| PyTypeError::new_err(format!("input {name:?} has the dtype {given}, which is not supported")))?;
    if !is_dense(&array, dtype) {
        // A subclass may have an `astype` of its own.
        let arguments = (&array, descriptor(py, dtype)?, "C");
        array = py.get_type::<PyUntypedArray>().call_method1("astype", arguments)?.cast_into()?;
    }
    // No Python code runs from here on, so nothing can change what is checked.
    if !is_dense(&array, dtype) {
        return Err(PyTypeError::new_err(format!("input {name:?} cannot be made a contiguous array")));
    }
    // SAFETY: the pointer is to the array object, which is alive.
    let address = unsafe { (*_PyArray_GET_ITEM_DATA(array.as_array_ptr())).data }.expose_provenance();
    let bytes = match array.len() * dtype.size() {
        0 => Bytes::new(),
        len => Bytes::from_owner(Borrowed { address, len, _owner: array.clone().into_any().unbind() }),
    };
    Tensor::from_bytes(dtype, array.shape(), bytes).map_err(raise)
}

/// Keeps an array's memory alive. Once the array is freed, the memory serves another run.
#[pyclass(frozen)]
struct Owner {
    _tensor: Tensor,
}

/// An array over the tensor's memory. It is `writeable` only if nothing else will read that memory.
pub fn to_array(py: Python<'_>, tensor: Tensor, writeable: bool) -> PyResult<Bound<'_, PyAny>> {
    let mut sizes: Vec<npy_intp> = tensor.shape().iter().map(|&size| size as npy_intp).collect();
    let data = tensor.bytes().as_ptr().cast_mut();
    let descriptor = descriptor(py, tensor.dtype())?.clone();
    let owner = Bound::new(py, Owner { _tensor: tensor })?;
    let flags = if writeable { NPY_ARRAY_WRITEABLE } else { 0 };
    // SAFETY: `data` holds the elements in row-major order for as long as the owner lives, which is the array's base.
    // Both calls take over the reference that they are given.
    unsafe {
        let class = get_type_object(py, NpyTypes::PyArray_Type);
        let rank = sizes.len() as c_int;
        let array = PY_ARRAY_API.PyArray_NewFromDescr(
            py,
            class,
            descriptor.into_dtype_ptr(),
            rank,
            sizes.as_mut_ptr(),
            null_mut(),
            data.cast(),
            flags,
            null_mut(),
        );
        let array = Bound::from_owned_ptr_or_err(py, array)?;
        match PY_ARRAY_API.PyArray_SetBaseObject(py, array.as_ptr().cast(), owner.into_ptr()) {
            0 => Ok(array),
            _ => Err(PyErr::fetch(py)),
        }
    }
}

/// An array with a copy of the tensor's elements.
pub fn to_copy(py: Python<'_>, tensor: Tensor) -> PyResult<Bound<'_, PyAny>> {
    to_array(py, tensor, false)?.call_method0("copy")
}
