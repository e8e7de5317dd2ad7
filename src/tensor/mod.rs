//! Tensor data: immutable, row-major, and shared by every pass that holds it.

mod dtype;
mod random;

use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use ndarray::{Array, ArrayD, ArrayViewD, Dimension};
use smallvec::SmallVec;

pub(crate) use dtype::with_element;
pub use dtype::{DType, Element, Scalar};
pub use random::Stream;

use crate::error::{Result, ensure};
use crate::process;
use crate::shape::MAX_SIZE;

/// A dense array of any [`DType`]. Cloning shares the data. Two tensors are equal when their bits are.
///
/// ```
/// let x = unfuse::Tensor::new(&[2, 2], vec![1.0f32, 2.0, 3.0, 4.0]);
/// assert_eq!(x.as_slice::<f32>()[3], 4.0);
/// ```
#[derive(Clone)]
pub struct Tensor(Arc<Data>);

/// Tensors by name, in order.
pub type Tensors = indexmap::IndexMap<String, Tensor>;

struct Data {
    dtype: DType,
    shape: SmallVec<[usize; 4]>,
    bytes: Bytes,
    /// Files place weights at any offset. Only a reader of elements pays for moving them.
    aligned: OnceLock<Vec<u64>>,
}

struct OwnedElements<T>(Vec<T>);

impl<T: Element> AsRef<[u8]> for OwnedElements<T> {
    fn as_ref(&self) -> &[u8] {
        bytemuck::cast_slice(&self.0)
    }
}

fn checked_numel(shape: &[usize]) -> Option<usize> {
    shape.iter().try_fold(1usize, |numel, &size| numel.checked_mul(size))
}

impl Tensor {
    /// A tensor of these elements, in row-major order.
    ///
    /// # Panics
    /// If their number is not the product of the shape.
    pub fn new<T: Element>(shape: &[usize], elements: Vec<T>) -> Self {
        assert_eq!(checked_numel(shape), Some(elements.len()), "the elements must fill the shape {shape:?}");
        Self::wrap(T::DTYPE, shape, Bytes::from_owner(OwnedElements(elements)))
    }

    /// A tensor with no axes.
    pub fn scalar<T: Element>(value: T) -> Self {
        Self::new(&[], vec![value])
    }

    /// A tensor over little-endian bytes, which are not copied and need no alignment.
    pub fn from_bytes(dtype: DType, shape: &[usize], bytes: impl Into<Bytes>) -> Result<Self> {
        let bytes = bytes.into();
        let bound = shape.iter().fold(1usize, |bound, &size| bound.saturating_mul(size.max(1)));
        ensure!(bound as u64 <= MAX_SIZE as u64, "a tensor of shape {shape:?} is over the limit of 2^40 elements");
        let needed = shape.iter().product::<usize>() * dtype.size();
        ensure!(bytes.len() == needed, "{dtype}{shape:?} takes {needed} bytes, but the data has {}", bytes.len());
        Ok(match dtype {
            DType::Bool if bytes.iter().any(|&byte| byte > 1) => {
                Self::new(shape, bytes.iter().map(|&byte| byte != 0).collect())
            }
            _ => Self::wrap(dtype, shape, bytes),
        })
    }

    /// A tensor of these values, each cast to `dtype`. Panics unless they fill the shape.
    pub fn from_scalars(dtype: DType, shape: &[usize], values: impl IntoIterator<Item = impl Into<Scalar>>) -> Self {
        Self::collect(dtype, shape, &mut values.into_iter().map(Into::into))
    }

    /// The array's values, each cast to `dtype`.
    pub fn from_array<T: Element>(dtype: DType, array: &Array<T, impl Dimension>) -> Self {
        Self::from_scalars(dtype, array.shape(), array.iter().copied())
    }

    // One copy of the loop for each dtype serves every iterator.
    fn collect(dtype: DType, shape: &[usize], values: &mut dyn Iterator<Item = Scalar>) -> Self {
        with_element!(dtype, T => Self::new(shape, values.map(T::from_scalar).collect()))
    }

    fn wrap(dtype: DType, shape: &[usize], bytes: Bytes) -> Self {
        Self(Arc::new(Data { dtype, shape: shape.into(), bytes, aligned: OnceLock::new() }))
    }

    /// Refuses a tensor that the system has no memory for, before anything tries to make it.
    pub(crate) fn check_room(dtype: DType, shape: &[usize]) -> Result<()> {
        let bytes = shape.iter().fold(dtype.size(), |bytes, &size| bytes.saturating_mul(size));
        ensure!(process::can_allocate(bytes), "there is not enough memory for {dtype}{shape:?}");
        Ok(())
    }

    /// A copy that shares nothing with a mapped file, and starts on a cache line.
    pub(crate) fn to_owned_memory(&self) -> Self {
        const CACHE_LINE: usize = 64;
        let mut room = vec![0u8; self.bytes().len() + CACHE_LINE];
        let start = room.as_ptr().addr().wrapping_neg() % CACHE_LINE;
        let range = start..start + self.bytes().len();
        room[range.clone()].copy_from_slice(self.bytes());
        Self::wrap(self.dtype(), self.shape(), Bytes::from(room).slice(range))
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.0.dtype
    }

    /// The size of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.0.shape
    }

    /// The number of elements.
    pub fn numel(&self) -> usize {
        self.shape().iter().product()
    }

    /// The little-endian bytes, at any alignment.
    pub fn bytes(&self) -> &Bytes {
        &self.0.bytes
    }

    /// The bytes at the alignment of the element type. Unaligned data is copied, once.
    pub(crate) fn aligned_bytes(&self) -> &[u8] {
        let bytes = self.bytes();
        if bytes.as_ptr().addr().is_multiple_of(self.dtype().size()) {
            return bytes;
        }
        let words = process::fork::get_or_init(&self.0.aligned, || bytemuck::pod_collect_to_vec(bytes));
        &bytemuck::cast_slice(words)[..bytes.len()]
    }

    /// The elements, in row-major order.
    ///
    /// # Panics
    /// If `T` is not the tensor's element type.
    pub fn as_slice<T: Element>(&self) -> &[T] {
        assert_eq!(self.dtype(), T::DTYPE, "the tensor holds another element type");
        bytemuck::checked::cast_slice(self.aligned_bytes())
    }

    /// The elements as an array view. Panics if `T` is not the tensor's element type.
    pub fn view<T: Element>(&self) -> ArrayViewD<'_, T> {
        ArrayViewD::from_shape(self.shape(), self.as_slice()).expect("the elements fill the shape")
    }

    /// The element at a row-major index. Panics if it is out of range.
    pub fn get(&self, index: usize) -> Scalar {
        let bytes = &self.bytes()[index * self.dtype().size()..][..self.dtype().size()];
        with_element!(self.dtype(), T => bytemuck::checked::pod_read_unaligned::<T>(bytes).into())
    }

    /// The elements, in row-major order.
    pub fn scalars(&self) -> impl ExactSizeIterator<Item = Scalar> + Clone + '_ {
        (0..self.numel()).map(|index| self.get(index))
    }

    /// Whether it holds neither an infinity nor a NaN.
    pub(crate) fn is_finite(&self) -> bool {
        fn all_finite<T: Element>(bytes: &[u8]) -> bool {
            let elements = bytes.chunks_exact(size_of::<T>()).map(bytemuck::checked::pod_read_unaligned::<T>);
            // Unlike a search, this is vectorised.
            elements.fold(true, |finite, element| finite & element.into().to_f64().is_finite())
        }
        with_element!(self.dtype(), T => !T::DTYPE.is_float() || all_finite::<T>(self.bytes()))
    }

    /// The elements, each cast to `T`.
    pub fn to_vec<T: Element>(&self) -> Vec<T> {
        self.scalars().map(T::from_scalar).collect()
    }

    /// An array of the elements, each cast to `T`.
    pub fn to_array<T: Element>(&self) -> ArrayD<T> {
        ArrayD::from_shape_vec(self.shape(), self.to_vec()).expect("the elements fill the shape")
    }

    /// The elements, each cast to `dtype`.
    pub fn cast(&self, dtype: DType) -> Self {
        if dtype == self.dtype() { self.clone() } else { Self::from_scalars(dtype, self.shape(), self.scalars()) }
    }

    /// The same data in another shape. Panics if the number of elements differs.
    pub fn reshape(&self, shape: &[usize]) -> Self {
        assert_eq!(checked_numel(shape), Some(self.numel()), "a reshape keeps the number of elements");
        Self::wrap(self.dtype(), shape, self.bytes().clone())
    }
}

impl PartialEq for Tensor {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
            || (self.dtype(), self.shape(), self.bytes()) == (other.dtype(), other.shape(), other.bytes())
    }
}

impl Eq for Tensor {}

impl Hash for Tensor {
    /// Samples the data, so that hashing never pages in a mapped file.
    fn hash<H: Hasher>(&self, state: &mut H) {
        let bytes = self.bytes();
        const SAMPLED_BYTES: usize = 256;
        let sample = bytes.len().min(SAMPLED_BYTES);
        (self.dtype(), self.shape(), &bytes[..sample], &bytes[bytes.len() - sample..]).hash(state);
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        const MOST_SHOWN: usize = 8;
        let shown = self.scalars().take(MOST_SHOWN).map(Scalar::to_f64).collect::<Vec<_>>();
        write!(f, "{}{:?} {shown:?}{}", self.dtype(), self.shape(), if self.numel() > MOST_SHOWN { "..." } else { "" })
    }
}
